"""What `Resumable` cannot keep, it names: as an error at the start, or in place of "exactly"."""

import gc
import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from bridge_client import BridgeError, Resumable
from bridge_client.loops.resumable import marks
from tests.resumable import shapes
from tests.resumable.harness import (
    ROWS,
    Noisy,
    alone,
    outcome,
    resumes,
    stopped,
    ticking,
    train_on,
    usual,
    validate,
)
from tests.rig.agent import run


def test_with_no_agent_it_is_range_enumerate_and_dict_and_imports_no_library():
    code = """if True:
        import random, sys
        from bridge_client import Resumable
        with Resumable(noise=random.Random(0)) as run:
            print(run.epochs(3), run.steps(1, 4), type(run.enumerate("ab")), type(run.state), "torch" in sys.modules)
    """
    assert (
        run(sys.executable, "-c", code).stdout == "range(0, 3) range(1, 4) <class 'enumerate'> <class 'dict'> False\n"
    )


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ({"config": {"lr": 0.1}}, "cannot save config: a dict has no state_dict.* keep it in run.state"),
        ({"step": 0}, "cannot save step: a int"),
        ({"loader": DataLoader(ROWS)}, r"cannot save loader: .* give it to run\.enumerate"),
        ({"models": [torch.nn.Identity(), "teacher"]}, r"cannot save models\.1: a str"),
        ({"model": torch.nn.Identity}, "cannot save model: a type"),
    ],
)
def test_what_is_no_part_is_refused_by_name_also_with_no_agent(parts, said):
    with pytest.raises(TypeError, match=said):
        Resumable(**parts)


def test_a_state_that_cannot_be_saved_is_an_error_at_the_start(agent):
    class Locked(shapes.Average):
        def state_dict(self):
            return {"lock": threading.Lock()}

    error = pytest.raises(BridgeError, match=r"cannot save average, a Locked \(TypeError: cannot pickle")
    with error, Resumable(average=Locked(torch.nn.Identity())):
        pytest.fail("the block has begun")


def test_a_loop_outside_the_block_or_its_thread_is_refused(agent):
    with pytest.raises(BridgeError, match="call it within `with Resumable"):
        Resumable().epochs(3)
    with Resumable() as run, ThreadPoolExecutor() as pool, pytest.raises(BridgeError, match="block's own thread"):
        pool.submit(list, run.enumerate("ab")).result()


def test_an_optimizer_that_was_not_passed_is_named_at_its_first_step(agent, capsys):
    def loop(tick):
        model, optimizer, loader = usual()
        second = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        with Resumable(model=model, optimizer=optimizer) as run:
            for _, rows in run.enumerate(loader):
                train_on(model, optimizer, rows)
                second.step()
                tick(capsys.readouterr().err)

    [(first,), (later,)] = stopped(agent, loop, at=1)
    assert "warning: the optimizer second (SGD) has stepped, and was not passed" in first and not later
    tick, seen = ticking()
    loop(tick)
    assert resumes(seen[0][0]) == ["the optimizer second (SGD) was not passed to Resumable"]


def an_iterator_in_a_variable(tick):
    model, optimizer, loader = usual()
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    with Resumable(model=model, optimizer=optimizer) as run:
        for _ in run.steps(4):
            tick()
            train_on(model, optimizer, next(batches))


def an_iterator_in_a_zip(tick):
    model, optimizer, loader = usual()
    with Resumable(model=model, optimizer=optimizer) as run:
        for _, rows in zip(run.steps(4), loader):
            tick()
            train_on(model, optimizer, rows)


def workers_that_are_made_on_the_way(tick):
    model, optimizer, _ = usual()
    checks = None
    with Resumable(model=model, optimizer=optimizer) as run:
        for _ in run.steps(4):
            tick()
            checks = checks or DataLoader(Noisy(4), 2, num_workers=1, persistent_workers=True)
            train_on(model, optimizer, ROWS * validate(model, checks))


def data_from_the_models_parameters(tick):
    """The first batch after the resume is the same."""
    model, optimizer, _ = usual()
    with Resumable(model=model, optimizer=optimizer) as run:
        for _ in run.epochs(1):
            data = TensorDataset(torch.cat([ROWS, ROWS * model[0].bias.detach().sum()]))
            for _, (rows,) in run.enumerate(DataLoader(data, 4)):
                tick()
                train_on(model, optimizer, rows)


def a_librarys_object(tick):
    model, optimizer, loader = usual()
    turns = shapes.Cycler(object(), object(), object())
    with Resumable(model=model, optimizer=optimizer) as run:
        for _, rows in run.enumerate(loader):
            tick()
            turns.next()
            train_on(model, optimizer, rows)


def a_list_of_the_parameters(tick):
    (model, optimizer, loader), clipped = usual(), []
    with Resumable(model=model, optimizer=optimizer) as run:
        for index, rows in run.enumerate(loader):
            tick()
            clipped = list(model[0].parameters()) if index == 0 else clipped
            train_on(model, optimizer, rows)
            torch.nn.utils.clip_grad_norm_(clipped, 1)


def a_count_around_a_generator(tick):
    model, optimizer, loader = usual()

    def batches():
        for _ in run.epochs(2):
            yield from run.enumerate(loader)

    with Resumable(model=model, optimizer=optimizer) as run:
        for step, (_, rows) in enumerate(batches()):
            tick()
            train_on(model, optimizer, rows * step)


