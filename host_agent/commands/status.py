"""`bridge-agent status`: is it training, how fast, when will it finish, and what would a crash lose now."""

from __future__ import annotations

import contextlib
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime

from bridge_client._protocol.text import printable
from host_agent.commands import goodput, tasks
from host_agent.commands.runs import Life, Runs, RunView
from host_agent.commands.tables import Row, table
from host_agent.commands.tasks import Selection, Task
from host_agent.core import records
from host_agent.core.records import Outcome
from host_agent.core.status import RunStatus
from host_agent.errors import AgentError
from host_agent.ledger import logs
from host_agent.ledger.control_files import FRESH_SECONDS
from host_agent.scheduler import arrays
from host_agent.settings import format_duration

_COLUMNS = ("job", "run", "name", "state", "step", "speed", "finish_seconds", "unsaved_seconds", "status_age_seconds")
_SWEEP_COLUMNS = ("task", "job", "state", "step", "attempts", "time_lost_seconds", "finish_seconds", "last_error")
# Of `facts`. A job without a run has the same, so that a script can treat all alike.
_KEYS = (
    *("run", "job", "name", "state", "why", "warning", "attempt", "attempts", "stage", "step", "last_step"),
    *("steps_per_second", "finish_seconds", "checkpoint", "checkpoint_step", "checkpoint_age_seconds", "unsaved_steps"),
    *("unsaved_seconds", "save_every_seconds", "save_every_why", "last_progress_seconds", "next_stop_seconds"),
    *("lost_seconds", "last_error", "news_age_seconds", "log"),
)
_ERROR_WIDTH = 80
_NO_ERRORS = (Outcome.FINISHED, Outcome.STOPPED, Outcome.CANCELLED, *records.GOING_ON)
_STARTING = "Slurm has started the job, and its agent has yet to begin"
_EXPLAINED = {
    "starting": "no step has ended yet",
    "running": "the script is outside its training loop, or does not report its steps",
    "unprotected": "no training loop has called the agent, and no checkpoint has come; the log says what to do",
    "hung": "the log says for how long, and has each rank's stack",
}


def show(runs: Runs, wanted: str | None, as_json: bool) -> str:
    if wanted is None:
        runs.do_without_a_silent_slurm()
        rows = _live(runs)
        return json.dumps(rows, indent=2) if as_json else _list(rows)
    chosen = tasks.select(runs, wanted, only_looks=True)
    rows = list(map(_of_task, chosen.tasks))
    if as_json:
        return json.dumps(rows if chosen.array else rows[0], indent=2)
    return _sweep(chosen, rows) if chosen.array else "\n".join(map(printable, _lines(rows[0])))


def _live(runs: Runs) -> list[Row]:
    rows, known = [], set()
    for place in runs.live():
        # `history` shows a run that cannot be read.
        with contextlib.suppress(AgentError):
            known |= (view := runs.view(place)).run.jobs
            if view.life not in (Life.ENDING, Life.ENDED):
                rows.append(facts(view))
    # Only a sibling's run shows that a task which has not started will use the agent.
    waiting = [job for job in runs.jobs.values() if job.state == "PENDING" and job.target not in known]
    ours = runs.arrays_with_runs({arrays.array_of(job.target) for job in waiting} - {""})
    unstarted = (Task(job.target, job.target, Life.QUEUED, job) for job in waiting)
    return rows + [_of_task(task) for task in unstarted if arrays.array_of(task.target) in ours]


def _of_task(task: Task) -> Row:
    index = arrays.index_of(task.name) if arrays.array_of(task.name) else None
    if task.view:
        return {**facts(task.view), "task": index}
    state, why = _without_a_run(task)
    known = {"job": task.target, "name": task.job and task.job.name, "state": state, "why": why, "attempts": 0}
    return {**dict.fromkeys(_KEYS), **known, "task": index}


def _without_a_run(task: Task) -> tuple[str, str]:
    if (job := task.job) is None:
        if task.life is Life.ELSEWHERE:
            return "unknown", "it has no run, and Slurm cannot be asked"
        return "not started", "it has no run, and Slurm no longer knows it"
    if task.life is Life.QUEUED:
        return "held" if task.is_held else "queued", f"it has not started yet ({job.reason})"
    if task.life is Life.RUNNING:
        return "starting", _STARTING
    return "finished" if task.is_finished else job.state.lower(), "it has ended without a run; see its log, if any"


