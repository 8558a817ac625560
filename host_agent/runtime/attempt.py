"""Sets up one attempt: hears signals, checks the job, finds its run, and hands over to the driver."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import queue
import random
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from bridge_client._protocol import environment
from host_agent.core import alerts
from host_agent.core.ending import OVERTIME_SECONDS
from host_agent.core.events import Signal
from host_agent.core.job import Job, Site
from host_agent.core.records import time_of
from host_agent.core.run import Run
from host_agent.core.state import Setup, State
from host_agent.errors import OWN_FAILURE, USAGE, AgentError, Superfluous
from host_agent.ledger import identity, places
from host_agent.runtime import batch_script, private
from host_agent.runtime.alerts import Alerts
from host_agent.runtime.driver import Driver, Inbox
from host_agent.scheduler import Refused, Scheduler, SchedulerError, gpus, retry
from host_agent.scheduler.slurm import Slurm
from host_agent.settings import Settings

_POLL_SECONDS = (60.0, 80.0)
_HEARD = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD)


def run_attempt(settings: Settings, scheduler: Scheduler, command: Sequence[str]) -> int:
    """Returns the agent's exit status."""
    with _signals_heard(settings.warning_signal) as inbox, private.folder() as folder, _alerting(settings, folder):
        # A controller that is away when the job starts must not cost the job.
        deadline = time.time() + OVERTIME_SECONDS
        try:
            _check(job := retry(deadline, scheduler.job), command)
            site, poll_seconds = _site(scheduler), random.uniform(*_POLL_SECONDS)
            setup = Setup(settings, job, site, poll_seconds, script=batch_script.read(command, scheduler, settings))
            setup = setup._replace(has_gpus=isinstance(scheduler, Slurm) and gpus.are_allocated(job))
            finder = identity.Finder(job, site, scheduler, settings.run_id, os.environ)
            with state_errors(settings):
                found = retry(deadline, lambda: finder.begin(places.given(settings.state_dir, job.work_dir)))
                driver = Driver(State(setup, found.run, job), scheduler, command, found, folder, inbox)
        except Refused as error:
            raise AgentError(f"{error}; SLURM_JOB_ID is stale or wrong, so submit the script with sbatch") from None
        except SchedulerError as error:
            raise AgentError(f"cannot read the job's record ({error}); submit it again when Slurm answers") from None
        return driver.run()


@contextlib.contextmanager
def _alerting(settings: Settings, folder: Path) -> Iterator[None]:
    """A run also ends where the agent cannot begin an attempt, or fails in one."""
    try:
        yield
    except Superfluous:
        raise
    except Exception as error:
        if settings.alert and getattr(error, "status", OWN_FAILURE) == OWN_FAILURE:
            sender, job = Alerts(settings.alert, folder), os.environ.get("SLURM_JOB_ID", "")
            sender.send(alerts.event(alerts.Kind.GAVE_UP, str(error), time_of(time.time()), job, Run("")))
            sender.wait(math.inf)
        raise


@contextlib.contextmanager
def state_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AgentError(
            f"cannot keep the run's state in {error.filename or places.given(settings.state_dir)} ({error.strerror}); "
            "give --state-dir a writable folder that all nodes share"
        ) from None


@contextlib.contextmanager
def _signals_heard(warning: int) -> Iterator[Inbox]:
    inbox: Inbox = queue.SimpleQueue()
    before = {number: signal.signal(number, lambda heard, _: inbox.put(Signal(heard))) for number in {*_HEARD, warning}}
    # The command line held these back while the agent was loading.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, before)
    try:
        yield inbox
    finally:
        # The others stay: a late warning, or the SIGTERM after our own requeue, must not replace the exit status.
        signal.signal(signal.SIGINT, before[signal.SIGINT])


def _site(scheduler: Scheduler) -> Site:
    site = Site()
    with contextlib.suppress(SchedulerError):
        site = scheduler.site()
    return dataclasses.replace(site, appends_logs=True) if os.environ.get("SLURM_OPEN_MODE", "")[:1] == "a" else site


def _check(job: Job, command: Sequence[str]) -> None:
    if job.uid != os.getuid():
        raise AgentError(
            f"job {job.target} belongs to uid {job.uid}, not to this user; run the agent in a job of your own"
        )
    if not job.batch:
        raise AgentError(
            "Slurm cannot requeue a job made by salloc or srun; use sbatch, or try it here with `bridge-agent rehearse`"
        )
    if os.environ.get(environment.SOCKET) and job.ids[0] in os.environ.get(environment.JOB_IDS, "").split(","):
        raise Superfluous(identity.SECOND_AGENT)
    if batch_script.would_start_the_agent(command):
        raise AgentError(
            "the script's first line names no shell to run it, so it would only start the agent again; "
            "end that line with `-- bash`, or to rehearse such a script, put `bash` before it",
            USAGE,
        )
