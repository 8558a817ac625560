"""Properties of the policy, over seeded random states."""

import dataclasses
import random

import pytest

from host_agent.core import policy, records, timing
from host_agent.core.job import MISHAPS, PREEMPTIONS, Cause, Job, Site, outranks, slurm_cause
from host_agent.core.records import Outcome
from host_agent.core.run import Attempt, Run
from host_agent.core.state import Asked, Conclusion, Launch, Loops, LoopState, Recovery, Saves, Setup, State
from host_agent.core.timing import Measured
from host_agent.settings import Settings

JOB = Job("1", ("1",), 0, "/", start=1000, end=2000)
SAVED = records.Checkpoint("", "", "/saved")


def random_state(draw):
    def coin():
        return draw.random() < 0.4

    earlier = [
        Attempt(number, decision=records.Decision("", Outcome.REQUEUEING, "", stalled=not coin()))
        for number in range(draw.randrange(5))
    ]
    run = Run("run", [*earlier, Attempt(9, checkpoint=SAVED if coin() else None, progressed=coin())])
    loops = Loops(
        open=frozenset("a" * coin()),
        state=draw.choice(list(LoopState)),
        cut_short=coin(),
    )
    launch = Launch(
        loops,
        saves=Saves(under_way={"a": 0} if coin() else {}),
        asked=draw.choice([Asked.NO, *Asked]),
        notified=coin(),
        status=draw.choice([None, 0, 0, 1, 42, 75, 137, 138, 143]),
        first_status=draw.choice([None, None, 1, 42, 138]),
    )
    settings = Settings(
        max_requeues=draw.randrange(8),
        max_stalled_attempts=draw.randrange(1, 5),
        requeue_on_exit=draw.choice([frozenset(), frozenset({42})]),
    )
    run = run.after([records.Request("", "", 0)] * coin())
    cause = draw.choice([None, None, None, *Cause])
    return State(Setup(settings, JOB, Site(), 60), run, JOB, launches=(launch,), cause=cause)


@pytest.fixture(scope="module")
def decided():
    draw = random.Random(1)
    return [(state, policy.decide(state)) for state in (random_state(draw) for _ in range(40_000))]


def continues(state, plan):
    return isinstance(plan, Recovery)


def ends(state, plan):
    return isinstance(plan, Conclusion)


def outcome(plan):
    return getattr(plan, "outcome", None)


def under_the_cap(state):
    return len(state.run.attempts) <= state.setup.settings.max_requeues


def unprompted(state):
    return state.cause is None and state.launch.asked is Asked.NO


PROPERTIES = {
    "a cancelled job is never continued": (lambda s: s.cause is Cause.CANCELLED, ends),
    "an accepted request outranks any status": (
        lambda s: s.launch.asked is Asked.ACCEPTED and s.cause is not Cause.CANCELLED,
        continues,
    ),
    "exit 0 with nothing asked is the end": (
        lambda s: unprompted(s) and s.launch.status == 0,
        lambda s, plan: (plan.outcome, plan.status) == (Outcome.FINISHED, 0),
    ),
    "a crash passes its status on": (
        lambda s: (
            unprompted(s)
            and s.launch.first_status is None
            and s.launch.status in {1, 42, 137} - s.setup.settings.requeue_on_exit
        ),
        lambda s, plan: (plan.outcome, plan.status) == (Outcome.FAILED, s.launch.status),
    ),
    "a task's death of the warning is no crash": (
        lambda s: s.launch.status and s.launch.first_status == 138,
        lambda s, plan: outcome(plan) is not Outcome.FAILED,
    ),
    "a listed status counts although srun reports another": (
        lambda s: (
            s.cause in (None, Cause.TASK_TERMINATED)
            and (s.launch.status, s.launch.first_status) == (143, 42)
            and s.setup.settings.requeue_on_exit
        ),
        lambda s, plan: outcome(plan) in (None, Outcome.CAPPED, Outcome.STALLED),
    ),
    "another SIGTERM does not continue": (
        lambda s: s.cause is Cause.TERMINATED and s.launch.asked is not Asked.ACCEPTED,
        ends,
    ),
    "the cap holds": (lambda s: not under_the_cap(s) and s.launch.asked is not Asked.ACCEPTED, ends),
    "preemption continues, and is not a stall": (
        lambda s: s.cause in PREEMPTIONS and s.launch.status != 0 and under_the_cap(s),
        lambda s, plan: continues(s, plan) and not plan.stalled,
    ),
    "a mishap is not the workload's failure": (
        lambda s: s.cause in MISHAPS,
        lambda s, plan: outcome(plan) in (None, Outcome.FINISHED, Outcome.CAPPED, Outcome.STALLED),
    ),
    "progress is not a stall": (
        lambda s: s.run.attempts[-1].progressed,
        lambda s, plan: not getattr(plan, "stalled", False) and outcome(plan) is not Outcome.STALLED,
    ),
    "a loop that was told to stop, and did not end, has not finished": (
        lambda s: s.cause and (s.launch.loops.open or s.launch.loops.cut_short),
        lambda s, plan: outcome(plan) is not Outcome.FINISHED,
    ),
    "only a finished run has status 0": (
        lambda s: True,
        lambda s, plan: (getattr(plan, "status", None) == 0) == (outcome(plan) is Outcome.FINISHED),
    ),
}


