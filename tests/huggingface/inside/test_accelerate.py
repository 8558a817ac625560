"""A loop of one's own on Accelerate, under `Resumable`."""

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

from bridge_client import Resumable
from tests.resumable.harness import (
    Noisy,
    across_ranks,
    alone,
    loss_of,
    network,
    outcome,
    resumes,
    stopped_again_and_again,
    validate,
)
from tests.resumable.shapes import Average, Stream
from tests.rig.selection import full

# Its items import every model of the library.
LAZY = transformers.MODEL_MAPPING


def accelerated(data, **options):
    def loop(tick):
        AcceleratorState._reset_state(reset_partial_state=True), GradientState._reset_state()
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = network(width=120)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 40)
        loaders = DataLoader(data(accelerator.num_processes), 3, **options), DataLoader(Noisy(), 2, shuffle=True)
        accelerator.register_for_checkpointing(average := Average(model))
        wrapped, optimizer, scheduler, loader, checks = accelerator.prepare(model, optimizer, scheduler, *loaders)
        with Resumable(accelerator=accelerator) as run:
            for epoch in run.epochs(2):
                for index, rows in run.enumerate(loader):
                    tick(epoch, index, rows.tolist())
                    with accelerator.accumulate(wrapped):
                        accelerator.backward(loss_of(wrapped, rows))
                        optimizer.step()
                        scheduler.step()
                        optimizer.zero_grad()
                    average.update(model)
                run.state[epoch] = validate(wrapped, checks)
        return outcome(model, average.shadow, run.state, scheduler.get_last_lr())

    return loop


def five_batches(ranks):
    """The last step of an epoch has one."""
    return Noisy(15 * ranks)


@pytest.fixture(autouse=True)
def no_accelerator_is_left():
    yield
    AcceleratorState._reset_state(reset_partial_state=True), GradientState._reset_state()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=["main", "workers"])
def test_stopped_at_each_step_it_trains_each_batch_once(agent, capsys, options):
    expected = alone(loop := accelerated(five_batches, shuffle=True, **options))
    *found, stops = stopped_again_and_again(agent, loop)
    assert tuple(found) == expected
    assert stops == 6 and resumes(capsys.readouterr().err) == ["exactly"] * 6


@pytest.mark.parametrize(("data", "options"), [(five_batches, {"shuffle": True}), full(lambda _: Stream(63), {})])
def test_on_three_ranks(agent, capfd, tmp_path, data, options):
    across_ranks(agent, capfd, tmp_path, accelerated(data, **options), 3)