def facts(view: RunView) -> Row:
    run, last, now, told = view.run, view.last, time.time(), view.control_files.status()
    may_run = view.life in (Life.RUNNING, Life.ELSEWHERE)
    is_current = may_run and told is not None and told.attempt == last.number and not last.end
    status = told if told and is_current else RunStatus(0.0, last.number, "")
    saved = run.last_checkpoint() if status.stage is None else run.newest(status.stage)
    saved_step = saved.step if saved else None
    stage = saved.stage if saved and status.stage is None else status.stage
    times = (one.time for one in (last.start, last.checkpoint, last.decision, last.end) if one)
    heard = max([status.time, *map(records.seconds, times)])
    state, why = _state(view, status, now - heard)
    # The ledger may be ahead of the status.
    is_ahead = saved is not None and saved_step is not None and saved.taken_at > status.time
    step = saved_step if status.step is None or is_ahead else status.step
    speed = status.steps_per_second if state not in ("hung", "silent", "suspended") else None
    unsaved_since = status.unsaved_since and max(status.unsaved_since, saved.taken_at if saved else 0.0)
    spent = dict(view.spent)
    spent[goodput.Use.QUEUED] += max(0.0, now - heard) if view.life is Life.QUEUED and not _is_over(view) else 0.0
    return {
        "run": run.id,
        "job": view.job.target if view.job else run.last_job or None,
        "name": last.start and last.start.name,
        "state": state,
        "why": why,
        "warning": run.trouble() or None,
        "attempt": last.number,
        "attempts": len(run.whole_attempts()),
        "stage": None if stage is None else stage or "main",
        "step": step,
        "last_step": status.last_step,
        "steps_per_second": speed and float(f"{speed:.4g}"),
        "finish_seconds": round(max(0, status.last_step - step) / speed)
        if status.last_step and step and speed
        else None,
        "checkpoint": saved and view.path_of(saved),
        "checkpoint_step": saved_step,
        "checkpoint_age_seconds": saved and _since(saved.taken_at, now),
        "unsaved_steps": None if status.step is None or step is None else max(0, step - (saved_step or 0)),
        "unsaved_seconds": _since(unsaved_since, now),
        "save_every_seconds": status.save_every and round(status.save_every, 1),
        "save_every_why": status.save_every_why,
        "last_progress_seconds": _since(status.progressed_at, now),
        "next_stop_seconds": status.stop_at and round(max(0.0, status.stop_at - now)),
        "lost_seconds": round(goodput.lost(spent), 1),
        "last_error": _last_error(view),
        "news_age_seconds": _since(heard, now),
        "log": logs.where(last),
    }


def _last_error(view: RunView) -> str | None:
    """Also one that the run has got over."""
    for one in reversed(view.run.attempts):
        if one.failures:
            return one.failures[-1].text
        if one.end and one.end.outcome not in _NO_ERRORS:
            return one.end.why
        if one.save_error:
            return f"a save failed: {one.save_error}"
    return None


def _is_over(view: RunView) -> bool:
    return bool(view.last.end and view.last.end.final)


def _state(view: RunView, status: RunStatus, silence: float) -> tuple[str, str | None]:
    job = view.job
    if view.life is Life.ELSEWHERE and (silence > FRESH_SECONDS or not status.doing):
        return "unknown", "it writes no status, and its cluster's Slurm cannot be asked"
    if view.life is Life.QUEUED:
        why = f"Slurm's reason: {job.reason}" if job and job.reason not in ("", "None") else None
        return "held" if job and job.waits_held else "queued", why
    if view.life is Life.HELD:
        state, why = view.outcome
        return state, f"{why}; its job is held in the queue until `bridge-agent resume {view.run.last_job}`"
    if view.life in (Life.ENDING, Life.ENDED):
        return view.outcome
    if job and job.is_suspended:
        return "suspended", "Slurm has paused the job"
    if view.last.end or (job and view.last.start and job.restarts > view.last.start.restarts):
        return "starting", _STARTING
    if silence > FRESH_SECONDS:
        return "silent", "Slurm says that the job runs, but its agent has stopped writing; check its node and its disk"
    return status.doing or "starting", _EXPLAINED.get(status.doing)


def _since(then: float | None, now: float) -> float | None:
    return round(max(0.0, now - then), 1) if then else None


