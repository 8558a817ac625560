"""Which run a job belongs to. Getting this wrong would load another job's weights."""

from __future__ import annotations

import json
import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from host_agent import log
from host_agent.core.job import RUNNING_STATES, Job
from host_agent.core.run import Run
from host_agent.errors import UNFINISHED, AgentError
from host_agent.ledger.store import load
from host_agent.scheduler import FOLLOWS, Scheduler

SECOND_AGENT = "this attempt has an agent already; start one for the whole script, with every srun inside it"


def find_run(state_dir: Path, job: Job, scheduler: Scheduler, run_id: str | None, environ: Mapping[str, str]) -> Run:
    """Also notes that this attempt has begun, which only one agent can do."""
    starts = state_dir / "jobs" / quote(f"{environ.get('SLURM_CLUSTER_NAME', 'local')}-{job.target}", safe="")
    marker = starts / f"{int(job.start):012}-{job.restarts:06}"
    if marker.exists():
        raise AgentError(SECOND_AGENT)
    run = _restarted(state_dir, starts, job, scheduler) or _followed(state_dir, job, scheduler, environ.get(FOLLOWS))
    if run is None and run_id is not None:
        run = _named(state_dir, job, scheduler, run_id)
    if run is None:
        if job.restarts:
            log.say(
                f"warning: Slurm has restarted this job, but {state_dir} knows no earlier attempt, "
                "so a new run begins; if one did train, keep --state-dir the same in every attempt, "
                "and on a file system that all nodes share"
            )
        run = Run(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
    starts.mkdir(parents=True, exist_ok=True)
    try:
        with open(marker, "x") as file:
            json.dump({"run": run.id, "restarts": job.restarts, "command": job.command}, file)
            file.flush()
            os.fsync(file.fileno())
    except FileExistsError:
        raise AgentError(SECOND_AGENT) from None
    return run


def _restarted(state_dir: Path, starts: Path, job: Job, scheduler: Scheduler) -> Run | None:
    markers = sorted(path for path in starts.glob("*-*") if path.stat().st_size)
    if not (job.restarts and markers):
        return None
    last = json.loads(markers[-1].read_text())
    # Job ids are reused, and a job may be restarted before its agent has ever run.
    if last["restarts"] >= job.restarts or last["command"] != job.command:
        return None
    run = load(state_dir, last["run"])
    if own := run.closed_by(job.target):
        if own.follow_up and not own.end and scheduler.state_of(own.follow_up) == "PENDING":
            # Its agent died as it handed over, and the follow-up may still be held.
            scheduler.release(own.follow_up)
        how = own.outcome.value if own.outcome else "taken over"
        raise AgentError(
            f"Slurm restarted this job, but its part in run {run.id} has ended ({how}); "
            f"`bridge-agent history {run.id}` names its logs, "
            f"and a new job with REQUEUE_BRIDGE_RUN_ID={run.id} goes on",
            own.end.status if own.end else 0,
        )
    return run


def _followed(state_dir: Path, job: Job, scheduler: Scheduler, follows: str | None) -> Run | None:
    if not follows:
        return None
    run_id, parent = follows.split()
    run = load(state_dir, run_id)
    successors = [attempt.follow_up for attempt in run.attempts if attempt.job == parent]
    # A job that the follow-up's script submits inherits the variable.
    if successors and successors[-1] not in ("", job.target):
        return None
    if not successors:
        raise AgentError(
            f"{state_dir} has no record of run {run_id}; keep --state-dir on a file system that all nodes share"
        )
    if scheduler.state_of(parent) == "CANCELLED":
        raise AgentError(f"job {parent}, which this one follows, was cancelled; so is run {run_id}", UNFINISHED)
    return run


def _named(state_dir: Path, job: Job, scheduler: Scheduler, run_id: str) -> Run:
    run = load(state_dir, run_id)
    # Every task of an array is given the same name, and each is a run of its own.
    if job.array_index and _last_job(run).partition("_")[2] != job.array_index:
        run_id = f"{run_id}_{job.array_index}"
        run = load(state_dir, run_id)
    last = _last_job(run)
    if (
        last
        and last != job.target
        and scheduler.state_of(last) in (*RUNNING_STATES, "PENDING", "COMPLETING", "REQUEUED")
    ):
        raise AgentError(
            f"run {run_id} belongs to job {last}, which is still alive; "
            f"cancel it, or submit with --dependency=afterany:{last}"
        )
    if not run.attempts:
        log.say(f"run {run_id} is new in {state_dir}, so it starts from zero")
    return run


def _last_job(run: Run) -> str:
    return run.attempts[-1].follow_up or run.attempts[-1].job if run.attempts else ""
