"""The period of saves, and what the core makes of a background save's late record."""

import dataclasses
import itertools
import math

import pytest

from bridge_client._protocol.work import Work
from host_agent.core import calls, status, timing
from host_agent.core import events as e
from host_agent.core import records as r
from host_agent.core.run import Attempt, Run
from host_agent.settings import Settings
from tests.unit.test_night import HOUR, JOB, MINUTE, Night


def young(stall, mtbf=8 * HOUR):
    return math.sqrt(2 * stall * mtbf)


class Loop(Night):
    def __init__(self, run=None, job=JOB, **settings):
        super().__init__(run, **settings)
        self.state, self.step, self.said = self.state._replace(job=job), 0, []
        self.opens()

    def record(self, write, stall=None, after=0, **fields):
        self.step += 1
        fields = {"step": self.step, "save_seconds": write, "stall_seconds": stall, **fields}
        return self.feed(calls.Saved(r.Checkpoint("", "", f"/{self.step}", **fields)), after)

    def saves_when_due(self, write, stall=None):
        """Returns when it began."""
        effects = self.feed(calls.Heartbeat(claim="a", save_taken=True), self.save_in())
        self.said += [one.line for one in effects if isinstance(one, e.Say)]
        self.record(write, stall, after=write)
        return self.now - write

    @property
    def shown(self):
        return status.of(self.state, self.now)


def test_the_first_save_is_early():
    night = Night().opens(after=5 * HOUR)
    assert (night.save_in(), night.save_in(after=61)) == (MINUTE, 0)


@pytest.mark.parametrize(
    ("stall", "write", "mtbf", "period", "why"),
    [
        (1, 12, 8 * HOUR, 4 * MINUTE, "loses least, with a stall of 1s and a failure every 8h1m"),
        (1, 12, 72 * HOUR, 12 * MINUTE, "from --mtbf 72h, and none in 1m1s"),
        (None, 2 * MINUTE, 8 * HOUR, young(2 * MINUTE), "a stall of 2m"),
        (1, 2 * MINUTE, 8 * HOUR, 20 * MINUTE, "a write takes 2m"),
        (0.01, 0.1, 8 * HOUR, MINUTE, "would gain under 0.1%"),
        (0.01, 0.1, HOUR, young(0.01, HOUR), "loses least"),
    ],
)
def test_the_period_is_youngs_within_its_bounds(stall, write, mtbf, period, why):
    (loop := Loop(mtbf=mtbf)).saves_when_due(write, stall)
    assert loop.shown.save_every == pytest.approx(period, rel=0.01) and why in loop.shown.save_every_why
    # It runs from the step that was saved, and not from the record.
    assert loop.save_in() + write - (stall or write) == pytest.approx(loop.shown.save_every)


def test_neither_the_first_stall_nor_a_save_in_the_foreground_sets_the_period():
    loop = Loop()
    loop.saves_when_due(12, stall=9)
    loop.saves_when_due(4, stall=1)
    for _ in range(6):
        loop.record(4, after=10)
    assert loop.save_in() == pytest.approx(young(1), rel=0.02)


def test_periodic_saves_that_no_longer_go_to_the_background_come_less_often():
    loop = Loop()
    for stall in (1, 1, 1, None, None, None):
        loop.saves_when_due(16, stall)
    assert loop.save_in() == pytest.approx(young(16), rel=0.05)


def test_a_save_of_the_users_own_resets_the_clock():
    assert Night(save_every=600).opens().saves(1).saves(1, after=590).save_in(after=20) == 580


def test_a_save_that_failed_is_not_asked_for_again_at_once():
    assert Night().opens().save_in(after=61, save_taken=True) == 30 * MINUTE


def test_no_save_is_asked_for_when_it_is_off_or_a_stop_is_due():
    assert Night(save_every=math.inf).opens().save_in(after=9 * HOUR) is None
    (night := Night().opens()).feed(e.Signal(Settings.warning_signal))
    assert night.save_in(after=HOUR) is None


