"""Gives a `--checkpoints` pattern to one live run. Two that shared it would load each other's weights."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from bridge_client._protocol.fingerprints import digest
from host_agent.core.job import LIVE_STATES, Job
from host_agent.core.records import GOING_ON
from host_agent.errors import USAGE, AgentError
from host_agent.ledger import jsonl, places
from host_agent.ledger.control_files import FRESH_SECONDS, ControlFiles
from host_agent.scheduler import REHEARSAL_PREFIX, Scheduler, SchedulerError


def claim(state_dir: Path, pattern: str, run_id: str, job: Job, scheduler: Scheduler) -> None:
    """Claims are numbered links, so that of the runs which start together only one can make the next."""
    places.make(state_dir, folder := state_dir / "jobs" / f"pattern-{digest(pattern)}x")
    while True:
        last = max((int(name[:-2]) for name in os.listdir(folder) if name[:-2].isdecimal()), default=0)
        if last:
            other, _, its_job = os.readlink(folder / f"{last}-0").partition(" ")
            if other == run_id:
                return
            if _is_alive(state_dir, other, its_job, job, scheduler):
                own = "${SLURM_ARRAY_TASK_ID}" if job.array_index else "${SLURM_JOB_NAME}"
                raise AgentError(
                    f"run {other} (job {its_job}) is alive and has the same --checkpoints, {pattern}, so each would "
                    f"take the other's saves for its own; give each a folder, as in out/{own}/*.pt",
                    USAGE,
                )
        with contextlib.suppress(FileExistsError):
            return os.symlink(f"{run_id} {job.target}", folder / f"{last + 1}-0")


def _is_alive(state_dir: Path, run_id: str, its_job: str, job: Job, scheduler: Scheduler) -> bool:
    if not places.run_folder(state_dir, run_id).exists():
        return False
    run = jsonl.load(state_dir, run_id)
    if run.last.end and run.last.outcome not in GOING_ON and not run.last.was_resumed:
        return False
    if not any(target.startswith(REHEARSAL_PREFIX) for target in (its_job, job.target)):
        with contextlib.suppress(SchedulerError):
            return scheduler.state_of(run.last_job or its_job) in LIVE_STATES
    status = ControlFiles(state_dir, run_id).status()
    heard = max(status.time if status else 0.0, places.run_folder(state_dir, run_id).stat().st_mtime)
    return not run.last.end and time.time() - heard < FRESH_SECONDS
