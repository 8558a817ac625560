"""What holds under every adapter that trains a model for the script."""

import signal
import threading

import pytest
import torch.distributed as dist

from bridge_client import BridgeError
from bridge_client._session.fit_state import FitState
from bridge_client._state.parts import Part
from tests.contract.acts import how_it_resumed, on_ranks, stop, undisturbed, warn
from tests.contract.scripts import FITS, Script, resumable

pytestmark = pytest.mark.parametrize("run", FITS)


def test_attributes_generators_and_thawed_layers_come_back(agent, capsys, run):
    expected = undisturbed(run, is_untidy=True)
    stop(agent, run, at=2, is_untidy=True)
    stop(agent, run, at=4, is_untidy=True)
    assert how_it_resumed(capsys.readouterr().err) == "exactly"
    assert run(Script(is_untidy=True)) == expected


def test_a_finished_fit_is_handed_back(agent, run):
    first = run(Script(is_untidy=True))
    agent.next_attempt(99)
    assert (run(again := Script(is_untidy=True)), again.trained) == (first, [])


def test_a_finished_fit_with_a_higher_limit_trains_on(start_agent, run):
    agent = start_agent().join()
    run(Script(steps=5, is_untidy=True))
    agent.submitted_again(start_agent)
    assert run(again := Script(is_untidy=True)) == undisturbed(run, is_untidy=True)
    assert again.trained == [5, 6, 7]


def test_what_cannot_be_copied_is_named(agent, capsys, run):
    stop(agent, run, at=2, before={1: lambda network, _: setattr(network, "lock", threading.Lock())})
    run(Script())
    assert how_it_resumed(capsys.readouterr().err).endswith("'s network could not be restored")


@pytest.mark.parametrize(
    ("part", "said"),
    [
        (Part("the planted part", int, lambda _: None), "exactly"),
        (Part("the planted part", int, lambda _: ["it is lost, because"]), "it is lost, because"),
        (Part("the planted part", int), "the planted part was not restored"),
        (Part("the planted part", lambda: 1 / 0), "the planted part could not be kept (ZeroDivisionError"),
        (Part("the planted part", int, lambda zero: 1 / zero), "the planted part could not be kept (ZeroDivisionError"),
    ],
    ids=["restored", "lost", "silent", "not captured", "raises"],
)
def test_exactly_follows_from_the_reports_of_the_parts(agent, capsys, monkeypatch, run, part, said):
    parts = FitState.parts
    monkeypatch.setattr(FitState, "parts", lambda state, final: {"planted": part, **parts(state, final)})
    stop(agent, run, at=2)
    assert run(Script()) == undisturbed(run)
    assert how_it_resumed(capsys.readouterr().err).startswith(said)


def test_ending_training_in_answer_to_the_warning_does_not_finish_the_fit(agent, run):
    heard = []
    before = signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
    try:
        stop(agent, run, at=2, after={2: lambda _, end: heard and end()})
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert heard and run(Script()) == undisturbed(run)


def test_ending_training_for_a_reason_of_its_own_holds_though_a_warning_has_come(agent, run):
    after = {2: lambda _, end: end()}
    assert run(Script(before={2: warn}, after=after)) == undisturbed(run, after=after)
    assert agent.records("checkpoint")[-1]["final"]


def test_a_final_save_that_fails_leaves_the_script_its_model(agent, capsys, run):
    assert run(Script(saving=lambda: 1 / 0)) == undisturbed(run)
    assert "warning: training has finished, but" in capsys.readouterr().err


def test_a_rank_that_is_gone_by_the_final_save_fails_the_others(agent, tmp_path, monkeypatch, run):
    capture = FitState.capture

    def dies(state, final=False, **facts):
        # A loop of one's own saves its result before it knows that this is final.
        if (final or run is resumable) and dist.get_rank() == 1:
            raise MemoryError
        return capture(state, final, **facts)

    monkeypatch.setattr(FitState, "capture", dies)
    first, second = on_ranks(2, tmp_path, lambda _: run(Script()))
    assert issubclass(first, BridgeError) and second is MemoryError
