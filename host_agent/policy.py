"""When to stop, and whether to continue. Facts in, decision out: nothing here has an effect."""

from __future__ import annotations

import enum
import signal
from dataclasses import dataclass

from bridge_client.errors import INTERRUPTED_STATUS
from host_agent import errors
from host_agent.job import RUNNING_STATES, Job
from host_agent.settings import Settings, spell

# To end what is left of the workload.
KILLING_SECONDS = 4.0
# Before the job's end: for that, and for the requeue.
RESERVE_SECONDS = KILLING_SECONDS + 2.0
# From a stop falling due until all ranks know of it.
_HEARING_SECONDS = 2.0
# A slower exit is cut short, which loses nothing: the checkpoint is safe by then.
_LONGEST_EXIT_SECONDS = 5.0
_UNMEASURED_MARGIN_SECONDS = 600.0


class Cause(enum.Enum):
    """Why a stop is due."""

    CLOCK = "the time limit is near"
    WARNING = "warning signal"
    REQUEST = "the workload asked"
    TASK_TERMINATED = "SIGTERM to a task"
    TERMINATED = "SIGTERM"
    PREEMPTED = "preemption"
    REQUEUED = "Slurm requeued the job"
    TIMED_OUT = "the time limit has passed"
    EVICTED = "preemption without requeue"
    CANCELLED = "cancelled"


TERMINATIONS = (Cause.TERMINATED, Cause.TASK_TERMINATED)
PREEMPTIONS = (Cause.PREEMPTED, Cause.REQUEUED, Cause.EVICTED)
# Slurm has sent SIGTERM to the whole job, and SIGKILL follows after KillWait.
ENDED_BY_SLURM = (Cause.REQUEUED, Cause.TIMED_OUT, Cause.EVICTED, Cause.CANCELLED)


def slurm_cause(first: Job, now: Job, known: Cause | None = None) -> Cause | None:
    """What Slurm has done to the job since the attempt began. `known` is the cause so far."""
    if now.restarts > first.restarts:
        return Cause.CANCELLED if now.state == "CANCELLED" else Cause.REQUEUED
    if now.state in RUNNING_STATES:
        # A requeue does not always clear the time of the preemption before it.
        return Cause.PREEMPTED if now.preempted_at and now.preempted_at >= first.start else None
    if now.reason == "TimeLimit" or now.state == "TIMEOUT":
        return Cause.TIMED_OUT
    # A job that ends as it is preempted had no grace. One that ends during its grace was cancelled.
    at_once = now.preempted_at is not None and now.end is not None and now.end - now.preempted_at <= 1
    return Cause.EVICTED if at_once and known is not Cause.PREEMPTED else Cause.CANCELLED


def outranks(new: Cause, old: Cause | None, requested: bool) -> bool:
    """Whether `new` replaces `old` as the cause of the stop."""
    if old is None:
        return True
    # Slurm ends a step's other tasks when one exits, and that must not undo a stop that is under way.
    if new is Cause.TASK_TERMINATED or (new is Cause.TERMINATED and requested):
        return False
    order = list(Cause)
    return order.index(new) > max(order.index(old), order.index(Cause.REQUEST))


@dataclass(frozen=True)
class Measured:
    """Seconds: the slowest recent save, the longest wait between safe points, and the time to exit."""

    save: float | None = None
    wait: float = 0.0
    exit: float = 0.0


def least_margin(measured: Measured) -> float:
    """What one stop takes if nothing is slower than before."""
    return (measured.save or 0.0) + measured.wait + _HEARING_SECONDS + RESERVE_SECONDS


def margin(measured: Measured, limit: float, floor: float) -> float:
    """How long before the job's end a stop falls due."""
    least = least_margin(measured)
    wanted = least + (measured.save or 0.0) + measured.wait / 2 + min(measured.exit, _LONGEST_EXIT_SECONDS)
    if measured.save is None:
        wanted = max(wanted, min(_UNMEASURED_MARGIN_SECONDS, limit / 4))
    # Under a short limit, safety and training share what is left.
    return max(floor, least, min(wanted, (limit + least) / 2))


@dataclass(frozen=True)
class Ending:
    """The facts of an attempt whose workload has stopped, or is about to."""

    cause: Cause | None = None
    # None where the agent had to end the workload.
    status: int | None = None
    requested: bool = False
    accepted: bool = False
    has_checkpoint: bool = False
    # A client's loop began and did not reach its end; or all did.
    loop_open: bool = False
    loop_done: bool = False
    # The last loop had no stage of its own, so another attempt would start it from zero.
    unprotected: bool = False
    notified: bool = False
    save_cut_off: bool = False
    warning_killed_a_task: bool = False
    progressed: bool = False
    reports_steps: bool = False
    earlier_requeues: int = 0
    earlier_stalled: int = 0


