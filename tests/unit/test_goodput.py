"""Where `history` says that the time went, for ledgers whose answer is plain."""

import pytest

from host_agent.commands import goodput
from host_agent.core import records as r
from host_agent.core.records import Outcome, time_of

BASE = 1_800_000_000


def at(kind, second, *fields, **more):
    return kind(time_of(BASE + second), *fields, **more)


def start(second, job="7", queued=None):
    return at(r.Start, second, "run", 1, job, "n", 0, {}, "", queued_at=queued and BASE + queued)


def saved(second, step, **more):
    return at(r.Checkpoint, second, "", f"step-{step}", step, save_seconds=5, **more)


def ends(second, outcome):
    final = outcome not in r.GOING_ON
    return [
        at(r.Decision, second, outcome if final else Outcome.REQUEUEING, ""),
        at(r.End, second, outcome, 0, "", final),
    ]


FIRST = [start(0), at(r.Training, 10, "", 0), saved(115, 100)]


def last(second, step=100):
    return [
        at(r.Training, second, "", step),
        saved(second + 105, 200, final=True),
        *ends(second + 125, Outcome.FINISHED),
    ]


CRASH = [at(r.Done, 145, ""), at(r.Failure, 147, r.Fault.EXCEPTION, "boom")]
HELD = [ends(115, Outcome.STOPPED)[0], at(r.End, 115, Outcome.STOPPED, 124, "", True, held=True)]
STORIES = {
    "a requeue": (
        [at(r.Request, 115, "", 100), *ends(118, Outcome.REQUEUED), start(180, queued=120), *last(190)],
        {"restarting": 15, "queued": 60},
    ),
    "a stop with a save, and no request": (
        [at(r.Stop, 115, "x"), saved(120, 100), *ends(123, Outcome.REQUEUED), start(123), *last(133)],
        {"saving": 15, "restarting": 13},
    ),
    "a stop whose save fails": (
        [at(r.Stop, 144, "x"), at(r.Done, 145, ""), *ends(145, Outcome.REQUEUED), start(145), *last(155)],
        {"lost": 30, "restarting": 10},
    ),
    "a crash": ([*CRASH, at(r.Relaunch, 147, Outcome.RELAUNCHED, ""), *last(157)], {"lost": 30, "restarting": 12}),
    "a dead node": ([start(400, queued=300), *last(410)], {"lost": 185, "queued": 100, "restarting": 10}),
    "a checkpoint that was damaged": (
        [saved(220, 150), at(r.Request, 220, "", 150), *ends(220, Outcome.REQUEUED), start(220), *last(230)],
        {"lost": 100, "saving": 15, "restarting": 10},
    ),
    "a weekend after a stop": (
        [*ends(115, Outcome.STOPPED), at(r.Successor, 9000, "8"), start(9060, "8", queued=9000), *last(9070)],
        {"idle": 8885, "queued": 60, "restarting": 10},
    ),
    "a weekend held in the queue": (
        [*HELD, at(r.Successor, 9000, "7"), start(9060, queued=116), *last(9070)],
        {"idle": 8885, "queued": 60, "restarting": 10},
    ),
    "a release by hand": ([*HELD, start(9060, queued=116), *last(9070)], {"idle": 8945, "restarting": 10}),
    "a stop in the queue": (
        [*ends(115, Outcome.REQUEUED), *ends(200, Outcome.STOPPED)[1:], start(9060, "8", queued=9000), *last(9070)],
        {"idle": 8885, "queued": 60, "restarting": 10},
    ),
}


@pytest.mark.parametrize("name", STORIES)
def test_each_second_is_counted_once_and_for_what_it_was(name):
    rest, more = STORIES[name]
    spent = goodput.account([*FIRST, *rest])
    expected = {"training": 200, "saving": 10, "script": 30, **more}
    assert {use.name.lower(): seconds for use, seconds in spent.items() if seconds} == expected
    assert sum(spent.values()) == r.seconds(rest[-1].time) - BASE
    assert goodput.share(spent) == round(200 / (sum(expected.values()) - expected.get("idle", 0)), 4)


@pytest.mark.parametrize(("is_alive", "kept", "lost"), [(True, 130, 0), (False, 100, 30)])
def test_unsaved_work_counts_while_the_run_lives(is_alive, kept, lost):
    spent = goodput.account(FIRST, BASE + 145, is_alive)
    assert (spent[goodput.Use.TRAINING], spent[goodput.Use.LOST]) == (kept, lost)


def test_a_run_with_no_loop_has_no_goodput():
    assert goodput.share(goodput.account([start(0), *ends(50, Outcome.FINISHED)])) is None


def test_a_background_save_costs_its_stall_and_holds_none_of_the_steps_during_its_write():
    late = at(r.Checkpoint, 50, "", "late", 1, save_seconds=12, stall_seconds=2)
    records = [start(0), at(r.Training, 10, "", 0), at(r.Stop, 45, "preempted"), late, *ends(60, Outcome.REQUEUED)]
    spent = goodput.account(records)
    assert [spent[use] for use in (goodput.Use.TRAINING, goodput.Use.SAVING, goodput.Use.LOST)] == [28, 2, 20]
