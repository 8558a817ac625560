"""What the agent needs from a scheduler. `slurm` gives it, and a rehearsal has a stand-in."""

from __future__ import annotations

import random
import time
from typing import Callable, Protocol, TypeVar

from host_agent import log
from host_agent.core.job import Job, Site

T = TypeVar("T")
# "RUN PARENT", given to a follow-up job.
FOLLOWS = "REQUEUE_BRIDGE_FOLLOWS"
# The run's folder in the ledger, given to a job that `bridge-agent resume` submits.
RESUMES = "REQUEUE_BRIDGE_RESUMES"
# Before the name of a variable of Slurm's that a later job of the run must see as the first one did.
KEPT = "REQUEUE_BRIDGE_KEPT_"
# Begins the id of a job that no Slurm knows of.
REHEARSAL_PREFIX = "rehearsal-"
_LONGEST_PAUSE_SECONDS = 20.0


class SchedulerError(Exception):
    """A command failed or timed out. It may still have taken effect."""


class Refused(SchedulerError):
    """Trying again will not help."""


class Scheduler(Protocol):
    """It is bound to one job, and acts on no other."""

    def job(self) -> Job: ...
    def state_of(self, target: str) -> str | None: ...
    def site(self) -> Site: ...
    def batch_script(self) -> str: ...
    def requeue(self, *, past_limit: bool = False, held: bool = False) -> None: ...
    def start_in(self, seconds: float) -> None: ...
    def release(self, target: str) -> None: ...
    def take_over(self, target: str, work_dir: str) -> None: ...
    def signal_steps(self, number: int) -> None: ...


def retry(deadline: float, work: Callable[[], T]) -> T:
    """While the controller is slow or away. `work` must be safe to repeat."""
    pause = 0.5
    while True:
        try:
            return work()
        except SchedulerError as error:
            if isinstance(error, Refused) or (left := deadline - time.time()) <= 0:
                raise
            log.say(f"{error}; trying again for up to {left:.0f}s")
        time.sleep(min(left, pause * random.uniform(0.5, 1)))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
