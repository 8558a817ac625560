"""Which run a job belongs to. Getting this wrong would load another job's weights."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from bridge_client._protocol import privacy
from bridge_client._protocol.fingerprints import digest
from host_agent import log
from host_agent.core.job import LIVE_STATES, Job, Site
from host_agent.core.records import Outcome, seconds
from host_agent.core.run import Run
from host_agent.errors import UNFINISHED, AgentError, Superfluous
from host_agent.ledger import jsonl, logs, places, tightening
from host_agent.ownership import require_own
from host_agent.scheduler import FOLLOWS, RESUMES, Scheduler

SECOND_AGENT = "this attempt has an agent already; start one for the whole script, with every srun inside it"
# For another agent that has made its attempt's file to write its first line.
_FIRST_LINE_SECONDS = 20.0
# Another job was quicker, or the file system has stumbled.
_PASSING, _PASSING_SECONDS = (errno.EEXIST, errno.EIO, errno.ESTALE), 90.0


class Found(NamedTuple):
    run: Run
    state_dir: Path
    # The new attempt's empty file, and the one that leads from the job to the run.
    file: Path
    marker: Path


class Finder:
    def __init__(
        self, job: Job, site: Site, scheduler: Scheduler, run_id: str | None, environ: Mapping[str, str]
    ) -> None:
        self._job, self._site, self._scheduler, self._run_id = job, site, scheduler, run_id
        self._follows = environ.get(FOLLOWS, "").split()
        self._resumes = _resumed_by(job, environ.get(RESUMES, ""))
        self._starts = _starts(environ.get("SLURM_CLUSTER_NAME", "local"), job.target)

    def begin(self, state_dir: Path) -> Found:
        """Find the run, and begin its next attempt, which only one agent can do."""
        state_dir = self._resumes.parents[1] if self._resumes else state_dir
        names = [*self._follows[:1], *filter(None, [self._run_id])]
        traces = [self._starts, *(f"runs/{name}{end}" for name in names for end in ("", f"_{self._job.array_index}"))]
        deadline = time.monotonic() + _PASSING_SECONDS
        while True:
            try:
                self._folder = places.choose(state_dir, traces)
                found = self._begin()
                tightening.all_runs(self._folder, found.file)
                return found
            except OSError as error:
                if error.errno not in _PASSING or state_dir.is_file() or time.monotonic() > deadline:
                    raise
            time.sleep(0.5)

    def _begin(self) -> Found:
        job, marker = self._job, self._folder / self._starts / f"{int(self._job.start):012}-{self._job.restarts:06}"
        if marker.exists():
            raise Superfluous(SECOND_AGENT)
        run = self._restarted() or self._followed() or self._resumed() or self._named() or self._new()
        self._require_free(run)
        file = jsonl.attempt_file(places.run_folder(self._folder, run.id), run.next_number)
        tightening.one_run(self._folder, run.id)
        for folder in (file.parent, marker.parent):
            places.make(self._folder, folder)
        # Of jobs that start together, one makes this file. The others look again, and find the run taken.
        file.touch(0o600, exist_ok=False)
        try:
            with open(marker, "x", opener=privacy.opener) as opened:
                json.dump({"run": run.id, "restarts": job.restarts, "command": digest(job.command)}, opened)
                opened.flush()
                os.fsync(opened.fileno())
        except OSError:
            file.unlink()
            raise
        if self._run_id and not run.attempts:
            log.say(f"run {run.id} is new in {self._folder}, so it starts from zero")
        return Found(run, self._folder, file, marker)

    def _load(self, run_id: str) -> Run:
        folder = places.run_folder(self._folder, run_id)
        require_own(folder, places.checkpoint_folder(self._folder, run_id))
        require_own(*(path for _, path in jsonl.attempt_files(folder)))
        deadline = time.monotonic() + _FIRST_LINE_SECONDS
        while (run := jsonl.load(self._folder, run_id)).attempts and not run.attempts[-1].start:
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
        logs.bring_back(run, folder)
        return run

    def _restarted(self) -> Run | None:
        job = self._job
        if not job.restarts:
            return None
        markers = self._folder.glob(f"jobs/*-{job.target}/*-*" if job.is_federated else f"{self._starts}/*-*")
        newest = max((path for path in markers if path.stat().st_size), key=lambda path: path.name, default=None)
        if newest is None:
            return None
        require_own(newest)
        last = json.loads(newest.read_text())
        # Job ids are reused, and a job may be restarted before its agent has ever run. Old markers have no digest.
        if last["restarts"] >= job.restarts or last["command"] not in (digest(job.command), job.command):
            return None
        run = self._load(last["run"])
        if own := run.closed_by(job, self._site):
            if own.may_hold_its_follow_up and self._scheduler.state_of(own.follow_up) == "PENDING":
                self._scheduler.release(own.follow_up)
            how = own.outcome.value if own.outcome and not own.may_hold_its_follow_up else "taken over"
            raise AgentError(
                f"Slurm restarted this job, but its part in run {run.id} has ended ({how}); "
                f"`bridge-agent history {run.id}` names its logs, "
                f"and a new job with REQUEUE_BRIDGE_RUN_ID={run.id} goes on",
                own.end.status if own.end and not own.may_hold_its_follow_up else 0,
            )
        return run

    def _followed(self) -> Run | None:
        if not self._follows:
            return None
        run_id, parent = self._follows
        run = self._load(run_id)
        successors = [attempt.follow_up for attempt in run.attempts if attempt.job == parent]
        # A job that the follow-up's script submits inherits the variable.
        if successors and successors[-1] not in ("", self._job.target):
            return None
        if not successors:
            raise AgentError(
                f"{self._folder} has no record of run {run_id}; keep --state-dir on a file system that all nodes share"
            )
        if self._scheduler.state_of(parent) == "CANCELLED":
            raise AgentError(
                f"job {parent}, which this one follows, was cancelled; so is run {run_id}, "
                f"and `bridge-agent resume {run_id}` would go on",
                UNFINISHED,
            )
        return run

    def _resumed(self) -> Run | None:
        return self._load(self._resumes.name) if self._resumes else None

    def _named(self) -> Run | None:
        if self._run_id is None:
            return None
        run, index = self._load(self._run_id), self._job.array_index
        # Every task of an array is given the same name, and each is a run of its own.
        return self._load(f"{run.id}_{index}") if index and run.last_job.partition("_")[2] != index else run

    def _new(self) -> Run:
        if self._job.restarts:
            log.say(
                f"warning: Slurm has restarted this job, but {self._folder} knows no earlier attempt, "
                "so a new run begins; if one did train, keep --state-dir the same in every attempt, "
                "and on a file system that all nodes share"
            )
        return Run(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")

    def _require_free(self, run: Run) -> None:
        last = run.last_job
        if last in ("", self._job.target, *self._follows[1:]):
            return
        end = run.attempts[-1].end
        # Slurm counts in whole seconds.
        if end and end.outcome is Outcome.STOPPED and 0 < self._job.queued_at <= seconds(end.time) - 1:
            raise AgentError(
                f"run {run.id} was stopped after this job had been submitted, so it stays stopped; "
                f"`bridge-agent resume {run.id}` goes on",
                UNFINISHED,
            )
        if run.last.is_held and (start := run.last.start) and start.cluster == self._site.cluster:
            self._scheduler.take_over(last, start.work_dir)
        if self._scheduler.state_of(last) in LIVE_STATES:
            raise Superfluous(
                f"run {run.id} belongs to job {last}, which is still alive; "
                f"cancel it, or submit with --dependency=afterany:{last}"
            )


def _resumed_by(job: Job, given: str) -> Path | None:
    """It goes before `--run-id` and `--state-dir`, which the script may make from its job's id or the date."""
    if not given:
        return None
    folder = Path(given)
    state_dir = folder.parents[1]
    # The tasks of an array are all given the first one's. And a job that the script submits inherits the variable.
    for name in dict.fromkeys([folder.name, *(marked_runs(state_dir, {job.target}) if job.array_index else ())]):
        if any(one.follow_up == job.target for one in jsonl.load(state_dir, name).attempts):
            return places.run_folder(state_dir, name)
    if not jsonl.attempt_files(folder):
        raise AgentError(f"{folder}, which this job resumes, is gone; keep --state-dir on a disk that all nodes share")
    return None