@pytest.mark.parametrize("name", PROPERTIES)
def test_decisions(decided, name):
    applies, holds = PROPERTIES[name]
    chosen = [case for case in decided if applies(case[0])]
    assert len(chosen) > 100
    assert [case for case in chosen if not holds(*case)] == []


def test_the_margin_covers_a_stop_and_leaves_time_to_train():
    draw = random.Random(2)
    for _ in range(5000):
        measured = Measured(draw.expovariate(1 / 60), draw.expovariate(1 / 5), draw.expovariate(1 / 5))
        limit, floor = 60 * draw.randrange(1, 600), draw.choice([0, 30, 300])
        margin = timing.margin(measured, limit, floor)
        assert margin >= max(floor, measured.save + measured.wait + timing.RESERVE_SECONDS)
        assert (margin >= limit) == bool(timing.too_short(measured, limit, floor))
        assert timing.margin(dataclasses.replace(measured, wait=0.5), limit, 0) <= max(3 * measured.save + 15, 120)
        assert margin >= min(3 * measured.save, limit * 3 / 4) and margin >= min(120, limit / 20)
        assert timing.margin(Measured(), limit, 0) == min(limit / 4, 600)


@pytest.mark.parametrize(
    ("now", "known", "cause"),
    [
        ({}, None, None),
        ({"state": "SIGNALING"}, None, None),
        ({"preempted_at": 1500}, None, Cause.PREEMPTED),
        ({"preempted_at": 900}, None, None),
        ({"state": "COMPLETING"}, None, Cause.CANCELLED),
        ({"state": "COMPLETING", "reason": "TimeLimit"}, None, Cause.TIMED_OUT),
        ({"state": "COMPLETING", "restarts": 1}, None, Cause.REQUEUED),
        ({"state": "CANCELLED", "restarts": 1}, None, Cause.CANCELLED),
        ({"state": "COMPLETING", "reason": "NodeDown"}, None, Cause.NODE_FAILED),
        ({"state": "NODE_FAIL"}, None, Cause.NODE_FAILED),
        ({"state": "COMPLETING", "preempted_at": 1500, "end": 1500}, None, Cause.EVICTED),
        ({"state": "COMPLETING", "preempted_at": 1500, "end": 1500}, Cause.PREEMPTED, Cause.CANCELLED),
        ({"state": "COMPLETING", "preempted_at": 1500, "end": 1510}, None, Cause.CANCELLED),
    ],
)
def test_what_slurm_has_done(now, known, cause):
    assert slurm_cause(JOB, dataclasses.replace(JOB, **now), known) is cause


def test_a_cancel_replaces_every_cause_and_none_replaces_it():
    for cause in set(Cause) - {Cause.CANCELLED}:
        for requested in (False, True):
            assert outranks(Cause.CANCELLED, cause, requested)
            assert not outranks(cause, Cause.CANCELLED, requested)