def a_lock_in_the_state(tick):
    model, optimizer, loader = usual()
    with Resumable(model=model, optimizer=optimizer) as run:
        for _, rows in run.enumerate(loader):
            tick()
            run.state["lock"] = threading.Lock()
            train_on(model, optimizer, rows)


def another_optimizer_takes_over(tick):
    model, optimizer, loader = usual()
    with Resumable(model=model, optimizer=optimizer) as run:
        for index, rows in run.enumerate(loader):
            tick()
            optimizer = torch.optim.SGD(model.parameters(), 0.1) if index == 1 else optimizer
            train_on(model, optimizer, rows)


@pytest.mark.parametrize(
    ("loop", "said"),
    [
        (an_iterator_in_a_variable, "the variable batches of an_iterator_in_a_variable() could not be restored"),
        (an_iterator_in_a_zip, "a loader of Noisy begins its pass again, since it was not given to run.enumerate()"),
        (workers_that_are_made_on_the_way, "the persistent workers of a loader of Noisy start afresh"),
        (data_from_the_models_parameters, "the data has changed"),
        (a_librarys_object, "the variable turns of a_librarys_object() could not be restored"),
        (a_list_of_the_parameters, "the variable clipped of a_list_of_the_parameters() could not be restored"),
        (a_count_around_a_generator, "the enumerate() around run.epochs() begins to count anew"),
        (a_lock_in_the_state, "run.state['lock'] could not be restored"),
        (another_optimizer_takes_over, "the optimizer optimizer (SGD) was not passed to Resumable"),
    ],
)
def test_what_is_lost_is_named(agent, capsys, loop, said):
    stopped(agent, loop, at=1)
    loop(ticking()[0])
    assert said in resumes(capsys.readouterr().err)[0]


def test_where_epochs_are_too_short_for_a_whole_mark_their_top_still_finds_its_numbers(agent, capsys, monkeypatch):
    monkeypatch.setattr(marks, "_FREE_SECONDS", -1e9)

    def loop(tick):
        (model, optimizer, _), size = usual(), 1
        with Resumable(model=model, optimizer=optimizer) as run:
            for _ in run.epochs(3):
                size += 1
                for _, rows in run.enumerate(DataLoader(ROWS, size, shuffle=True, drop_last=True)):
                    tick()
                    train_on(model, optimizer, rows)
        return outcome(model)

    stopped(agent, loop, at=7)
    assert loop(ticking()[0]) == alone(loop)[0] and resumes(capsys.readouterr().err) == ["exactly"]


def test_under_the_agent_the_epochs_still_answer_as_a_range(agent):
    with Resumable() as run:
        epochs = run.epochs(1, 4)
        assert (epochs[-1], epochs.stop, len(epochs), 2 in epochs, list(epochs)) == (3, 4, 3, True, [1, 2, 3])


def test_earlier_weights_that_are_too_large_to_keep_are_named(agent, capsys, monkeypatch):
    monkeypatch.setattr(marks, "_MAX_WEIGHTS_BYTES", 0)
    stopped(agent, shapes.the_top_labels_the_data_and_exports, at=1)
    shapes.the_top_labels_the_data_and_exports(ticking()[0])
    assert marks.TOO_LARGE in resumes(capsys.readouterr().err)[0]


def test_a_script_that_skips_its_loop_does_not_get_away_with_an_untrained_model(agent):
    def loop(tick):
        model, optimizer, loader = usual()
        with Resumable(model=model, optimizer=optimizer) as run:
            for _, rows in () if run.state else run.enumerate(loader):
                tick()
                run.state["begun"] = train_on(model, optimizer, rows)

    stopped(agent, loop, at=1)
    with pytest.raises(BridgeError, match="the script has not come back to the loop of the save"):
        loop(ticking()[0])


def test_an_optimizer_keeps_a_state_that_is_more_precise_than_its_parameters(agent, capsys):
    class Precise(torch.optim.Optimizer):
        def step(self):
            for one in self.param_groups[0]["params"]:
                master = self.state[one].setdefault("master", one.detach().double())
                one.data.copy_(master.sub_(1e-3 * one.grad))

    def loop(tick):
        model, _, loader = usual()
        optimizer = Precise(model.parameters(), {})
        with Resumable(model=model, optimizer=optimizer) as run:
            for _, rows in run.enumerate(loader):
                tick()
                train_on(model, optimizer, rows)
        return outcome(model, optimizer.state_dict()["state"])

    stopped(agent, loop, at=1)
    assert loop(ticking()[0]) == alone(loop)[0] and resumes(capsys.readouterr().err) == ["exactly"]


def test_after_the_block_nothing_is_patched_and_the_model_is_freed_at_once(agent):
    def loop(tick):
        model, optimizer, loader = usual()
        with Resumable(model=model, optimizer=optimizer) as run:
            for _ in run.epochs(2):
                for _, rows in run.enumerate(loader):
                    tick()
                    train_on(model, optimizer, rows)
        return run, weakref.ref(model), weakref.ref(loader)

    def methods():
        iterators = torch.utils.data.dataloader._BaseDataLoaderIter
        hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
        return torch.nn.Module._call_impl, torch.nn.Module.state_dict, iterators.__init__, len(hooks)

    before = methods()
    stopped(agent, loop, at=5)
    gc.disable()
    try:
        _, *references = loop(ticking()[0])
        assert [one() for one in references] == [None, None]
    finally:
        gc.enable()
    assert methods() == before
