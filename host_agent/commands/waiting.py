"""The waits of the commands on a login node. They say what they wait for, and for how long."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from host_agent import log
from host_agent.commands import tasks
from host_agent.commands.runs import Life, Runs, RunView
from host_agent.commands.tasks import Selection, Task
from host_agent.core import records
from host_agent.core.status import RunStatus
from host_agent.ledger.control_files import FRESH_SECONDS
from host_agent.scheduler import SchedulerError
from host_agent.settings import format_duration

_TICK_SECONDS = 0.2
# Slurm is asked ever more seldom, since it limits each user's rate.
_LEAST_LOOK_SECONDS, _MOST_LOOK_SECONDS = 1.0, 10.0
# Between two lines that name the same wait.
_LEAST_QUIET_SECONDS, _MOST_QUIET_SECONDS = 5.0, 60.0


class Wait:
    def __init__(self, runs: Runs, first: Selection) -> None:
        self._runs, self._latest = runs, first
        self._began = self._said_at = time.monotonic()
        self._said: set[str] = set()

    def ticks(self) -> Iterator[tuple[Selection, bool]]:
        """For ever, several times a second, with whether it is a new look. A controller that is away ends no wait."""
        looked_at, took, is_new = self._began, 0.0, True
        while True:
            yield self._latest, is_new
            time.sleep(_TICK_SECONDS)
            pause = min(max(_LEAST_LOOK_SECONDS, (looked_at - self._began) / 10, 2 * took), _MOST_LOOK_SECONDS)
            if is_new := (now := time.monotonic()) >= looked_at + pause:
                try:
                    self._latest = tasks.again(self._runs, self._latest)
                except SchedulerError as error:
                    log.say(f"{error}; still waiting")
                    is_new = False
                looked_at = time.monotonic()
                took = looked_at - now

    def looks(self) -> Iterator[Selection]:
        return (selection for selection, is_new in self.ticks() if is_new)

    def show(self, awaited: Iterable[Task]) -> None:
        """When the wait is for something new, and otherwise ever more seldom."""
        groups, now = defaultdict(list), time.monotonic()
        for task in awaited:
            groups[_what(task)].append(task)
        quiet = min(max(_LEAST_QUIET_SECONDS, (self._said_at - self._began) / 2), _MOST_QUIET_SECONDS)
        is_due = now >= self._said_at + quiet
        if not groups or not (is_due or {*groups} - self._said):
            return
        if self._latest.array:
            what = "; ".join(f"{text} in {tasks.names_of(group)}" for text, group in groups.items())
        else:
            [(what, [task])] = groups.items()
            what += _circumstances(task.view) if task.view and is_due else ""
        since = f"{format_duration(round(now - self._began))} so far" if self._said else "Ctrl-C ends only this wait"
        log.say(f"waiting for {what} ({since})")
        self._said, self._said_at = {*groups}, now


def _what(task: Task) -> str:
    view, job = task.view, task.job
    if job and job.is_suspended:
        return "Slurm to let the suspended job run, unless `scancel` ends it unsaved"
    if task.life is not Life.RUNNING or (job and job.state == "COMPLETING"):
        return "Slurm to hold the job" if job and job.state == "PENDING" else "Slurm to clean up after the job"
    if view is None or view.last.end or (status := _status(view)) is None:
        return "the job's agent to start"
    if time.time() - status.time > FRESH_SECONDS:
        return "the job's agent, which has stopped writing"
    if view.last.decision or status.doing == "ending":
        return "the job to end"
    if view.last.has_asked or status.doing == "hung":
        return "the script to exit after its save" if view.last.has_asked else "the end of a script that hangs"
    if isinstance(last := view.run.last_checkpoint(), records.OwnSave):
        return "the program's next save" + f", {format_duration(last.interval or 0)} after its last" * bool(
            last.interval
        )
    if status.doing == "saving" or status.is_saving:
        return "the save to be written"
    if status.doing == "stopping" and status.stage is None and not view.last.checkpoint:
        return "the script to save or to exit"
    return "the loop to save at its next safe point"


def _status(view: RunView) -> RunStatus | None:
    status = view.control_files.status()
    return status if status and status.attempt == view.last.number else None


def _circumstances(view: RunView) -> str:
    """What tells a save that is slow from one that hangs."""
    status, text = _status(view), ""
    if view.life is not Life.RUNNING or status is None or view.last.has_asked:
        return text
    if status.progressed_at:
        step = f" at step {status.step}" * (status.step is not None)
        text += f"; it last got on {format_duration(max(0, round(time.time() - status.progressed_at)))} ago{step}"
    if view.run.saves:
        text += f"; its last save took {format_duration(view.run.saves[-1])}"
    return text
