"""`bridge-agent status`: is it training, how fast, when will it finish, and what would a crash lose now."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator
from datetime import datetime

from bridge_client._protocol.text import printable
from host_agent.commands import goodput
from host_agent.commands.runs import Life, NotStarted, Runs, RunView
from host_agent.commands.tables import Row, table
from host_agent.core import records
from host_agent.core.status import RunStatus
from host_agent.errors import AgentError
from host_agent.ledger import jsonl, logs
from host_agent.ledger.control_files import FRESH_SECONDS
from host_agent.scheduler import REHEARSAL_PREFIX
from host_agent.settings import format_duration

_COLUMNS = ("job", "run", "name", "state", "step", "speed", "finish_seconds", "unsaved_seconds", "status_age_seconds")
_EXPLAINED = {
    "starting": "no step has ended yet",
    "running": "the script is outside its training loop, or does not report its steps",
    "unprotected": "no training loop has called the agent, and no checkpoint has come; the log says what to do",
    "hung": "the log says for how long, and has each rank's stack",
}


def show(runs: Runs, wanted: str | None, as_json: bool) -> str:
    if wanted is None:
        runs.do_without_a_silent_slurm()
        return _list(_live(runs), as_json)
    try:
        found = runs.own(wanted)
    except NotStarted as waiting:
        why = f"it has not started yet ({waiting.job.reason})"
        row = {"job": wanted, "run": None, "name": waiting.job.name, "state": "queued", "why": why, "step": None}
        return json.dumps(row, indent=2) if as_json else printable(f"job {wanted}: queued; {why}")
    if not jsonl.load(*found.places[0]).last_job.startswith(REHEARSAL_PREFIX):
        runs.do_without_a_silent_slurm()
    rows = [facts(runs.view(place)) for place in found.places]
    if found.is_array:
        return _list(rows, as_json)
    return json.dumps(rows[0], indent=2) if as_json else "\n".join(map(printable, _lines(rows[0])))


def _live(runs: Runs) -> list[Row]:
    rows = []
    for place in runs.live():
        # `history` shows a run that cannot be read.
        with contextlib.suppress(AgentError):
            if (view := runs.view(place)).life not in (Life.ENDING, Life.ENDED):
                rows.append(facts(view))
    return rows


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
    spent = goodput.of(view.place.state_dir, run)
    spent[goodput.Use.QUEUED] += max(0.0, now - heard) if view.life is Life.QUEUED and not _is_over(view) else 0.0
    return {
        "run": run.id,
        "job": view.job.target if view.job else run.last_job or None,
        "name": last.start and last.start.name,
        "state": state,
        "why": why,
        "warning": run.trouble() or None,
        "attempt": last.number,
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
        "news_age_seconds": _since(heard, now),
        "log": logs.where(last),
    }


def _is_over(view: RunView) -> bool:
    return bool(view.last.end and view.last.end.final)


def _state(view: RunView, status: RunStatus, silence: float) -> tuple[str, str | None]:
    job = view.job
    if view.life is Life.ELSEWHERE and (silence > FRESH_SECONDS or not status.doing):
        return "unknown", "it writes no status, and its cluster's Slurm cannot be asked"
    if view.life is Life.QUEUED:
        return "queued", f"Slurm's reason: {job.reason}" if job and job.reason not in ("", "None") else None
    if view.life in (Life.ENDING, Life.ENDED):
        return view.outcome
    if job and job.is_suspended:
        return "suspended", "Slurm has paused the job"
    if view.last.end or (job and view.last.start and job.restarts > view.last.start.restarts):
        return "starting", "Slurm has started the job, and its agent has yet to begin"
    if silence > FRESH_SECONDS:
        return "silent", "Slurm says that the job runs, but its agent has stopped writing; check its node and its disk"
    return status.doing or "starting", _EXPLAINED.get(status.doing)


def _since(then: float | None, now: float) -> float | None:
    return round(max(0.0, now - then), 1) if then else None


def _list(rows: list[Row], as_json: bool) -> str:
    if as_json:
        return json.dumps(rows, indent=2)
    shown = [{**row, "speed": _speed(row), "status_age_seconds": row["news_age_seconds"]} for row in rows]
    if not rows:
        return "no run of yours is alive; `bridge-agent history` lists those that ended"
    warnings = (printable(f"job {row['job']}: {row['warning']}") for row in rows if row["warning"])
    return "\n".join([table(_COLUMNS, shown), *warnings])


def _speed(row: Row) -> str | None:
    speed = row["steps_per_second"]
    return speed and (
        f"{speed:,.{(speed < 100) + (speed < 10)}f} steps/s" if speed >= 1 else f"{format_duration(1 / speed)} a step"
    )


def _lines(row: Row) -> Iterator[str]:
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
