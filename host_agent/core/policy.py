"""Whether a run goes on once its workload has stopped, and in which way."""

from __future__ import annotations

from host_agent import errors
from host_agent.core import unprotected
from host_agent.core.events import SIGKILL, SIGTERM
from host_agent.core.job import MISHAPS, PAST_REQUEUE, PREEMPTIONS, Cause
from host_agent.core.records import Outcome
from host_agent.core.state import Asked, Conclusion, FollowUp, GiveUp, LoopState, Recovery, Requeue, State

CANCELLED = GiveUp(Outcome.CANCELLED, errors.UNFINISHED, "the job was cancelled")
STOPPED = GiveUp(Outcome.STOPPED, errors.UNFINISHED, "its owner ran `bridge-agent stop`")
# These blame the workload for what a dead node, or Slurm, may have done to it.
BLAMING = (Outcome.FAILED, Outcome.TERMINATED, Outcome.UNFINISHED)
# When one task fails, Slurm ends the others, and srun reports the highest status.
_ENDED_WITH_ANOTHER = (128 + SIGTERM, 128 + SIGKILL)


def by_requeue(state: State) -> bool:
    # After a mishap Slurm may requeue the job by itself, and a follow-up would then wait on it for ever.
    wanted = state.setup.settings.via != "follow-up" or state.cause in MISHAPS
    return state.cause is Cause.REQUEUED or (state.setup.job.requeueable and wanted and state.cause not in PAST_REQUEUE)


def decide(state: State) -> Conclusion | Recovery:
    settings, cause, launch = state.setup.settings, state.cause, state.launch
    status, asked, listed = launch.status, launch.asked is not Asked.NO, settings.requeue_on_exit
    left_undone = _left_undone(state)
    if status == 0 and zero_means_done(state) and not left_undone:
        trouble = state.run.trouble()
        return Conclusion(Outcome.FINISHED, 0, "the command exited with status 0" + f", but {trouble}" * bool(trouble))
    if cause is Cause.CANCELLED:
        return CANCELLED
    if state.is_stopped:
        return STOPPED
    if launch.is_given_up:
        return _give_up(Outcome.UNFINISHED, unprotected.too_late(state))
    if (
        left_undone
        and cause is Cause.TASK_TERMINATED
        and launch.deaths.unhandled
        and launch.deaths.unhandled.left_running
    ):
        # That SIGTERM was our own, and every attempt would end as early.
        return left_undone
    first = launch.first_status if status or left_undone else None
    hidden = bool(listed) and status in (errors.REQUEUED, *_ENDED_WITH_ANOTHER) and status not in listed
    status = first if hidden and first else status
    # Nothing shows whether a listed status is behind it. A crash that is retried costs less than a run that is lost.
    unknown = (
        hidden and not first and status in _ENDED_WITH_ANOTHER and state.job.tasks > 1 and not settings.notify_signal
    )
    stopped = asked or status in (None, 0, errors.REQUEUED, *_ENDED_WITH_ANOTHER)
    # Where a task has exited with a listed status, the others' SIGTERM came from srun.
    from_outside = cause is Cause.TASK_TERMINATED and stopped and not (hidden and status in listed) and not left_undone
    if launch.asked is not Asked.ACCEPTED and (cause is Cause.TERMINATED or from_outside):
        return _give_up(
            Outcome.TERMINATED,
            "a SIGTERM came that was neither a warning nor a preemption; "
            "if it is meant as a warning, use --warning-signal TERM",
        )

    # A task that has no handler yet dies of the warning.
    ended_with_it = cause is Cause.WARNING and status in _ENDED_WITH_ANOTHER
    died_of_warning = ended_with_it or 128 + settings.warning_signal in (status, first)
    save_cut_off = status is None and launch.saves.under_way
    if asked or cause in MISHAPS:
        why = (cause or Cause.REQUEST).value
    elif status in listed:
        why = f"status {status} is in --requeue-on-exit"
    elif unknown:
        why = f"status {status} may hide one that is in --requeue-on-exit, and srun's errors are not in the job's log"
    elif cause in (None, Cause.TASK_TERMINATED) and not died_of_warning:
        return left_undone or GiveUp(
            Outcome.FAILED, status or errors.UNFINISHED, f"the command exited with status {status}"
        )
    elif launch.loops.state is LoopState.UNPROTECTED:
        return _give_up(
            Outcome.UNFINISHED,
            "the running loop has no stage of its own, and so no checkpoint; "
            "give each loop its own name with stage= or REQUEUE_BRIDGE_STAGE",
        )
    elif state.run.last_checkpoint() or state.run.done or launch.notified or save_cut_off or died_of_warning:
        how = (
            "the program goes on from its own save" if launch.own.end_for else "the workload stopped without a request"
        )
        why = f"{(cause or Cause.WARNING).value}, and {how}"
    else:
        remedy = f"{unprotected.remedy(state, then='; and ')}see to it that --time leaves room for the start and a save"
        why = f"a stop was due, and there is no checkpoint to continue from; {state.run.trouble() or remedy}"
        return _give_up(Outcome.UNFINISHED, why)
    return within_limits(state, why, answered=asked or status in listed or (launch.notified and status is not None))


