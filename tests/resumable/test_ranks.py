"""Three ranks, since with two a sum cannot depend on its order."""

import concurrent.futures

import pytest
import torch
import torch.distributed as dist
from lightning import Fabric
from lightning.fabric.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from bridge_client import BridgeError, Interrupted, Resumable
from bridge_client._ranks.group import Group
from bridge_client.loops.resumable import files
from tests.contract.acts import on_ranks, warn
from tests.resumable.harness import (
    ROWS,
    Noisy,
    across_ranks,
    alone,
    loss_of,
    network,
    outcome,
    resumes,
    ticking,
    train_on,
    validate,
)
from tests.rig.selection import full_except

WIDE = 120
KEPT = []


def shared_out(size=3, **options):
    torch.manual_seed(dist.get_rank())
    return DataLoader(data := Noisy(36), size, sampler=DistributedSampler(data), **options)


def epochs(tick, model, optimizer, loader, **more):
    """Two batches make a step."""
    with Resumable(model=model, optimizer=optimizer, **more) as run:
        for epoch in run.epochs(2):
            loader.sampler.set_epoch(epoch)
            for index, rows in run.enumerate(loader):
                tick(epoch, index)
                loss_of(model, rows).backward()
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
            run.state[epoch] = validate(model)
    return outcome(model, run.state)


def ddp_with_workers(tick):
    model = DistributedDataParallel(network(width=WIDE))
    model.register_comm_hook(None, fp16_compress_hook)
    loader = shared_out(num_workers=1, persistent_workers=True)
    return epochs(tick, model, torch.optim.Adam(model.parameters(), 0.01), loader)


def compiled_ddp(tick):
    model = torch.compile(DistributedDataParallel(network(width=WIDE)), backend="eager")
    return epochs(tick, model, torch.optim.Adam(model.parameters(), 0.01), shared_out())


def zero_redundancy(tick):
    model = DistributedDataParallel(network(width=WIDE))
    return epochs(tick, model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01), shared_out())


def a_model_for_each_rank(tick):
    model = network(dist.get_rank())
    return epochs(tick, model, torch.optim.Adam(model.parameters(), 0.01), shared_out())


def sharded(model, mesh=None):
    mesh = mesh["data_parallel"] if mesh else dist.init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp2(tick):
    model = sharded(network(width=WIDE))
    return epochs(tick, model, torch.optim.Adam(model.parameters(), 0.01), shared_out())


def two_models_out_of_step(tick):
    critic, maker = (DistributedDataParallel(network(seed, WIDE), forward_sync_buffers=False) for seed in (1, 2))
    optimizers, loader = [torch.optim.Adam(one.parameters(), 0.01) for one in (critic, maker)], shared_out()
    with Resumable(critic=critic, maker=maker, optimizers=optimizers) as run:
        for epoch in run.epochs(2):
            for index, rows in run.enumerate(loader):
                tick(epoch, index)
                train_on(critic, optimizers[0], rows)
                if index == 3:
                    train_on(maker, optimizers[1], rows)
            if dist.get_rank() == 0:
                run.state[epoch] = sum(rows.sum().item() for _, rows in run.enumerate(DataLoader(Noisy(4))))
        # Where DDP is the last to let go of gloo's group, PyTorch can deadlock.
        KEPT.append(dist.group.WORLD)
        dist.barrier()
        dist.destroy_process_group()
    return outcome(critic, maker, run.state)


def with_fabric(strategy):
    def loop(tick):
        fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy())
        fabric.launch()
        model = fabric.setup(network(width=WIDE))
        optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters(), 0.01))
        torch.manual_seed(fabric.global_rank)
        loader = fabric.setup_dataloaders(DataLoader(Noisy(36), 3, shuffle=True))
        with Resumable(fabric=fabric, model=model, optimizer=optimizer) as run:
            for epoch in run.epochs(2):
                for index, rows in run.enumerate(loader):
                    tick(epoch, index, rows.tolist())
                    fabric.backward(loss_of(model, rows))
                    if index % 2:
                        optimizer.step()
                        optimizer.zero_grad()
        return outcome(model)

    return loop


LOOPS = {
    **{one.__name__: one for one in (ddp_with_workers, compiled_ddp, zero_redundancy, a_model_for_each_rank)},
    **{one.__name__: one for one in (fsdp2, two_models_out_of_step)},
    "fabric": with_fabric(DDPStrategy),
    "fabric_in_shards": with_fabric(lambda: ModelParallelStrategy(sharded, dist.get_world_size(), 1)),
}


@pytest.fixture(autouse=True, scope="module")
def imported_before_the_forks():
    import torch._dynamo
    import torch.distributed.checkpoint.state_dict  # noqa: F401

    import bridge_client.loops.resumable.run  # noqa: F401


@pytest.mark.parametrize(
    "name", full_except(LOOPS, "ddp_with_workers", "zero_redundancy", "fsdp2", "two_models_out_of_step", "fabric")
)
def test_stopped_in_each_epoch_it_ends_as_it_does_alone(agent, capfd, tmp_path, name):
    across_ranks(agent, capfd, tmp_path, LOOPS[name], 3)


def test_what_the_ranks_share_is_stored_once_and_opens_with_torch_load(agent, tmp_path):
    (weights, *_), *_ = on_ranks(3, tmp_path, lambda _: ddp_with_workers(ticking()[0]))
    folder = tmp_path / agent.records("checkpoint")[-1]["path"]
    assert outcome(torch.load(folder / "model.pt"))[0] == {key[len("module.") :]: one for key, one in weights.items()}
    own = torch.load(folder / "ranks/1.pt", weights_only=False)
    assert not any(torch.is_tensor(own["model"][name]) for name in ("0.weight", "3.weight"))


