"""The core's clocks for hangs, over hours that take no time."""

import copy
import dataclasses
import math

import pytest

from bridge_client._protocol.files import Stance
from bridge_client._protocol.work import Work
from host_agent.core import calls, hangs, machine, timing
from host_agent.core import events as e
from host_agent.core.job import Job, Site
from host_agent.core.records import Checkpoint, Failure, Fault, Outcome
from host_agent.core.run import Run
from host_agent.core.state import Phase, Setup, State
from host_agent.settings import Settings

JOB = Job("1", ("1",), 0, "/", start=0, end=None, state="RUNNING")
MINUTE, HOUR = 60, 3600


class Night:
    def __init__(self, run=None, **settings):
        self.now, self.state = 1e9, State(Setup(Settings(**settings), JOB, Site(), 60), run or Run("run"), JOB)
        self.feed(e.Begun({}, ""))
        self.answer()
        self.answer()

    def feed(self, event, after=0):
        self.now += after
        self.state, effects = machine.step(self.state, event, self.now)
        return effects

    def answer(self, **fields):
        return self.feed(e.Answer(self.state.awaited, **fields))

    def is_torn_down(self, **fields):
        self.answer(**fields)
        assert self.state.phase is Phase.CLEARING
        self.answer()

    def status(self, kind=calls.Heartbeat, after=0, **fields):
        return self.feed(kind(claim="a", **fields), after)[-1]

    def opens(self, after=0):
        self.status(calls.Hello, after)
        return self.beats(Work.STARTING, step=None)

    def beats(self, work, after=0, step=1):
        self.feed(e.Beat("a", work, step), after)
        return self

    def saves(self, seconds, after=0):
        self.feed(calls.Saved(Checkpoint("", "", f"/{self.now + after}", 1, save_seconds=seconds)), after)
        return self

    def save_in(self, after=0, **fields):
        return self.status(after=after, can_save=True, **fields).save_in

    @property
    def patience(self):
        """Until the usual limit, if no look before it finds evidence."""
        night = copy.copy(self)
        while hangs.due(night.state) < night.state.launch.watchdog.since + hangs.limit(night.state) - 0.01:
            if (task := night.next_look()) is None or task.hung_from is None:
                return night.now - self.now
            night.feed(e.Answer(task))
        return hangs.due(night.state) - self.now

    def next_look(self):
        effects = self.feed(e.Timer.HANG, max(0, hangs.due(self.state) - self.now))
        return next((one for one in effects if isinstance(one, e.Examine)), None)

    def is_examined(self, **answer):
        while (task := self.next_look()).hung_from is not None:
            self.feed(e.Answer(task))
        self.feed(e.Answer(task, **answer))
        return self.state.phase

    def is_ended_after(self, stance):
        """Seconds, where the ranks wait for one that has this stance."""
        began = self.now
        while self.state.phase is Phase.RUNNING:
            task = self.next_look()
            self.feed(e.Answer(task, evidence="clear" * (task.hung_from is not None and stance >= task.hung_from)))
        return round(self.now - began)


@pytest.mark.parametrize(
    ("work", "floor"),
    [(Work.STARTING, 6 * HOUR), (Work.STEP, 10 * MINUTE), (Work.EVALUATION, HOUR / 2), (Work.SAVE, HOUR)],
)
def test_each_kind_of_work_has_a_floor_and_learns_by_itself(work, floor):
    night = Night().opens().beats(work)
    assert night.patience == floor
    assert night.beats(work, after=floor - 1).patience == 5 * (floor - 1)
    assert night.beats(Work.BETWEEN_EPOCHS).patience == 2 * HOUR


@pytest.mark.parametrize("given", [None, 30])
def test_nothing_is_timed_before_the_first_loop_or_after_one(given):
    night = Night(hang_timeout=given)
    assert night.patience == math.inf
    night.opens(after=9 * HOUR).beats(Work.STEP).status(calls.Goodbye)
    assert night.patience == math.inf


def test_a_client_that_has_no_heartbeat_file_is_not_timed():
    (night := Night(hang_timeout=30)).status(calls.Hello)
    assert night.patience == math.inf


def test_a_suspension_is_neither_a_hang_nor_a_step():
    night = Night(recover=True).opens().beats(Work.STEP)
    night.feed(e.Suspended(8 * HOUR), after=8 * HOUR + 1)
    assert night.patience == 10 * MINUTE - 1 and night.beats(Work.STEP).patience == 10 * MINUTE


def test_a_hang_that_ends_by_itself_is_not_learned():
    night = Night().opens().beats(Work.STEP)
    assert night.is_examined() is Phase.RUNNING and night.patience == math.inf
    assert night.beats(Work.STEP, after=HOUR).patience == 10 * MINUTE


