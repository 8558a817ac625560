"""A job as Slurm records it, why it may have to stop, and how to tell the one from the other."""

from __future__ import annotations

import enum
from dataclasses import dataclass

# SIGNALING shows for an instant while a warning signal is sent.
RUNNING_STATES = frozenset({"RUNNING", "SIGNALING", "CONFIGURING", "RESIZING", "SUSPENDED", "STOPPED"})
LIVE_STATES = RUNNING_STATES | {"PENDING", "COMPLETING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT"}
# Of each of Slurm's commands, which under rate limiting would retry for ever.
TIMEOUT_SECONDS = 15.0
# For `nvidia-smi`, which may first have to wake each GPU; and for that with the step around it.
SMI_SECONDS = 30.0
GPU_CHECK_SECONDS = SMI_SECONDS + 10.0
# To end what is left of the workload.
KILLING_SECONDS = 4.0
# Before the job's end: for that, and for the requeue.
RESERVE_SECONDS = KILLING_SECONDS + 2.0


@dataclass(frozen=True)
class Job:
    # What Slurm's commands take: for an array task `12_3`, as its plain id may stand for the whole array.
    target: str
    # What `SLURM_JOB_ID` may be in its tasks: several for a heterogeneous job.
    ids: tuple[str, ...]
    uid: int
    work_dir: str
    start: float
    end: float | None = None
    state: str = "RUNNING"
    reason: str = ""
    restarts: int = 0
    preempted_at: float | None = None
    requeueable: bool = True
    batch: bool = True
    name: str = ""
    command: str = ""
    nodes: int = 1
    tasks: int = 1
    # When it last entered the queue.
    queued_at: float = 0.0
    has_time_min: bool = False
    # Slurm will not start it, or not again, until it is released.
    is_held: bool = False

    @property
    def array_index(self) -> str:
        return self.target.partition("_")[2]

    @property
    def is_federated(self) -> bool:
        """Then a requeue may take it to another of the federation's clusters."""
        return self.ids[0].isdecimal() and int(self.ids[0]) >= 1 << 26

    @property
    def waits_held(self) -> bool:
        """It has left its nodes, if it had any."""
        return self.is_held and self.state in LIVE_STATES - RUNNING_STATES - {"COMPLETING"}

    @property
    def is_suspended(self) -> bool:
        return self.state in ("SUSPENDED", "STOPPED")

    @property
    def deadline(self) -> float:
        return self.end or float("inf")


@dataclass(frozen=True)
class Site:
    """The cluster's settings that matter here, with Slurm's defaults."""

    kill_wait: float = 30.0
    requeue_wait: float = 121.0
    sets_requeue_delay: bool = False
    appends_logs: bool = False
    # After a preemption with grace, newer versions start the script once more when it has ended.
    restarts_after_grace: bool = False
    cluster: str = ""
    # A rehearsal has no queue to keep a stopped job in.
    can_hold: bool = True


class PathGuard(enum.Enum):
    """Where in a bash script the client is put back on `PYTHONPATH`."""

    NONE = ""
    TOP = "top"
    # Also in functions and subshells.
    EVERYWHERE = "everywhere"


@dataclass(frozen=True)
class BatchScript:
    """What the text of the batch script shows."""

    digest: str = ""
    warnings: tuple[str, ...] = ()
    # A failure goes unnoticed: behind a pipe, or where no `set -e` catches it.
    pipes_away: bool = False
    runs_on: bool = False
    path_guard: PathGuard = PathGuard.NONE

    @property
    def drops_statuses(self) -> bool:
        return self.pipes_away or self.runs_on


class Cause(enum.Enum):
    """Why a stop is due. From REQUEST on, a later one replaces an earlier one. The ledger stores the texts."""

    CLOCK = "the time limit is near"
    WARNING = "warning signal"
    OWNER = "its owner's order"
    REQUEST = "the workload asked"
    TASK_TERMINATED = "SIGTERM to a task"
    TERMINATED = "SIGTERM"
    NODE_LOST = "a node of the job is gone"
    PREEMPTED = "preemption"
    REQUEUED = "Slurm requeued the job"
    TIMED_OUT = "the time limit has passed"
    EVICTED = "preemption without requeue"
    NODE_FAILED = "node failure without requeue"
    CANCELLED = "cancelled"


PREEMPTIONS = (Cause.PREEMPTED, Cause.REQUEUED, Cause.EVICTED)
# However the workload then ends, that is not its own doing.
MISHAPS = (*PREEMPTIONS, Cause.NODE_LOST, Cause.NODE_FAILED)
PAST_REQUEUE = (Cause.EVICTED, Cause.NODE_FAILED)
# Slurm has sent SIGTERM to the whole job, and SIGKILL follows after KillWait.
ENDED_BY_SLURM = (Cause.REQUEUED, Cause.TIMED_OUT, *PAST_REQUEUE, Cause.CANCELLED)


def slurm_cause(first: Job, now: Job, known: Cause | None = None) -> Cause | None:
    """What Slurm has done to the job since the attempt began. `known` is the cause so far."""
    if now.state == "CANCELLED":
        return Cause.CANCELLED
    if now.restarts > first.restarts:
        return Cause.REQUEUED
    if now.state in RUNNING_STATES:
        # A requeue does not always clear the time of the preemption before it.
        return Cause.PREEMPTED if now.preempted_at and now.preempted_at >= first.start else None
    if now.reason == "TimeLimit" or now.state == "TIMEOUT":
        return Cause.TIMED_OUT
    if now.reason == "NodeDown" or now.state == "NODE_FAIL":
        return Cause.NODE_FAILED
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
