"""A job as Slurm records it, and what the agent needs from a scheduler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

# SIGNALING shows for an instant while a warning signal is sent.
RUNNING_STATES = frozenset({"RUNNING", "SIGNALING", "CONFIGURING", "RESIZING", "SUSPENDED", "STOPPED"})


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

    @property
    def array_index(self) -> str:
        return self.target.partition("_")[2]


@dataclass(frozen=True)
class Site:
    """The cluster's settings that matter here, with Slurm's defaults."""

    kill_wait: float = 30.0
    requeue_wait: float = 121.0
    sets_requeue_delay: bool = False
    appends_logs: bool = False
    # After a preemption with grace, newer versions start the script once more when it has ended.
    restarts_after_grace: bool = False


class SchedulerError(Exception):
    """A command failed or timed out. It may still have taken effect."""


class Refused(SchedulerError):
    """Trying again will not help."""


class Scheduler(Protocol):
    """Slurm, or the rehearsal that stands in for it. It is bound to one job, and acts on no other."""

    def job(self) -> Job: ...
    def state_of(self, target: str) -> str | None: ...
    def site(self) -> Site: ...
    def requeue(self, *, past_limit: bool = False) -> None: ...
    def start_in(self, seconds: float) -> None: ...
    def signal_steps(self, number: int) -> None: ...