def _starts(cluster: str, job: str) -> str:
    return "jobs/" + quote(f"{cluster}-{job}", safe="")


def announce(state_dir: Path, cluster: str, job: str, run_id: str) -> None:
    """So that a job which will continue a run leads to it while it still waits."""
    _leave_word(state_dir, cluster, job, {"run": run_id})


def replace(state_dir: Path, cluster: str, task: str, job: str) -> None:
    """So that a task which never started, and has no run, leads to the job that is submitted in its place."""
    _leave_word(state_dir, cluster, task, {"job": job})


def _leave_word(state_dir: Path, cluster: str, job: str, word: Mapping[str, str]) -> None:
    places.make(state_dir, folder := state_dir / _starts(cluster or "local", job))
    with open(folder / "continues", "w", opener=privacy.opener) as file:
        json.dump(word, file)


def marked_runs(state_dir: Path, wanted: Collection[str]) -> Iterator[str]:
    """The runs of these jobs, or of these arrays' tasks."""
    return (found["run"] for _, _, found in _markers(state_dir, wanted) if "run" in found)


def marked_arrays(state_dir: Path, among: Collection[str]) -> set[str]:
    return {job.partition("_")[0] for _, job, _ in _markers(state_dir, among) if "_" in job}


def replacements(state_dir: Path, array: str) -> dict[str, str]:
    """From its tasks that never started to the jobs that were submitted in their place."""
    return {job: found["job"] for _, job, found in _markers(state_dir, {array}) if "job" in found}


def markers_of(state_dir: Path, run: Run) -> list[Path]:
    """Slurm reuses its ids, so a job's folder may also have those of other runs."""
    return sorted(marker for marker, _, found in _markers(state_dir, run.jobs) if found.get("run") == run.id)


def _markers(state_dir: Path, wanted: Collection[str]) -> Iterator[tuple[Path, str, dict[str, str]]]:
    for name in os.listdir(state_dir / "jobs") if os.access(state_dir / "jobs", os.R_OK | os.X_OK) else []:
        job = re.split("-(?=rehearsal|[0-9_]+$)", name, maxsplit=1)[-1]
        if job in wanted or job.partition("_")[0] in wanted:
            for marker in (state_dir / "jobs" / name).glob("*"):
                with contextlib.suppress(OSError, ValueError):
                    yield marker, job, json.loads(marker.read_text())