@dataclass(frozen=True)
class Decision:
    outcome: str
    status: int
    why: str
    stalled: bool = False

    @property
    def continues(self) -> bool:
        return self.outcome == "continue"


def decide(ending: Ending, settings: Settings) -> Decision:
    cause, status = ending.cause, ending.status
    if _finished(ending, settings):
        return Decision("finished", 0, "the command exited with status 0")
    if cause is Cause.CANCELLED:
        return Decision("cancelled", errors.UNFINISHED, "the job was cancelled")
    stopped = ending.requested or status in (None, 0, INTERRUPTED_STATUS, 128 + signal.SIGTERM, 128 + signal.SIGKILL)
    if not ending.accepted and (cause is Cause.TERMINATED or (cause is Cause.TASK_TERMINATED and stopped)):
        return Decision("terminated", errors.UNFINISHED, "a SIGTERM came that was neither a warning nor a preemption")

    # A task that has no handler yet dies of the warning. Slurm then ends the others, and srun may report one of those.
    ended_with_it = cause is Cause.WARNING and status in (128 + signal.SIGTERM, 128 + signal.SIGKILL)
    died_of_warning = status == 128 + settings.warning_signal or ended_with_it or ending.warning_killed_a_task
    if ending.requested or cause in PREEMPTIONS:
        why = cause.value if cause else Cause.REQUEST.value
    elif status in settings.requeue_on_exit:
        why = f"status {status} is in --requeue-on-exit"
    elif cause in (None, Cause.TASK_TERMINATED) and not died_of_warning:
        return Decision("failed", status or errors.UNFINISHED, f"the command exited with status {status}")
    elif ending.unprotected:
        return Decision(
            "unfinished", errors.UNFINISHED, "the running loop has no stage of its own, and so no checkpoint"
        )
    elif ending.has_checkpoint or ending.notified or ending.save_cut_off or died_of_warning:
        why = f"{(cause or Cause.WARNING).value}, and the workload stopped without a request"
    else:
        return Decision("unfinished", errors.UNFINISHED, "a stop was due, and there is no checkpoint to continue from")
    return _guard(ending, settings, why)


def _finished(ending: Ending, settings: Settings) -> bool:
    if ending.status != 0 or ending.requested:
        return False
    if ending.cause is None:
        return True
    # Much code exits with 0 when it is told to stop. A program that has a status for "continue me" does not.
    told = ending.cause not in (Cause.CLOCK, Cause.WARNING) or ending.notified
    return not ending.loop_open and (not told or ending.loop_done or bool(ending.notified and settings.requeue_on_exit))


def _guard(ending: Ending, settings: Settings, why: str) -> Decision:
    # With no steps to go by, only an attempt that was cut down without any answer counts as stalled.
    answered = (
        ending.requested or ending.status in settings.requeue_on_exit or (ending.notified and ending.status is not None)
    )
    stalled = not ending.progressed and ending.cause not in PREEMPTIONS and (ending.reports_steps or not answered)
    if not ending.accepted:
        if ending.earlier_requeues >= settings.max_requeues:
            return Decision(
                "capped", errors.UNFINISHED, f"the run has used all of --max-requeues={settings.max_requeues}"
            )
        if stalled and ending.earlier_stalled + 1 >= settings.max_stalled_attempts:
            count = ending.earlier_stalled + 1
            why = f"{count} attempts in a row made no progress; if start-up eats the time limit, raise --time"
            return Decision("stalled", errors.UNFINISHED, why, stalled=True)
    return Decision("continue", errors.REQUEUED, why, stalled)


def too_short(measured: Measured, limit: float, floor: float) -> str | None:
    """Why no progress is possible under this time limit, if none is."""
    if floor >= limit:
        return (
            f"--min-margin {spell(floor)} leaves nothing of the time limit of {spell(limit)}; lower it, or raise --time"
        )
    if least_margin(measured) >= limit:
        return (
            f"the time limit of {spell(limit)} is too short to make progress: "
            f"a save takes {spell(measured.save or 0)}, "
            f"and safe points are up to {spell(measured.wait)} apart; raise --time"
        )
    return None
