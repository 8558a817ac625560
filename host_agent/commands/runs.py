"""Finds the run that the user means, from any directory, and asks Slurm whether it is alive."""

from __future__ import annotations

import enum
import functools
import itertools
import os
import re
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from host_agent import log
from host_agent.commands import goodput, lookup
from host_agent.commands.lookup import Matches, Place
from host_agent.core import records
from host_agent.core.job import LIVE_STATES, RUNNING_STATES, Job
from host_agent.core.records import Outcome
from host_agent.core.run import Attempt, Run
from host_agent.errors import REFUSED, AgentError
from host_agent.ledger import identity, jsonl, own_files, places
from host_agent.ledger.control_files import FRESH_SECONDS, ControlFiles
from host_agent.ownership import is_own
from host_agent.scheduler import REHEARSAL_PREFIX, Refused, SchedulerError
from host_agent.scheduler.cluster import Cluster
from host_agent.settings import format_duration

# Between two attempts of a rehearsal.
_TURN_SECONDS = 3.0
_JOB_ID = re.compile(r"[0-9]{1,10}(_[0-9]{1,10})?")


class Life(enum.Enum):
    RUNNING = enum.auto()
    QUEUED = enum.auto()
    # It was stopped, and its job keeps its place in the queue.
    HELD = enum.auto()
    # It has ended, and Slurm is cleaning up.
    ENDING = enum.auto()
    ENDED = enum.auto()
    # Its cluster cannot be asked from here, or not now.
    ELSEWHERE = enum.auto()


class NoRun(AgentError):
    """`job` is Slurm's record of it, or of a task of it, while that is alive."""

    def __init__(self, message: str, job: Job | None = None) -> None:
        super().__init__(message, REFUSED)
        self.job = job


@dataclass(frozen=True)
class RunView:
    """A run, as the ledger and Slurm showed it at one time."""

    place: Place
    run: Run
    spent: Mapping[goodput.Use, float]
    life: Life
    job: Job | None = None

    @property
    def control_files(self) -> ControlFiles:
        return ControlFiles(*self.place)

    @property
    def last(self) -> Attempt:
        return self.run.last

    @property
    def outcome(self) -> tuple[str, str]:
        """How and why it ended, once it has."""
        if self.last.end and self.last.outcome not in records.GOING_ON and not self.last.was_resumed:
            return self.last.end.outcome.value, self.last.end.why
        if self.last.job.startswith(REHEARSAL_PREFIX) and self.last.end:
            return "ended", "the rehearsal is over"
        if self.last.end:
            return (
                "not continued",
                f"job {self.run.last_job} was cancelled in the queue, or failed at once; see its log",
            )
        return "killed", "its agent ended without a word; see the job's log, and `sacct`"

    def path_of(self, checkpoint: records.Checkpoint) -> str:
        return own_files.shown(self.place.state_dir, self.run, checkpoint)

    def note(self, record: records.Record) -> None:
        """Only while no agent has the run."""
        jsonl.append(jsonl.attempt_file(places.run_folder(*self.place), self.last.number), record)

    @property
    def newest(self) -> str:
        """In words, of which the last is the checkpoint's path."""
        if (checkpoint := self.run.last_checkpoint()) is None:
            return "it has no checkpoint"
        step = "" if checkpoint.step is None else f"of step {checkpoint.step}, "
        age = format_duration(max(0.0, round(time.time() - checkpoint.taken_at)))
        return f"its newest checkpoint, {step}saved {age} ago, is {self.path_of(checkpoint)}"

    def require_the_original(self, attempts: list[Attempt]) -> None:
        """A copy of a ledger names the checkpoints and the directory of the original."""
        for start in filter(None, (attempt.start for attempt in attempts)):
            original = places.run_folder(Path(start.state_dir), self.run.id)
            if start.state_dir and original.exists() and not original.samefile(places.run_folder(*self.place)):
                raise AgentError(
                    f"{self.place.state_dir} has only a copy of run {self.run.id}, whose checkpoints are the "
                    f"original's; for that one, give --state-dir {start.state_dir}",
                    REFUSED,
                )

    def require_reach(self) -> None:
        if self.life is Life.ELSEWHERE:
            cluster = (self.last.start and self.last.start.cluster) or "its cluster"
            remedy = f"give this command on a login node of {cluster}"
            raise AgentError(f"cannot ask Slurm from here whether run {self.run.id} is alive; {remedy}", REFUSED)


