"""Skipped batches are loaded only where the short cut has failed, and where that is quick and of use."""

import os
import random
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from bridge_client import Interrupted
from bridge_client._session.replay import Replay
from tests.lightning.fits import alone, how_it_resumed, trainer
from tests.workloads.models import ROWS, At, Model, Rows, RunsOn, pl

AGAIN = "are loaded and dropped"


class Counts(Rows):
    """In a place that nothing can reach."""

    def __getitem__(self, index):
        os.environ["CALLS"] = str(calls := int(os.environ.get("CALLS", 0)) + 1)
        return index, super().__getitem__(index)[1] + calls


class Noisy(Rows):
    def __getitem__(self, index):
        return index, ROWS[index] + random.SystemRandom().random()


def script(data, at=0, **options):
    pl.seed_everything(0)
    trainer(At(at)).fit(model := Model(), DataLoader(data, 2, **options))
    return [one.tolist() for one in model.parameters()]


def stop(agent, *arguments, **options):
    with pytest.raises(Interrupted):
        script(*arguments, **options)
    agent.next_attempt()


@pytest.fixture
def little_time(monkeypatch):
    """A rehearsal has no time limit."""
    monkeypatch.setattr(Replay, "seconds_left", property(lambda _: 1e-6, lambda *_: None), raising=False)


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True, "multiprocessing_context": "spawn"}], ids=str)
def test_augmenting_workers_load_no_batch_that_was_trained(agent, capsys, options):
    options = {"num_workers": 2, **options}
    with alone():
        expected = script(Rows(20, augment=True), **options)
    stop(agent, Rows(20, augment=True, loads="loads"), 13, **options)
    Path("loads").unlink()
    assert script(Rows(20, augment=True, loads="loads"), **options) == expected
    assert sorted(map(int, Path("loads").read_text().split())) == list(range(6, 20))
    assert how_it_resumed(capsys.readouterr().err) == "exactly"


def test_where_the_first_batch_differs_the_skipped_ones_are_loaded(agent, capsys):
    with alone():
        expected = script(Counts(12), num_workers=2, shuffle=True)
    for at in (3, 1, 5):
        stop(agent, Counts(12), at, num_workers=2, shuffle=True)
    assert script(Counts(12), num_workers=2, shuffle=True) == expected
    said = capsys.readouterr().err
    assert said.count(AGAIN) == said.count(", exactly\n") == 3


def test_a_stop_before_the_first_batch_leaves_the_replay_to_the_next_attempt(agent, capsys):
    with alone():
        expected = script(Counts(12), num_workers=1)
    stop(agent, Counts(12), 3, num_workers=1)
    agent.warn()
    stop(agent, Counts(12), num_workers=1)
    assert script(Counts(12), num_workers=1) == expected and how_it_resumed(capsys.readouterr().err) == "exactly"


@pytest.mark.parametrize(
    "make", [lambda: (Counts(12), {"num_workers": 1}), lambda: (RunsOn(), {})], ids=["epoch", "all"]
)
@pytest.mark.parametrize("forced", ["off", "on"])
def test_a_replay_that_would_take_long_runs_only_on_request(agent, capsys, monkeypatch, little_time, make, forced):
    monkeypatch.setenv("REQUEUE_BRIDGE_REPLAY", forced)
    with alone():
        expected = script(make()[0], **make()[1])
    stop(agent, make()[0], 4, **make()[1])
    assert (script(make()[0], **make()[1]) == expected) == (forced == "on")
    said = how_it_resumed(capsys.readouterr().err)
    assert said == "exactly" if forced == "on" else "over a tenth of this attempt (REQUEUE_BRIDGE_REPLAY=on" in said


def test_a_replay_that_has_not_helped_is_not_tried_again(agent, capsys):
    for _ in range(3):
        stop(agent, Noisy(20), 2)
    said = capsys.readouterr().err
    assert said.count(AGAIN) == 1 and said.count("approximate: the first batch is not the one") == 2
