"""`bridge-agent save` and `stop`. `show` takes a line for standard output."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Callable

from host_agent import log
from host_agent.commands import goodput, tasks
from host_agent.commands.runs import Life, Runs, RunView
from host_agent.commands.tasks import Selection, Task, names_of
from host_agent.commands.waiting import Wait
from host_agent.core import policy, records
from host_agent.core.events import SaveAnswer
from host_agent.errors import REFUSED, AgentError
from host_agent.scheduler import Refused, SchedulerError
from host_agent.settings import format_duration

Show = Callable[[str], None]
_LEAST_LOSS_SECONDS = 0.2
# A job that ends just then is refused once.
_MOST_REFUSALS = 3


def save(runs: Runs, wanted: str, show: Show) -> None:
    chosen = tasks.select(runs, wanted).require_control()
    asked = {task.name for task in chosen.tasks if _can_save(task)}
    answers, chosen = _saves(runs, chosen)
    if not chosen.array:
        [task] = chosen.tasks
        return show(_saved(task, answers.get(task.name)))
    failed = []
    for task in (task for task in chosen.tasks if task.name in asked or task.life is Life.RUNNING):
        try:
            show(f"{task.name}: {_saved(task, answers.get(task.name))}")
        except AgentError as error:
            log.say(f"{task.name}: {error}")
            failed += [task] * (not task.is_finished)
    if failed:
        raise AgentError(f"{names_of(failed)} did not save", REFUSED)
    if not asked:
        show(f"no task of array {chosen.array} is running, so there is nothing new to save")


def _can_save(task: Task) -> bool:
    return bool(task.view and task.life is Life.RUNNING and not (task.job and task.job.is_suspended))


def _saves(runs: Runs, chosen: Selection) -> tuple[dict[str, SaveAnswer], Selection]:
    """By task. One whose attempt ends first gives no answer."""
    commands, answers, wait = {}, {}, Wait(runs, chosen)
    with contextlib.ExitStack() as at_the_end:
        for task in filter(_can_save, chosen.tasks):
            assert task.view
            commands[task.name] = (files := task.view.control_files), (name := files.send_save())
            at_the_end.callback(files.withdraw, name)
        for chosen, is_new in wait.ticks():
            for task in (task for task in chosen.tasks if task.name in commands):
                files, name = commands[task.name]
                if answer := files.answer_to(name):
                    answers[task.name] = answer
                if answer or task.life is not Life.RUNNING:
                    del commands[task.name]
            if not commands:
                break
            if is_new:
                wait.show(task for task in chosen.tasks if task.name in commands)
    return answers, chosen


def _saved(task: Task, answer: SaveAnswer | None) -> str:
    if answer and answer.problem:
        raise AgentError(f"no save was made: {answer.problem}", REFUSED)
    if answer:
        return f"saved: {answer.path}"
    if (view := task.view) is None:
        raise AgentError(f"job {task.target} has not started a run, so it has nothing to save", REFUSED)
    if task.life is Life.RUNNING:
        raise AgentError(f"Slurm has suspended job {task.target}, or only just started it; try again later", REFUSED)
    if task.life is Life.QUEUED and (checkpoint := view.run.last_checkpoint()):
        path = view.path_of(checkpoint)
        return f"the run waits in the queue, so it has nothing new to save; its newest checkpoint is {path}"
    how = "waits in the queue" if task.life is Life.QUEUED else f"has ended ({view.outcome[0]})"
    raise AgentError(f"run {view.run.id} {how}, so it cannot save; {view.newest}", REFUSED)


def stop(runs: Runs, wanted: str, show: Show) -> None:
    chosen = tasks.select(runs, wanted).require_control()
    before = {task.name: task for task in chosen.tasks if task.life not in (Life.HELD, Life.ENDED)}
    wait, refusals = Wait(runs, chosen), 0
    for chosen in wait.looks():
        if not (alive := [task for task in chosen.tasks if task.life is not Life.ENDED and not task.is_held]):
            break
        try:
            _halt(runs, alive)
        except SchedulerError as error:
            if (refusals := refusals + isinstance(error, Refused)) >= _MOST_REFUSALS:
                raise AgentError(f"Slurm does not hold the job ({error}); `scancel` would end it", REFUSED) from None
            log.say(f"{error}; trying again")
        wait.show(alive)
    stopped = [task for task in chosen.tasks if task.name in before and not task.is_finished]
    for task in stopped:
        note_the_stop(task)
    losses = {task.name: _lost(task.view) - _lost(before[task.name].view) for task in stopped}
    unsaved = [task for task in stopped if losses[task.name] >= _LEAST_LOSS_SECONDS]
    loss = f"{format_duration(sum(losses[task.name] for task in unsaved))} of training was lost"
    if chosen.array:
        _show_array(chosen, stopped, show)
        if unsaved:
            raise AgentError(f"{names_of(unsaved)} did not save, so {loss}; the logs say why", REFUSED)
    else:
        [task] = chosen.tasks
        line = _one_line(
            task, task.name in before, f"it did not save, so {loss} (the job's log says why)" * len(unsaved)
        )
        if unsaved:
            raise AgentError(line, REFUSED)
        show(line)


def _halt(runs: Runs, alive: Sequence[Task]) -> None:
    waiting = [task for task in alive if task.life is Life.QUEUED]
    # The command first: should the job start before Slurm has held it, its agent puts it back.
    _send_stops(waiting)
    try:
        # And these before the others, each of which frees a place under an array's throttle.
        if runs.slurm:
            runs.slurm.hold(*(task.job.target for task in waiting if task.job and task.job.state == "PENDING"))
    finally:
        _send_stops([task for task in alive if task.life is Life.RUNNING])


def _send_stops(alive: Sequence[Task]) -> None:
    for view in filter(None, (task.view for task in alive)):
        for job in {view.last.job, view.run.last_job}:
            view.control_files.send_stop(job)


def note_the_stop(task: Task) -> None:
    """Where no agent has: the job was waiting, or was killed."""
    if (view := task.view) is None:
        return
    end = view.last.end
    if view.last.was_resumed or not (end and end.final) or (task.is_held and not end.held):
        view.note(records.End(records.time_of(time.time()), **vars(policy.STOPPED), final=True, held=task.is_held))


def _lost(view: RunView | None) -> float:
    return view.spent[goodput.Use.LOST] if view else 0.0


def _one_line(task: Task, was_alive: bool, mishap: str) -> str:
    if (view := task.view) is None:
        held = f"is held before its start, and `bridge-agent resume {task.target}` releases it"
        return f"job {task.target} {held if task.is_held else 'has ended without a run'}"
    if not was_alive:
        return f"run {view.run.id} had already ended ({view.outcome[0]}); {view.newest}"
    if task.is_finished:
        return f"run {view.run.id} has finished meanwhile; {view.newest}"
    place = f"job {task.target} is held in the queue, and " * task.is_held
    outlook = f"{place}`bridge-agent resume {task.target if task.is_held else view.run.id}` goes on; {view.newest}"
    return f"run {view.run.id} is stopped{f', but {mishap}' * bool(mishap)}; {outlook}"


def _show_array(chosen: Selection, stopped: Sequence[Task], show: Show) -> None:
    now = {task.name for task in stopped}
    rest = [task for task in chosen.tasks if task.name not in now and not task.is_finished]
    groups = {
        "stopped, and held in the queue": [task for task in stopped if task.view and task.is_held],
        "held before their start": [task for task in stopped if not task.view and task.is_held],
        "stopped, and no longer in the queue": [task for task in stopped if not task.is_held],
        "had been stopped, or had ended unfinished": rest,
        "finished": [task for task in chosen.tasks if task.is_finished],
    }
    for text, group in groups.items():
        if group:
            show(f"{text}: {names_of(group)}")
    if stopped or rest:
        show(f"array {chosen.array} is stopped, and `bridge-agent resume {chosen.array}` goes on")