class Runs:
    """`state_dir` is the option, which is looked at first."""

    def __init__(self, state_dir: str | None) -> None:
        self._given = given = places.given(state_dir)
        self._is_given = state_dir is not None
        self._near = lookup.with_runs([*places.stand_ins(given), given])
        self.slurm = Cluster(os.environ) if shutil.which("squeue") else None

    def all(self) -> list[Place]:
        """Those of this directory; where it has none, those of all others."""
        if not (folders := self._near or ([] if self._is_given else lookup.with_runs(places.registered()))):
            raise AgentError(
                f"{self._given} holds no runs; go to the job's working directory, or give --state-dir", REFUSED
            )
        return lookup.every_run(folders)

    def folders(self) -> list[Path]:
        """All where the user's jobs may keep their runs, the nearest first."""
        work_dirs = (places.given(None, one) for one in sorted({job.work_dir for job in self.jobs.values()}))
        guesses = [folder for one in work_dirs for folder in (*places.stand_ins(one), one)]
        return lookup.with_runs([*self._near, *places.registered(), *guesses])

    def live(self) -> list[Place]:
        """Those that the user's jobs lead to, and those with a fresh status, such as this directory's rehearsals."""
        folders, queue = self.folders(), {target for target in self.jobs if self.live_job(target)}
        found = {Place(folder, name) for folder in folders for name in identity.marked_runs(folder, queue)}
        found.update(
            place for place in lookup.every_run(self._near if self.slurm else folders) if _has_fresh_status(place)
        )
        return sorted(place for place in found if is_own(places.run_folder(*place)))

    def arrays_with_runs(self, among: set[str]) -> set[str]:
        return {array for folder in self.folders() for array in identity.marked_arrays(folder, among)}

    def matching(self, wanted: str) -> Matches:
        wanted = re.sub(r"^([0-9]+)\+[0-9]+$", r"\1", wanted.strip())
        if named := lookup.named(self._near, wanted):
            return Matches(named[:1])
        if (found := lookup.of_job(self._near, wanted, thorough=True)).places:
            return found
        known = lookup.with_runs(places.registered())
        if (found := lookup.of_job(known, wanted, thorough=False)).places:
            return found
        if len(named := lookup.named(known, wanted)) > 1:
            where = " and ".join(str(place.state_dir) for place in named)
            raise AgentError(f"{where} each have a run {wanted}; choose one with --state-dir", REFUSED)
        return Matches(named) if named else self._by_slurm(wanted, known)

    def own(self, wanted: str) -> Matches:
        for place in (found := self.matching(wanted)).places:
            if not is_own(places.run_folder(*place)):
                raise AgentError(f"run {place.run_id} belongs to another user, and only they may do this", REFUSED)
        return found

    def only(self, wanted: str) -> Place:
        if (found := self.own(wanted)).is_array:
            task = jsonl.load(*found.places[0]).last_job
            raise AgentError(f"job {wanted} is an array, and each task is a run; name one, such as {task}", REFUSED)
        return found.places[0]

    def do_without_a_silent_slurm(self, place: Place | None = None) -> None:
        """For a command that only looks, at that run or at all."""
        if place and jsonl.load(*place).last_job.startswith(REHEARSAL_PREFIX):
            return
        try:
            self.jobs  # noqa: B018
        except SchedulerError as error:
            log.say(f"warning: Slurm does not answer ({error}), so this is only what the runs themselves have written")
            self.slurm = None

    def forget_the_queue(self) -> None:
        vars(self).pop("jobs", None)

    def view(self, place: Place) -> RunView:
        first, second = itertools.tee(jsonl.entries(places.run_folder(*place)))
        run = jsonl.load(*place, first)
        if not (run.last_job.startswith(REHEARSAL_PREFIX) or "jobs" in vars(self)):
            # Slurm first: a follow-up is in the ledger before the job that it follows has left the queue.
            self.jobs  # noqa: B018
            return self.view(place)
        return RunView(place, run, goodput.of(place.state_dir, run, second), *self._life(place, run))

    def live_job(self, target: str) -> Job | None:
        return job if (job := self.jobs.get(target)) and job.state in LIVE_STATES else None

    @functools.cached_property
    def jobs(self) -> dict[str, Job]:
        """The user's, also those that have ended and that Slurm still knows."""
        return {job.target: job for job in (self.slurm.jobs(f"--user={os.getuid()}") if self.slurm else [])}

    @functools.cached_property
    def cluster(self) -> str:
        return self.slurm.site().cluster if self.slurm else ""

    def _life(self, place: Place, run: Run) -> tuple[Life, Job | None]:
        last, start = run.last, next((one.start for one in reversed(run.attempts) if one.start), None)
        if start is None or run.last_job.startswith(REHEARSAL_PREFIX):
            return Life.RUNNING if _is_rehearsing(place, last) else Life.ENDED, None
        jobs = map(self.live_job, (start.job, run.last_job))
        # Slurm reuses its ids, and clusters that share a file system have the same ones.
        job = next((job for job in jobs if job and start.work_dir in ("", job.work_dir)), None)
        if self.slurm is None or (start.cluster and not (job and job.is_federated) and start.cluster != self.cluster):
            is_over = last.end and last.end.final and not (last.follow_up or last.end.held)
            return Life.ENDED if is_over else Life.ELSEWHERE, None
        if job is None:
            return Life.ENDED, None
        is_the_attempts = job.target == start.job and job.restarts <= start.restarts
        if last.end and is_the_attempts:
            is_the_same = job.state != "PENDING" and job.start <= records.seconds(last.end.time) + FRESH_SECONDS
            life = Life.QUEUED if last.outcome in records.GOING_ON else Life.ENDING
            return (life, job) if is_the_same else (Life.ENDED, None)
        if job.state in RUNNING_STATES or (job.state == "COMPLETING" and is_the_attempts):
            return Life.RUNNING, job
        if job.is_held and last.end and last.outcome is Outcome.STOPPED and not last.was_resumed:
            return Life.HELD if job.waits_held else Life.ENDING, job
        return Life.QUEUED, job

    def _by_slurm(self, wanted: str, known: list[Path]) -> Matches:
        """The job's node may not have had the user's home, and a task of an array has a second id."""
        try:
            jobs = self.slurm.jobs(f"--jobs={wanted}") if self.slurm and _JOB_ID.fullmatch(wanted) else []
        except Refused:
            # Slurm forgets a job some minutes after its end.
            jobs = []
        except SchedulerError as error:
            raise AgentError(f"no run of job {wanted} is known here, and {error}; try again later", REFUSED) from None
        if not jobs and os.path.isdir(self._given / "runs") and not lookup.with_runs([self._given]):
            raise AgentError(f"{self._given} belongs to another user, and you have no run or job {wanted}", REFUSED)
        if not jobs:
            raise NoRun(
                f"{self._given} has no run or job {wanted}, and nor has any other folder that your jobs have used; "
                "`bridge-agent history` lists them, and --state-dir names another"
            )
        if (job := jobs[0]).uid != os.getuid():
            raise AgentError(f"job {wanted} belongs to another user, and only they may do this", REFUSED)
        usual = places.given(None, job.work_dir)
        folders = lookup.with_runs([*places.stand_ins(usual), usual, *known])
        for target in dict.fromkeys([wanted, job.target]):
            if (found := lookup.of_job(folders, target, thorough=False)).places:
                return found
        alive = next((one for one in jobs if one.state in LIVE_STATES), None)
        if alive and alive.state == "PENDING":
            raise NoRun(f"job {wanted} has not started yet, so it has no run; wait for it", alive)
        raise NoRun(
            f"job {wanted} has no run that can be found: it has only just started, does not use bridge-agent, or "
            "keeps its state elsewhere; try again, or give its --state-dir",
            alive,
        )


def _has_fresh_status(place: Place) -> bool:
    return (status := ControlFiles(*place).status()) is not None and time.time() - status.time < FRESH_SECONDS


def _is_rehearsing(place: Place, last: Attempt) -> bool:
    """No Slurm knows of it."""
    if last.end:
        return last.outcome is Outcome.REQUEUED and time.time() - records.seconds(last.end.time) < _TURN_SECONDS
    began = records.seconds(last.start.time) if last.start else places.run_folder(*place).stat().st_mtime
    return time.time() - began < FRESH_SECONDS or _has_fresh_status(place)