@pytest.mark.parametrize("loop", [ddp_with_workers, fsdp2])
def test_on_fewer_ranks_it_goes_on_from_about_the_same_sample(agent, capfd, tmp_path, loop):
    assert on_ranks(3, tmp_path, lambda _: loop(ticking({0: warn})[0])) == [Interrupted] * 3
    agent.next_attempt()

    def rest(_):
        tick, seen = ticking()
        loop(tick)
        return seen[0]

    assert on_ranks(2, tmp_path, rest) == [(0, 3)] * 2
    assert "the number of ranks has changed" in resumes(capfd.readouterr().err)[0]


def test_an_optimizer_that_differs_by_rank_is_not_given_to_another_number(agent, tmp_path):
    on_ranks(3, tmp_path, lambda _: zero_redundancy(ticking({0: warn})[0]))
    agent.next_attempt()
    assert on_ranks(2, tmp_path, lambda _: zero_redundancy(ticking()[0])) == [BridgeError] * 2


def test_a_periodic_save_that_fails_on_one_rank_costs_only_that_save(agent, always_due, capfd, tmp_path):
    def loop(tick):
        class Flaky:
            def state_dict(self):
                if dist.get_rank() == 1 and steps == [1]:
                    raise OSError("planted")
                return {}

            def load_state_dict(self, state):
                pass

        model, steps = DistributedDataParallel(network()), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with Resumable(model=model, optimizer=optimizer, flaky=Flaky()) as run:
            for step in run.steps(4):
                steps[:] = [step]
                train_on(model, optimizer, torch.randn(3, 4))
        return outcome(model)

    assert on_ranks(2, tmp_path, lambda _: loop(None)) == on_ranks(2, tmp_path, lambda _: alone(loop)[0])
    assert [one["step"] for one in agent.records("checkpoint")] == [1, 3, 4, 4]
    assert "a periodic save failed" in capfd.readouterr().err


def test_ranks_whose_loaders_differ_in_length_may_leave_them_in_different_ways(agent, capfd, tmp_path):
    def loop(tick):
        model = DistributedDataParallel(network())
        optimizer, loader = torch.optim.Adam(model.parameters()), DataLoader(Noisy(9 + 3 * dist.get_rank()), 3)
        with Resumable(model=model, optimizer=optimizer) as run:
            for epoch in run.epochs(2):
                for index, rows in run.enumerate(loader):
                    if index == 3:
                        break
                    tick(epoch, index)
                    train_on(model, optimizer, rows)
        return outcome(model)

    across_ranks(agent, capfd, tmp_path, loop, 2)


def with_a_probe_on_one_rank(tick, run, model, optimizer):
    for epoch in run.epochs(3):
        if dist.get_rank() == 0:
            train_on(probe := torch.nn.Linear(4, 1), torch.optim.SGD(probe.parameters(), 0.1), ROWS)
        for _, rows in run.enumerate(shared_out(6)):
            tick(epoch)
            train_on(model, optimizer, rows)


def with_a_step_left_out_on_one_rank(tick, run, model, optimizer):
    for step in run.steps(20):
        tick(step)
        optimizer.zero_grad()
        loss_of(model, ROWS).backward()
        if (step, dist.get_rank()) != (9, 1):
            optimizer.step()


def with_uneven_inputs(tick, run, model, optimizer):
    for epoch in run.epochs(5):
        with model.join():
            for index, rows in run.enumerate(DataLoader(Noisy(6 + 6 * dist.get_rank()), 3)):
                index or tick(epoch)
                train_on(model, optimizer, rows)


@pytest.mark.parametrize(
    ("loops", "at"), [(with_a_probe_on_one_rank, 4), (with_a_step_left_out_on_one_rank, 12), (with_uneven_inputs, 1)]
)
def test_ranks_that_step_differently_still_stop_together(agent, tmp_path, loops, at):
    def loop(tick):
        model = DistributedDataParallel(network(), forward_sync_buffers=False)
        with Resumable(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters()))) as run:
            loops(tick, run, model, optimizer)
        return outcome(model)

    assert on_ranks(2, tmp_path, lambda _: loop(ticking({at: warn})[0])) == [Interrupted] * 2
    agent.next_attempt()
    assert on_ranks(2, tmp_path, lambda _: loop(ticking()[0])) == on_ranks(2, tmp_path, lambda _: alone(loop)[0])


# In the same row of the checksum's table, and in the same column.
@pytest.mark.parametrize(("dtype", "place"), [(torch.bool, 2), (torch.float32, 1 + 2039)])
def test_a_rank_keeps_a_large_tensor_that_has_the_first_ranks_numbers_in_other_places(tmp_path, dtype, place):
    store, seen = dist.HashStore(), torch.zeros(2, 200_000, dtype=dtype)
    seen[0, 1] = seen[1, place] = 1

    def save(rank):
        state = {"seen": seen[rank].clone(), "shared": seen[0].clone(), "empty": torch.zeros(0)}
        files.write(str(tmp_path), Group(store, rank, 2), lambda: {"part": state}, [])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(save, range(2)))
    assert files.Reader(str(tmp_path), 1, []).read("part")["seen"].equal(seen[1])
    own = torch.load(tmp_path / "ranks/1.pt", weights_only=False)["part"]
    assert isinstance(own["shared"], files.AsOnTheFirstRank)