def _list(rows: list[Row]) -> str:
    if not rows:
        return "no run of yours is alive; `bridge-agent history` lists those that ended"
    alike = defaultdict(list)
    for at, row in enumerate(rows):
        alike[at if row["run"] else (arrays.array_of(row["job"]), row["state"])].append(row)
    shown = [
        {**first, "speed": _speed(first), "status_age_seconds": first["news_age_seconds"]}
        | ({"job": "".join(arrays.folded(row["job"] for row in (first, *more)))} if more else {})
        for first, *more in alike.values()
    ]
    return "\n".join([table(_COLUMNS, shown), *_warnings(rows)])


def _sweep(chosen: Selection, rows: list[Row]) -> str:
    shown = [{**row, "time_lost_seconds": row["lost_seconds"], "last_error": _cut(row["last_error"])} for row in rows]
    counts = Counter(row["state"] for row in rows) + Counter({"forgotten by Slurm": chosen.untraced or 0})
    summary = ", ".join(f"{count} {state}" for state, count in counts.most_common())
    return "\n".join([table(_SWEEP_COLUMNS, shown), *_warnings(rows), f"array {chosen.array}: {summary}"])


def _cut(error: str | None) -> str | None:
    return f"{error[: _ERROR_WIDTH - 3]}..." if error and len(error) > _ERROR_WIDTH else error


def _warnings(rows: list[Row]) -> Iterator[str]:
    return (printable(f"job {row['job']}: {row['warning']}") for row in rows if row["warning"])


def _speed(row: Row) -> str | None:
    speed = row["steps_per_second"]
    return speed and (
        f"{speed:,.{(speed < 100) + (speed < 10)}f} steps/s" if speed >= 1 else f"{format_duration(1 / speed)} a step"
    )


def _lines(row: Row) -> Iterator[str]:
    if row["run"] is None:
        yield f"job {row['job']}: {row['state']}; {row['why']}"
        return
    line = f"run {row['run']}, job {row['job']} ({row['name']}): {row['state']}" + f"; {row['why']}" * bool(row["why"])
    yield line + f"; but {row['warning']}" * ((row["warning"] or "") not in line)
    for name, text in _details(row):
        yield f"{name + ':':<20}{text}"


def _details(row: Row) -> Iterator[tuple[str, str]]:
    if row["step"] is not None:
        total = f" of {row['last_step']}" * bool(row["last_step"])
        yield "step", f"{row['step']}{total}, in stage {row['stage']}, attempt {row['attempt']}"
    if speed := _speed(row):
        # Beyond what the age of the status explains.
        idle = (row["last_progress_seconds"] or 0) - row["news_age_seconds"]
        is_late = idle > max(10.0, 5 / row["steps_per_second"])
        yield "speed", speed + f", but no progress for {format_duration(idle)}" * is_late
        left = row["finish_seconds"]
        known = left is not None and f"in {_ahead(left)}, plus any waits in the queue"
        yield "stage ends", known or "not known, since the loop has not said how many steps it has"
    step = "" if row["checkpoint_step"] is None else f"step {row['checkpoint_step']}, "
    age = row["checkpoint"] and f"{step}{format_duration(row['checkpoint_age_seconds'])} ago: {row['checkpoint']}"
    yield "newest checkpoint", age or "none"
    if row["unsaved_seconds"] is not None:
        steps = "" if row["unsaved_steps"] is None else f"{row['unsaved_steps']} steps, "
        yield "a crash would lose", f"{steps}{format_duration(row['unsaved_seconds'])}"
    if why := row["save_every_why"]:
        every = row["save_every_seconds"]
        yield "periodic saves", f"{'off' if every is None else f'every {format_duration(every)}'}; {why}"
    if row["next_stop_seconds"] is not None:
        yield "next stop", f"in {_ahead(row['next_stop_seconds'])}, to save before the time limit"
    yield "time lost so far", format_duration(row["lost_seconds"])
    if row["log"]:
        yield "log", row["log"]
    if row["news_age_seconds"] is not None:
        yield "age of this status", format_duration(row["news_age_seconds"])


def _ahead(seconds: float) -> str:
    """With its date, if that is within some months."""
    date = seconds < 1e7 and f" ({datetime.fromtimestamp(time.time() + seconds):%a %d %b %H:%M})"
    return format_duration(seconds) + (date or "")
