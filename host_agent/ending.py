"""Carries out the decision at the end of an attempt."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from host_agent import errors, ledger, log, policy, retry
from host_agent.attempt import Attempt
from host_agent.job import Refused, SchedulerError
from host_agent.policy import Cause, Decision, Ending
from host_agent.settings import spell

# The controller is tried until the job's end, within these bounds.
_LEAST_SECONDS = 10.0
_UNLIMITED_SECONDS = 3600.0
_CANCELLED = Decision("cancelled", errors.UNFINISHED, "the job was cancelled")


def conclude(attempt: Attempt, ending: Ending, **measured: Any) -> int:
    """Returns the agent's exit status."""
    decision = policy.decide(ending, attempt.settings)
    if decision.continues:
        attempt.write("decision", outcome="requeueing", why=decision.why, stalled=decision.stalled, **measured)
        ledger.written(attempt.ledger.sync())
        log.say(
            f"continuing: {decision.why}; requeue {ending.earlier_requeues + 1} of {attempt.settings.max_requeues}"
            + (f"; attempt {ending.earlier_stalled + 1} in a row without progress" if decision.stalled else "")
        )
        try:
            decision = _continue(attempt, ending.cause)
        except SchedulerError as error:
            decision = Decision("not continued", errors.OWN_FAILURE, f"the job could NOT be continued: {error}")
    else:
        attempt.write("decision", outcome=decision.outcome, why=decision.why, **measured)
    # Where Slurm did not answer, it may have requeued the job; that attempt must then carry on.
    unsure = decision.outcome == "not continued" or (not attempt.slurm_answered and ending.cause in policy.TERMINATIONS)
    return finish(attempt, decision, final=decision.outcome not in ("requeued", "followed") and not unsure)


def finish(attempt: Attempt, decision: Decision, final: bool = True) -> int:
    attempt.write("end", outcome=decision.outcome, status=decision.status, why=decision.why, final=final)
    line = f"{decision.outcome}: {decision.why}"
    if decision.outcome not in ("finished", "requeued", "followed"):
        if checkpoint := attempt.run.last_checkpoint():
            line += f"; the last checkpoint is {checkpoint['path']}"
        line += f"; to go on, submit the script again with REQUEUE_BRIDGE_RUN_ID={attempt.run.id}"
    log.say(line)
    if decision.outcome != "cancelled" and attempt.may_be_restarted():
        attempt.keep_logs()
        log.point_to(attempt.logs)
    ledger.written(attempt.ledger.sync())
    return decision.status


def _continue(attempt: Attempt, cause: Cause | None) -> Decision:
    now, end = time.time(), attempt.latest.end
    deadline = now + _UNLIMITED_SECONDS if end is None else max(end, now + _LEAST_SECONDS)
    if attempt.by_requeue(cause):
        try:
            return _requeue(attempt, cause, deadline)
        except Refused as error:
            if attempt.settings.via == "requeue":
                raise
            log.say(f"Slurm refuses the requeue ({error}); trying a follow-up job")
    return _follow(attempt, cause, deadline)


def _requeue(attempt: Attempt, known: Cause | None, deadline: float) -> Decision:
    scheduler = attempt.scheduler

    def look() -> Cause | None:
        return policy.slurm_cause(attempt.job, scheduler.job(), known)

    def once() -> Cause:
        # Looking first makes a second try harmless where the first got through.
        cause = look()
        if cause is Cause.EVICTED:
            raise Refused("the job was preempted and is ending")
        if cause not in (Cause.REQUEUED, Cause.CANCELLED):
            scheduler.requeue(past_limit=cause is Cause.TIMED_OUT)
            cause = look()
        if cause is not Cause.REQUEUED and cause is not Cause.CANCELLED:
            raise SchedulerError("scontrol reported success, but the restart count has not risen")
        return cause

    attempt.keep_logs()
    cause = None
    try:
        cause = retry.until(deadline, once)
    finally:
        if cause is not Cause.REQUEUED:
            attempt.restore_logs()
    if cause is Cause.CANCELLED:
        return _CANCELLED
    site, delay, when = attempt.site(), attempt.settings.restart_delay, "when the scheduler allows"
    if 0 < delay < site.requeue_wait and not site.sets_requeue_delay:
        with contextlib.suppress(SchedulerError):
            scheduler.start_in(delay)
            when = f"in {spell(delay)}"
    return Decision("requeued", errors.REQUEUED, f"job {attempt.job.target} may start again {when}")


def _follow(attempt: Attempt, known: Cause | None, deadline: float) -> Decision:
    if attempt.follow_up is None or attempt.settings.via == "requeue":
        raise Refused(attempt.follow_up_problem or "Slurm does not requeue this job; use --via auto")

    def look() -> Cause | None:
        return policy.slurm_cause(attempt.job, retry.until(deadline, attempt.scheduler.job), known)

    cause = look()
    if cause is Cause.CANCELLED:
        return _CANCELLED
    # With afterok, Slurm itself drops the follow-up of a cancelled job. But a job that is preempted or timed
    # out never counts as ok; its follow-up checks for a cancel when it starts.
    target = attempt.follow_up.submit("afterok" if cause is None else "afterany", deadline)
    attempt.write("decision", follow_up=target)
    ledger.written(attempt.ledger.sync())
    if look() is Cause.CANCELLED:
        attempt.follow_up.discard(target, deadline)
        return _CANCELLED
    attempt.follow_up.release(target, deadline)
    return Decision("followed", 0, f"job {target} continues the run")
