"""What an id stands for: one run, a job that has none yet, or all the tasks of an array."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from host_agent.commands import lookup
from host_agent.commands.lookup import Place
from host_agent.commands.runs import Life, NoRun, Runs, RunView
from host_agent.core.job import Job
from host_agent.core.records import Outcome, Start
from host_agent.ledger import identity
from host_agent.scheduler import arrays


class Task(NamedTuple):
    """A task of an array, or a job that stands alone."""

    # As the user knows it, and the job that has it now or had it last.
    name: str
    target: str
    life: Life
    # Slurm's record; beside a run, only while that job is alive.
    job: Job | None = None
    # None until an agent has started in it.
    view: RunView | None = None

    @property
    def is_held(self) -> bool:
        """By a stop, or by hand."""
        return bool(self.job and self.job.waits_held)

    @property
    def is_finished(self) -> bool:
        if self.view is None:
            return bool(self.job and self.job.state == "COMPLETED")
        last = self.view.last
        return self.life in (Life.ENDING, Life.ENDED) and last.outcome is Outcome.FINISHED and not last.was_resumed

    @property
    def jobs(self) -> set[str]:
        """All that it has had."""
        return {self.name, self.target, *(self.view.run.jobs if self.view else ())}


class Selection(NamedTuple):
    tasks: list[Task]
    # Empty unless they are a whole array.
    array: str = ""
    # How many more it had, which never started and which Slurm has forgotten; None where no run tells its size.
    untraced: int | None = 0

    def require_control(self) -> Selection:
        for task in self.tasks:
            if task.view:
                task.view.require_reach()
                task.view.require_the_original([task.view.last])
        return self


def select(runs: Runs, wanted: str, only_looks: bool = False) -> Selection:
    """With `only_looks`, Slurm need not answer."""
    wanted = wanted.strip()
    try:
        found = runs.own(wanted)
    except NoRun as error:
        return _without_a_run(runs, wanted, error)
    if only_looks:
        runs.do_without_a_silent_slurm(found.places[0])
    if found.is_array:
        return of_array(runs, wanted, found.places)
    view = runs.view(found.places[0])
    return Selection([_of_run(wanted if wanted in view.run.jobs else view.run.last_job, view)])


def again(runs: Runs, before: Selection) -> Selection:
    """The same, as it is now."""
    runs.forget_the_queue()
    if before.array:
        return of_array(runs, before.array, [task.view.place for task in before.tasks if task.view])
    [task] = before.tasks
    if task.view:
        return Selection([_of_run(task.name, runs.view(task.view.place))])
    job = runs.jobs.get(task.target)
    if job and job.state == "PENDING" and not job.restarts:
        return Selection([_of_job(runs, task.name, task.target)])
    found = lookup.of_job(runs.folders(), task.target, thorough=False).places
    return Selection([_of_run(task.name, runs.view(found[0])) if found else _of_job(runs, task.name, task.target)])


def of_array(runs: Runs, array: str, known: Iterable[Place] = ()) -> Selection:
    """`known` are runs of it that have been found already."""
    known = list(known)
    folders = list(dict.fromkeys([*(place.state_dir for place in known), *runs.folders()]))
    found, replacements, family = {}, {}, [array]
    for member in family:
        found.update(lookup.of_tasks(folders, member))
        for folder in folders:
            replacements.update(identity.replacements(folder, member))
        family += sorted({*map(arrays.array_of, replacements.values())} - {*family})
    views = {target: runs.view(place) for target, (_, place) in found.items()}
    # Their markers may have been deleted.
    for view in map(runs.view, {*known} - {place for _, place in found.values()}):
        views = {**dict.fromkeys(view.run.jobs, view), **views}
    count, indices = _shape(_drop_strangers(runs, array, views))
    names = {name for name in (*views, *runs.jobs, *replacements) if arrays.array_of(name) == array}
    tasks = []
    for name in sorted(names | {f"{array}_{index}" for index in indices}, key=arrays.index_of):
        target = name
        while target not in views and target in replacements and not runs.live_job(target):
            target = replacements.pop(target)
        tasks.append(_of_run(name, views[target]) if target in views else _of_job(runs, name, target))
    return Selection(tasks, array, None if count is None else max(0, count - len(tasks)))


def names_of(tasks: Iterable[Task]) -> str:
    return ", ".join(arrays.folded(task.name for task in tasks))


def _drop_strangers(runs: Runs, array: str, views: dict[str, RunView]) -> Start | None:
    """Slurm reuses its ids, and clusters that share a file system have the same ones. Returns the newest start."""
    starts = {
        target: one.start
        for target, view in views.items()
        for one in view.run.attempts
        if one.start and one.job == target and arrays.array_of(target) == array
    }
    newest = max(starts.values(), key=lambda start: (start.cluster == runs.cluster, start.time), default=None)
    work_dirs = {job.work_dir for job in runs.jobs.values() if arrays.array_of(job.target) == array}
    for target, start in starts.items():
        assert newest
        is_elsewhere = len({start.cluster, newest.cluster} - {""}) > 1
        if is_elsewhere or start.work_dir not in ("", *(work_dirs or [newest.work_dir])):
            del views[target]
    return newest if newest and newest.job in views else None


def _shape(start: Start | None) -> tuple[int | None, range]:
    """The array's count of tasks, and their indices if those are evenly spaced."""
    if not (start and start.array):
        return None, range(0)
    count, first, last, step = start.array
    indices = range(first, last + 1, max(1, step))
    return count, indices if len(indices) == count else range(0)


def _without_a_run(runs: Runs, wanted: str, error: NoRun) -> Selection:
    if error.job and arrays.array_of(error.job.target) == wanted:
        return of_array(runs, wanted)
    if error.job and error.job.state == "PENDING":
        return Selection([_of_job(runs, error.job.target, error.job.target)])
    if re.fullmatch("[0-9]+_[0-9]+", wanted):
        # Its siblings' runs may tell of it.
        with contextlib.suppress(NoRun):
            array = arrays.array_of(wanted)
            tasks = of_array(runs, array, runs.own(array).places).tasks
            if found := [task for task in tasks if task.name == wanted]:
                return Selection(found)
    raise error


def _of_run(name: str, view: RunView) -> Task:
    return Task(name, view.run.last_job, view.life, view.job, view)


def _of_job(runs: Runs, name: str, target: str) -> Task:
    if (job := runs.live_job(target)) is None:
        return Task(name, target, Life.ENDED if runs.slurm else Life.ELSEWHERE, runs.jobs.get(target))
    return Task(name, target, Life.QUEUED if job.state == "PENDING" or job.waits_held else Life.RUNNING, job)
