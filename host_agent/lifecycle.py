"""One attempt from start to end: check the job, open the socket, supervise, conclude."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from bridge_client import __version__, environment
from host_agent import containers, ending, errors, identity, ledger, log, policy, private, retry, service
from host_agent.attempt import Attempt
from host_agent.errors import AgentError
from host_agent.follow_up import FollowUp
from host_agent.job import Job, Refused, Scheduler, SchedulerError
from host_agent.policy import Decision
from host_agent.pyxis import Pyxis
from host_agent.settings import Settings
from host_agent.signals import Signals
from host_agent.slurm import Slurm
from host_agent.supervisor import Supervisor

# A controller that is away when the job starts must not cost the job.
_START_SECONDS = 600.0


def run_attempt(settings: Settings, scheduler: Scheduler, command: Sequence[str]) -> int:
    """Returns the agent's exit status."""
    with Signals(settings.warning_signal) as signals, private.folder() as folder:
        attempt, state_dir = _begin(settings, scheduler)
        try:
            _plan_continuation(attempt, command, folder)
            token, socket = secrets.token_hex(16), folder / private.SOCKET_NAME
            environ = _workload_environ(attempt, state_dir, socket, token)
            pyxis = Pyxis(attempt, os.environ)
            pyxis.before_start()
            supervisor = Supervisor(attempt, signals.events, pyxis)
            with service.serve(socket, token, attempt.job.ids, supervisor.submit) as collect:
                supervisor.run(command, environ)
                collect()
                facts, measured = supervisor.facts()
        except AgentError as error:
            return ending.finish(attempt, Decision("not started", error.status, str(error)))
        return ending.conclude(attempt, facts, **measured)


def _begin(settings: Settings, scheduler: Scheduler) -> tuple[Attempt, Path]:
    try:
        job = retry.until(time.time() + _START_SECONDS, scheduler.job)
        _check(job)
        state_dir = Path(job.work_dir, os.path.expanduser(settings.state_dir or ledger.DEFAULT_STATE_DIR)).resolve()
        run = retry.until(
            time.time() + _START_SECONDS,
            lambda: identity.find_run(state_dir, job, scheduler, settings.run_id, os.environ),
        )
        attempt = Attempt(settings, scheduler, job, state_dir, run)
    except Refused as error:
        raise AgentError(f"{error}; SLURM_JOB_ID is stale or wrong, so submit the script with sbatch") from None
    except SchedulerError as error:
        raise AgentError(f"cannot read the job's record ({error}); submit it again when Slurm answers") from None
    except OSError as error:
        raise AgentError(
            f"cannot keep the run's state in {error.filename or settings.state_dir or ledger.DEFAULT_STATE_DIR} "
            f"({error.strerror}); give --state-dir a writable folder that all nodes share"
        ) from None
    attempt.write(
        "start",
        run=run.id,
        attempt=attempt.number,
        job=job.target,
        name=job.name,
        restarts=job.restarts,
        logs=attempt.logs,
        version=__version__,
    )
    return attempt, state_dir


def _check(job: Job) -> None:
    if job.uid != os.getuid():
        raise AgentError(
            f"job {job.target} belongs to uid {job.uid}, not to this user; run the agent in a job of your own"
        )
    if not job.batch:
        raise AgentError(
            "Slurm cannot requeue a job made by salloc or srun; use sbatch, or try it here with `bridge-agent rehearse`"
        )
    if os.environ.get(environment.SOCKET) and job.ids[0] in os.environ.get(environment.JOB_IDS, "").split(","):
        raise AgentError(identity.SECOND_AGENT)


def _plan_continuation(attempt: Attempt, command: Sequence[str], folder: Path) -> None:
    """Say at the start how the run will go on, or that it cannot."""
    job, settings = attempt.job, attempt.settings
    if job.end is not None and (
        problem := policy.too_short(attempt.run.measured(), job.end - job.start, settings.min_margin)
    ):
        raise AgentError(problem, errors.UNFINISHED)
    if settings.via == "requeue" and not job.requeueable:
        raise AgentError("requeue is off for this job; add `#SBATCH --requeue`, or use --via auto")
    if isinstance(attempt.scheduler, Slurm):
        attempt.follow_up = FollowUp(attempt.scheduler, job, attempt.run.id, command, folder)
    way = "requeue" if attempt.by_requeue(None) else "follow-up job"
    # A follow-up is itself the proof that this job can be rebuilt.
    if not attempt.by_requeue(None) and attempt.follow_up and identity.FOLLOWS not in os.environ:
        try:
            attempt.follow_up.try_out(time.time() + 30)
        except Refused as error:
            attempt.follow_up_problem = f"a follow-up job cannot be submitted: {error}"
            if settings.via == "follow-up":
                raise AgentError(attempt.follow_up_problem) from None
            log.say(f"warning: requeue is off, and {attempt.follow_up_problem}; or add `#SBATCH --requeue`")
            way = "nothing: it will save and stop"
        except SchedulerError as error:
            log.say(f"warning: could not try out a follow-up job: {error}")
    log.say(f"run {attempt.run.id}, attempt {attempt.number}, job {job.target}; continues by {way}")
    if any(earlier.end.get("outcome") == "finished" for earlier in attempt.run.attempts[-2:]):
        log.say(f"run {attempt.run.id} had finished; it goes on only where the script has more to train")


def _workload_environ(attempt: Attempt, state_dir: Path, socket: Path, token: str) -> dict[str, str]:
    environ = containers.without_outer_agent(os.environ)
    # A job that the workload submits is a run of its own.
    for name in (identity.FOLLOWS, "REQUEUE_BRIDGE_RUN_ID", environment.COMPARE):
        environ.pop(name, None)
    if attempt.settings.notify_signal is None and not attempt.settings.requeue_on_exit:
        # One rank's death would leave the others in a collective. Programs with no client exit one by one as they save.
        environ.setdefault("SLURM_KILL_BAD_EXIT", "1")
    if attempt.number > 1:
        environ.setdefault("SLURM_OPEN_MODE", "a")
    ours = {
        environment.SOCKET: str(socket),
        environment.TOKEN: token,
        environment.JOB_IDS: ",".join(attempt.job.ids),
        environment.RUN: attempt.run.id,
        environment.RUN_BEGAN: attempt.run.attempts[0].start.get("time", ""),
        environment.ATTEMPT: str(attempt.number),
        environment.SIGNAL: attempt.settings.warning_signal.name,
        environment.RUN_FOLDER: str(state_dir / "checkpoints" / attempt.run.id),
        environment.HOST_ROOT: environment.root_identity(),
    }
    if attempt.settings.compare:
        ours[environment.COMPARE] = attempt.settings.compare
    try:
        return containers.equip(environ, ours, state_dir if attempt.settings.hooks else None)
    except OSError as error:
        raise AgentError(
            f"cannot write to {state_dir} ({error.strerror}); make room, or choose another --state-dir"
        ) from None
