"""How a loop ends, is handed back, and is extended."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from bridge_client import Resumable
from bridge_client._identity import command
from bridge_client._protocol import environment
from tests.contract.acts import Killed, kill
from tests.resumable.harness import (
    ROWS,
    alone,
    crashed,
    outcome,
    resumes,
    stopped,
    ticking,
    train_on,
    usual,
    validate,
)


def training(tick, epochs=2, max_steps=99, steps=0, lr=0.01, after=int):
    model, _, loader = usual()
    optimizer, step = torch.optim.Adam(model.parameters(), lr), 0
    with Resumable(model=model, optimizer=optimizer) as run:
        for _ in run.epochs(epochs):
            for _, rows in run.enumerate(loader):
                tick(step)
                train_on(model, optimizer, rows)
                if (step := step + 1) == max_steps:
                    break
            for _ in range(steps):
                train_on(model, optimizer, ROWS)
            if step == max_steps:
                break
        after and after()
    return outcome(model)


def again(agent, start_agent, first, then):
    """Gives the steps that the second submission trains."""

    def submit(options):
        tick, seen = ticking()
        argv = ["train.py", *(f"--{name}={value}" for name, value in options.items())]
        # As in a process of its own, whose command and variables count.
        is_new = mock.patch.object(environment, "began_in_this_attempt", lambda: True)
        with mock.patch.object(command, "_words", lambda: argv), is_new, ThreadPoolExecutor(1) as pool:
            return pool.submit(training, tick, **options).result(), [step for (step,) in seen]

    submit(first)
    agent.submitted_again(start_agent)
    result, seen = submit(then)
    assert result == alone(lambda tick: training(tick, **then))[0]
    return seen


@pytest.mark.parametrize(
    ("first", "then", "trained", "said"),
    [
        ({}, {}, [], "the run had finished, so it is not trained again"),
        ({"max_steps": 6}, {"max_steps": 6}, [], "the run had finished, so it is not trained again"),
        ({"epochs": 2}, {"epochs": 3}, [8, 9, 10, 11], ", exactly"),
        ({"epochs": 2}, {"epochs": 1}, [0, 1, 2, 3], "It trains afresh"),
        ({"max_steps": 3}, {"max_steps": 6}, [0, 1, 2, 3, 4, 5], "cannot go on from its end, so it trains afresh"),
        ({"steps": 1}, {"steps": 3}, list(range(8)), "cannot go on from its end, so it trains afresh"),
        ({}, {"lr": 0.02}, list(range(8)), "optimizer.lr was 0.01 and is now 0.02"),
    ],
    ids=str,
)
def test_a_finished_run_that_is_submitted_again(start_agent, capsys, first, then, trained, said):
    assert again(start_agent().join(), start_agent, first, then) == trained
    assert said in capsys.readouterr().err


def test_a_limit_that_had_broken_the_loop_goes_on_from_the_save_before(start_agent, always_due, capsys):
    assert again(start_agent().join(), start_agent, {"max_steps": 3}, {"max_steps": 6}) == [2, 3, 4, 5]
    [approximate] = resumes(capsys.readouterr().err)
    assert "max_steps was 3 and is now 6" in approximate


def test_a_crash_after_the_loop_costs_no_training(agent):
    def loop(tick):
        return training(tick, after=tick)

    crashed(agent, loop, at=8)
    tick, seen = ticking()
    assert (loop(tick), seen) == (alone(loop)[0], [()])
    assert [(one["step"], one.get("final", False)) for one in agent.records("checkpoint")] == [(8, False), (8, True)]


@pytest.mark.parametrize(("breaks", "warns"), [(False, False), (True, True)])
def test_code_after_the_loop_changes_the_model_once(agent, capsys, breaks, warns):
    def loop(tick):
        model, optimizer, loader = usual()
        with Resumable(model=model, optimizer=optimizer) as run:
            for index, rows in run.enumerate(loader):
                train_on(model, optimizer, rows)
                if breaks and index == 2:
                    break
            model[0].weight.data.mul_(2)
        return outcome(model)

    for _ in range(2):
        assert loop(None) == alone(loop)[0]
        agent.next_attempt(99)
    assert ("the code after the loop changes the model each time" in capsys.readouterr().err) is warns


def test_an_exception_in_a_step_saves_nothing(agent):
    with pytest.raises(Killed):
        training(ticking({2: kill})[0])
    assert not agent.records("checkpoint")


def test_an_epoch_that_the_script_gives_up_after_an_error_is_left_behind(agent, capsys):
    def loop(tick):
        model, optimizer, loader = usual()
        with Resumable(model=model, optimizer=optimizer) as run:
            for epoch in run.epochs(2):
                try:
                    for index, rows in run.enumerate(loader):
                        tick()
                        train_on(model, optimizer, rows * (1 / (epoch + index - 2) if epoch == 0 else 1))
                except ZeroDivisionError:
                    run.state["loss"] = validate(model)
        return outcome(model, run.state)

    stopped(agent, loop, at=4)
    assert loop(ticking()[0]) == alone(loop)[0] and resumes(capsys.readouterr().err) == ["exactly"]


def answering(flag):
    def loop(tick):
        model, optimizer, loader = usual()
        told, event = False, threading.Event()

        def handler(*_):
            nonlocal told
            told = flag == "a variable" or event.set()

        before = signal.signal(signal.SIGUSR1, handler)
        try:
            with Resumable(model=model, optimizer=optimizer) as run:
                for _ in run.epochs(2):
                    for _, rows in run.enumerate(loader):
                        tick()
                        train_on(model, optimizer, rows)
                        if told or event.is_set():
                            break
                    if told or event.is_set():
                        break
        finally:
            signal.signal(signal.SIGUSR1, before)
        return outcome(model)

    return loop


@pytest.mark.parametrize(("flag", "saved"), [("a variable", [3]), ("an event", [])])
def test_a_script_that_leaves_its_loop_at_the_warning_has_not_finished(agent, flag, saved):
    stopped(agent, loop := answering(flag), at=2)
    assert [one["step"] for one in agent.records("checkpoint")] == saved
    assert loop(ticking()[0]) == alone(loop)[0]


def test_folds_get_their_own_checkpoints(agent):
    def folds(tick):
        results = []
        for fold in range(3):
            model, optimizer, _ = usual()
            with Resumable(model=model, optimizer=optimizer) as run:
                for _, rows in run.enumerate(torch.utils.data.DataLoader(ROWS.roll(fold, 0), 4)):
                    tick(fold)
                    train_on(model, optimizer, rows)
            results.append(outcome(model))
        return results

    first = stopped(agent, folds, at=4)
    tick, seen = ticking()
    assert (folds(tick), first + seen) == alone(folds)


def test_steps_that_nothing_shows_still_get_safe_points(agent):
    def loop(tick):
        model, optimizer, _ = usual()
        with Resumable(model=model, optimizer=optimizer) as run:
            for _ in run.steps(300):
                tick()
                model[0].bias.data += torch.rand(())
        return outcome(model)

    assert len(stopped(agent, loop, at=3)) == 256
    assert loop(ticking()[0]) == alone(loop)[0]


def test_a_sweep_over_functions_that_skips_what_it_has_finished(agent, monkeypatch):
    monkeypatch.setattr(environment, "began_in_this_attempt", lambda: True)

    def sweep(functions):
        for function in functions:
            model, optimizer, loader = usual()
            with Resumable(model=model, optimizer=optimizer) as run:
                for _, rows in run.enumerate(loader):
                    train_on(model, optimizer, function(rows))
        return outcome(model)

    def in_a_thread(*functions):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(sweep, iter(functions)).result()

    in_a_thread(torch.sin)
    agent.next_attempt(99)
    assert in_a_thread(torch.cos) == alone(lambda _: sweep([torch.cos]))[0]