def zero_means_done(state: State) -> bool:
    """Of an exit status."""
    launch, loops = state.launch, state.launch.loops
    if launch.asked is not Asked.NO:
        return False
    if state.cause is None:
        return True
    # Much code exits with 0 when it is told to stop. A program that has a status for "continue me" does not.
    told = state.cause not in (Cause.CLOCK, Cause.WARNING, Cause.OWNER) or launch.notified
    meant = loops.state is LoopState.DONE or (launch.notified and bool(state.setup.settings.requeue_on_exit))
    return not (loops.open or loops.cut_short) and (meant or not told)


def _left_undone(state: State) -> GiveUp | None:
    """What belies a status of 0."""
    run, launch, settings = state.run, state.launch, state.setup.settings
    if launch.status != 0:
        return None
    remedy = "the script exited with status 0 all the same; begin it with `set -eo pipefail`"
    if death := launch.deaths.unhandled:
        remedy = "let the script `wait $!` for it" if death.left_running else remedy
        return GiveUp(Outcome.FAILED, errors.HIDDEN_FAILURE, f"a training process {death.how}; {remedy}")
    waiting = [name for name in run.left_waiting() if name not in launch.claims.by_stage]
    unheard_of = not (run.attempts[-1].client or settings.notify_signal or settings.requeue_on_exit)
    if launch.step_error and (waiting or unheard_of or launch.loops.state is LoopState.BROKEN):
        return GiveUp(Outcome.FAILED, errors.HIDDEN_FAILURE, f"a step failed ({launch.step_error}); {remedy}")
    begun = launch.claims.by_stage
    if name := next((name or "main" for name in waiting if not run.is_superseded(name, begun)), None):
        why = (
            f"an earlier attempt was stopped in stage {name}, and nothing took that up; see why the script left it out"
        )
        return _give_up(Outcome.UNFINISHED, why)
    return None


def within_limits(state: State, why: str, answered: bool) -> GiveUp | Recovery:
    settings, run = state.setup.settings, state.run
    requeues, in_a_row = run.earlier_counts()
    # With no steps to go by, only an attempt that was cut down without any answer counts as stalled.
    would_show = run.has_steps or bool(settings.checkpoints) or not answered
    stalled = would_show and not run.whole_attempts()[-1].progressed and state.cause not in PREEMPTIONS
    if state.launch.asked is not Asked.ACCEPTED:
        if requeues >= settings.max_requeues:
            remedy = run.trouble() or "raise that, or --time"
            return _give_up(Outcome.CAPPED, f"the run has used all of --max-requeues={settings.max_requeues}; {remedy}")
        if stalled and in_a_row + 1 >= settings.max_stalled_attempts:
            remedy = (
                run.trouble() or f"{unprotected.remedy(state, then='; ')}if start-up eats the time limit, raise --time"
            )
            return _give_up(Outcome.STALLED, f"{in_a_row + 1} attempts in a row made no progress; {remedy}")
    return way_on(state, why, stalled)


def way_on(state: State, why: str, stalled: bool = False) -> Recovery:
    return (Requeue if by_requeue(state) else FollowUp)(why, stalled)


def _give_up(outcome: Outcome, why: str) -> GiveUp:
    return GiveUp(outcome, errors.UNFINISHED, why)