@pytest.mark.parametrize(
    ("work", "took", "given", "limits"),
    [
        (Work.STEP, 1, None, [10 * MINUTE, 3 * MINUTE, 15]),
        (Work.LOOP, 1, None, [30 * MINUTE, 3 * MINUTE, 15]),
        (Work.LOOP, 50, None, [30 * MINUTE, 250, 250]),
        (Work.STEP, 200, None, [1000] * 3),
        (Work.SAVE, 1, None, [HOUR] * 3),
        (Work.STEP, 1, HOUR, [HOUR] * 3),
    ],
)
def test_the_clearer_a_hang_the_sooner_it_is_ended(work, took, given, limits):
    for stance, limit in zip((Stance.UNCLEAR, Stance.STUCK, Stance.DEADLOCKED), limits):
        night = Night(recover=True, hang_timeout=given).opens().beats(work).beats(work, after=took)
        assert night.is_ended_after(stance) == limit


@pytest.mark.parametrize("end", [e.LoopGone("a"), e.Beat("a", Work.DONE, 1)], ids=["gone", "never closed"])
def test_the_wait_for_a_rank_that_has_failed_is_not_learned_as_a_step(end):
    night = Night().opens().beats(Work.STEP).beats(Work.STEP, after=1)
    night.feed(end, after=9 * MINUTE)
    assert hangs.learned(night.state)["step"] == 1


def test_evidence_counts_only_once_at_a_step():
    night = Night(recover=True).opens().beats(Work.STEP, step=7)
    assert night.is_ended_after(Stance.DEADLOCKED) == 15
    night.is_torn_down()
    night.answer(job=JOB)
    night.answer()
    assert night.opens().beats(Work.STEP, step=7).is_ended_after(Stance.DEADLOCKED) == 40 * MINUTE


def test_a_rank_that_is_still_at_work_gets_twelve_times_as_long():
    night = Night(recover=True).opens().beats(Work.STEP)
    began = night.now
    while night.is_examined(busy=True) is Phase.RUNNING:
        pass
    assert night.now - began == 2 * HOUR


def test_a_step_that_was_cut_short_gets_four_times_as_long_in_the_next_launch():
    night = Night(recover=True).opens().beats(Work.STEP, step=7)
    assert night.is_examined() is Phase.TEARING_DOWN
    night.is_torn_down()
    night.answer(job=JOB)
    night.answer()
    assert night.opens().beats(Work.STEP, step=6).patience == 10 * MINUTE
    assert night.beats(Work.STEP, step=7).patience == 40 * MINUTE


def test_on_the_way_back_to_a_stage_a_start_may_take_five_times_as_long_as_before():
    first = Night().opens(after=HOUR)
    first.feed(calls.Stats(claim="a", first_step=0))
    # Its agent has died, so the ledger has no decision.
    night = Night(first.state.run, recover=True)
    assert night.patience == 5 * HOUR and night.is_examined() is Phase.TEARING_DOWN
    night.is_torn_down()
    night.answer(job=JOB)
    night.feed(e.Timer.RETRY)
    night.answer(job=JOB)
    night.answer()
    assert night.patience == 20 * HOUR


def test_a_hang_in_a_save_is_not_learned_as_its_length():
    night = Night(recover=True).opens().saves(2).beats(Work.SAVE)
    night.status(calls.Saving)
    assert night.is_examined() is Phase.TEARING_DOWN
    night.is_torn_down()
    night.answer(job=JOB)
    night.answer()
    assert timing.measured(night.state).save == 2


@pytest.mark.parametrize(
    ("work", "given", "patience"),
    [
        (Work.STEP, None, 20),
        (Work.STARTING, None, 6 * HOUR),
        (Work.EVALUATION, None, HOUR / 2),
        (Work.STEP, math.inf, 20),
    ],
)
def test_in_a_job_that_has_shrunk_only_work_of_a_known_length_is_soon_given_up(work, given, patience):
    night = Night(hang_timeout=given).opens().beats(Work.STEP, after=1).beats(work, after=1)
    night.feed(e.Answer(e.Look(night.now), job=dataclasses.replace(JOB, nodes=JOB.nodes - 1)))
    assert night.patience == patience


def test_a_stuck_task_that_outlives_a_sigterm_is_not_launched_again():
    night = Night(recover=True, hang_timeout=10).opens().beats(Work.STEP)
    night.feed(calls.SignalSeen(e.SIGTERM))
    night.feed(e.Answer(e.Look(night.now), job=JOB))
    # A launcher that sent it for another rank's crash would yet kill the task.
    assert night.is_examined() is Phase.STOPPING and night.is_examined() is Phase.TEARING_DOWN
    night.is_torn_down()
    night.answer(job=JOB)
    assert night.state.plan.outcome is Outcome.TERMINATED


def test_one_error_after_checkpoints_without_steps_is_not_tried_for_ever():
    night = Night(recover=True)
    for _ in range(100):
        night.feed(calls.Saved(Checkpoint("", "", "/model")))
        night.feed(e.Exited(1, len(night.state.launches)))
        night.is_torn_down(failure=Failure("", Fault.EXCEPTION, "KeyError: 3", shared=True))
        night.answer(job=JOB)
        if night.state.phase is Phase.DONE:
            break
        night.feed(e.Timer.RETRY)
        night.answer(job=JOB)
        night.answer()
    assert (night.state.plan.outcome, len(night.state.launches)) == (Outcome.FAILED, 20)
