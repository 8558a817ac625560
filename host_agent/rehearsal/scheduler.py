"""The stand-in for Slurm in `bridge-agent rehearse`."""

from __future__ import annotations

import dataclasses
import os
import secrets
import time

from host_agent.core.job import Job, Site
from host_agent.scheduler import REHEARSAL_PREFIX


class Rehearsal:
    """A scheduler with one job and no time limit."""

    def __init__(self) -> None:
        # Inside an interactive allocation, the workload's job id is that allocation's.
        ids = (os.environ.get("SLURM_JOB_ID", "rehearsal"),)
        target = REHEARSAL_PREFIX + secrets.token_hex(3)
        self._job = Job(target, ids, os.getuid(), os.getcwd(), time.time(), name="rehearsal")

    def job(self) -> Job:
        return self._job

    def state_of(self, target: str) -> str | None:
        return None

    def site(self) -> Site:
        return Site(requeue_wait=0, appends_logs=True, can_hold=False)

    def batch_script(self) -> str:
        return ""

    def requeue(self, *, past_limit: bool = False, held: bool = False) -> None:
        self._job = dataclasses.replace(self._job, restarts=self._job.restarts + 1, start=time.time())

    def start_in(self, seconds: float) -> None:
        """The next attempt starts at once."""

    def release(self, target: str) -> None:
        """Nothing is ever held."""

    def take_over(self, target: str, work_dir: str) -> None:
        """It knows no other job."""

    def signal_steps(self, number: int) -> None:
        """There are none."""