def launch(number, ending):
    """It trains for an hour."""
    began, ended = r.time_of(number * 2 * HOUR), r.time_of(number * 2 * HOUR + HOUR)
    kinds = {
        "crash": r.Failure(ended, r.Fault.EXCEPTION, "a bug"),
        "exit": r.Failure(ended, r.Fault.EXIT, "status 3"),
        "stop": r.Stop(ended, "preempted"),
        "save": r.Checkpoint(ended, "", "/a", number),
        "late": r.Checkpoint(ended, "", "/a", number, stall_seconds=1, save_seconds=2),
        "request": r.Request(ended, ""),
        "decision": r.Decision(ended, r.Outcome.REQUEUEING, ""),
    }
    return [Attempt(number), r.Training(began, "", 0), *map(kinds.get, ending.split())]


@pytest.mark.parametrize(
    ("ending", "failures"),
    [
        ("crash decision", 7),
        ("stop decision", 7),
        ("stop late decision", 7),
        ("save", 7),
        ("stop save decision", 0),
        ("save request stop decision", 0),
        ("exit decision", 0),
    ],
)
def test_the_runs_own_failures_count_and_stops_with_a_save_do_not(ending, failures):
    loop = Loop(Run("run").after(one for number in range(1, 8) for one in launch(number, ending)))
    loop.step = 10
    loop.saves_when_due(2, stall=1)
    assert loop.shown.save_every == pytest.approx(young(1, 15 * HOUR / (1 + failures)), rel=0.01)


@pytest.mark.parametrize("given", [None, 600])
def test_an_arrays_tasks_that_start_together_spread_their_saves(given):
    loops = [Loop(job=dataclasses.replace(JOB, target=f"1_{index}"), save_every=given) for index in range(8)]
    times = [[loop.saves_when_due(5, stall=1) for _ in range(4)] for loop in loops]
    assert min(b - a for a, b in itertools.pairwise(sorted(one[0] for one in times))) > 5
    assert min(b - a for a, b in itertools.pairwise(sorted(itertools.chain(*(one[1:] for one in times))))) > 5


def test_a_long_run_says_its_period_only_when_that_has_changed_much():
    loop = Loop()
    for _ in range(1000):
        loop.saves_when_due(2, stall=0.2)
    assert len(loop.said) == 2 and loop.said[0].startswith("saving every 1m48s: that loses least")


def test_the_margin_has_room_for_a_write_in_flight_and_none_begins_just_before_the_stop():
    job = dataclasses.replace(JOB, start=1e9, end=1e9 + 2 * HOUR)
    plain, loop = Loop(job=job), Loop(job=job)
    plain.saves_when_due(100)
    loop.saves_when_due(100, stall=1)
    assert timing.stop_time(plain.state) - timing.stop_time(loop.state) == 99
    assert loop.save_in(after=timing.stop_time(loop.state) - 100 - loop.now) == 0
    assert loop.save_in(after=2) is None


def test_the_owners_save_is_not_answered_by_a_write_that_had_begun_before():
    loop = Loop()
    loop.status(save_taken=True)
    loop.feed(e.SaveCommand("mine"), after=5)
    assert not [one for one in loop.record(10, stall=1, after=5) if isinstance(one, e.SaveAnswer)]
    assert loop.save_in() == 0
    loop.status(save_taken=True)
    assert e.SaveAnswer("mine", "/2", "") in loop.record(10, stall=1, after=10)


def test_a_late_record_leaves_the_steps_since_unsaved_and_another_save_under_way():
    loop = Loop()
    loop.status(calls.Saving, after=100)
    loop.record(10, stall=1)
    assert loop.shown.unsaved_since == loop.now - 9 and loop.state.launch.saves.under_way


@pytest.mark.parametrize(("step", "final"), [(9, False), (5, True)])
def test_a_late_record_does_not_take_the_place_of_a_later_one(step, final):
    loop = Loop()
    loop.record(1, step=step, final=final)
    loop.record(10, stall=1, step=5)
    assert loop.state.run.newest("").path == "/1"


def test_a_late_record_of_weights_that_have_diverged_goes_back():
    loop = Loop(recover=True)
    loop.record(10, stall=1, after=60)
    loop.beats(Work.STEP, step=50)
    assert calls.Recorded(goes_back=True) in loop.record(10, stall=1, after=60, diverged=True)
    assert loop.state.run.newest("").path == "/1" and loop.state.launch.failure.step == 2
