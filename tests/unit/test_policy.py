"""Properties of the policy, over seeded random facts."""

import dataclasses
import random

import pytest

from host_agent import policy
from host_agent.job import Job
from host_agent.policy import Cause, Ending, Measured
from host_agent.settings import Settings

JOB = Job("1", ("1",), 0, "/", start=1000, end=2000)


def cases(count=20_000):
    draw = random.Random(1)
    flags = [field.name for field in dataclasses.fields(Ending) if field.default is False]
    for _ in range(count):
        facts = {name: draw.random() < 0.4 for name in flags}
        facts["accepted"] &= facts["requested"]
        ending = Ending(
            cause=draw.choice([None, None, *Cause]),
            status=draw.choice([None, 0, 0, 1, 42, 75, 137, 138, 143]),
            earlier_requeues=draw.randrange(5),
            earlier_stalled=draw.randrange(4),
            **facts,
        )
        settings = Settings(
            max_requeues=draw.randrange(8),
            max_stalled_attempts=draw.randrange(1, 5),
            requeue_on_exit=draw.choice([frozenset(), frozenset({42})]),
        )
        yield ending, settings, policy.decide(ending, settings)


PROPERTIES = {
    "a cancelled job is never continued": (lambda e, s: e.cause is Cause.CANCELLED, lambda e, d: not d.continues),
    "an accepted request outranks any status": (
        lambda e, s: e.accepted and e.cause is not Cause.CANCELLED,
        lambda e, d: d.continues,
    ),
    "exit 0 with nothing asked is the end": (
        lambda e, s: (e.cause, e.status, e.requested) == (None, 0, False),
        lambda e, d: (d.outcome, d.status) == ("finished", 0),
    ),
    "a crash passes its status on": (
        lambda e, s: (
            not (e.cause or e.requested or e.warning_killed_a_task) and e.status in {1, 42, 137} - s.requeue_on_exit
        ),
        lambda e, d: (d.outcome, d.status) == ("failed", e.status),
    ),
    "a task's death of the warning is no crash": (
        lambda e, s: e.warning_killed_a_task,
        lambda e, d: d.outcome != "failed",
    ),
    "another SIGTERM does not continue": (
        lambda e, s: e.cause is Cause.TERMINATED and not e.accepted,
        lambda e, d: not d.continues,
    ),
    "the cap holds": (
        lambda e, s: e.earlier_requeues >= s.max_requeues and not e.accepted,
        lambda e, d: not d.continues,
    ),
    "preemption continues, and is not a stall": (
        lambda e, s: e.cause in policy.PREEMPTIONS and e.status != 0 and e.earlier_requeues < s.max_requeues,
        lambda e, d: d.continues and not d.stalled,
    ),
    "progress is not a stall": (lambda e, s: e.progressed, lambda e, d: not d.stalled),
    "an open loop that was told to stop has not finished": (
        lambda e, s: e.cause and e.loop_open,
        lambda e, d: d.outcome != "finished",
    ),
    "only a finished run has status 0": (lambda e, s: True, lambda e, d: (d.status == 0) == (d.outcome == "finished")),
}


@pytest.mark.parametrize("name", PROPERTIES)
def test_decisions(name):
    applies, holds = PROPERTIES[name]
    chosen = [(ending, decision) for ending, settings, decision in cases() if applies(ending, settings)]
    assert len(chosen) > 100
    assert [case for case in chosen if not holds(*case)] == []


def test_the_margin_covers_a_stop_and_leaves_time_to_train():
    draw = random.Random(2)
    for _ in range(5000):
        measured = Measured(draw.expovariate(1 / 60), draw.expovariate(1 / 5), draw.expovariate(1 / 5))
        limit, floor = 60 * draw.randrange(1, 600), draw.choice([0, 30, 300])
        margin = policy.margin(measured, limit, floor)
        assert margin >= max(floor, measured.save + measured.wait + policy.RESERVE_SECONDS)
        assert (margin >= limit) == bool(policy.too_short(measured, limit, floor))
        assert policy.margin(dataclasses.replace(measured, wait=0.5), limit, 0) <= 2 * measured.save + 15
        assert policy.margin(Measured(), limit, 0) == min(limit / 4, 600)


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
        ({"state": "COMPLETING", "preempted_at": 1500, "end": 1500}, None, Cause.EVICTED),
        ({"state": "COMPLETING", "preempted_at": 1500, "end": 1500}, Cause.PREEMPTED, Cause.CANCELLED),
        ({"state": "COMPLETING", "preempted_at": 1500, "end": 1510}, None, Cause.CANCELLED),
    ],
)
def test_what_slurm_has_done(now, known, cause):
    assert policy.slurm_cause(JOB, dataclasses.replace(JOB, **now), known) is cause


def test_a_cancel_replaces_every_cause_and_none_replaces_it():
    for cause in set(Cause) - {Cause.CANCELLED}:
        for requested in (False, True):
            assert policy.outranks(Cause.CANCELLED, cause, requested)
            assert not policy.outranks(cause, Cause.CANCELLED, requested)
