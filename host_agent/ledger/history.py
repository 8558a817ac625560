"""`bridge-agent history`: the ledger as tables, or as JSON."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, Callable

from bridge_client.text import printable
from host_agent import ledger
from host_agent.core.records import Failure
from host_agent.core.run import Attempt, Run
from host_agent.errors import AgentError
from host_agent.ledger import identity, places
from host_agent.ledger.store import attempt_files, load
from host_agent.settings import spell

Row = dict[str, Any]
_RUN_COLUMNS = ("run", "name", "job", "started", "attempts", "step", "state")
_ATTEMPT_COLUMNS = (
    "attempt",
    "job",
    "started",
    "ended",
    "stopped_by",
    "first_step",
    "last_step",
    "save_seconds",
    "lost_seconds",
    "outcome",
    "log",
)
_FAILURE_COLUMNS = ("attempt", "failed", "rank", "node", "step", "error")


def show(state_dir: Path, wanted: str | None, as_json: bool) -> str:
    folders = [folder for folder in (*places.stand_ins(state_dir), state_dir) if os.path.isdir(folder / "runs")]
    if not folders:
        raise AgentError(f"{state_dir} holds no runs; go to the job's working directory, or give --state-dir", 1)
    if wanted is None:
        return _list(((folder, name) for folder in folders for name in _names(folder)), as_json)
    named = (folder for folder in folders if wanted.strip(".") and os.path.isdir(places.run_folder(folder, wanted)))
    if folder := next(named, None):
        return _one(load(folder, wanted), as_json)
    # The markers may have been deleted, and then each attempt's first line must be read.
    found = _of_job(folders, wanted, identity.marked_runs) or _of_job(folders, wanted, lambda folder, _: _names(folder))
    if not found:
        raise AgentError(f"{state_dir} has no run or job {wanted}; `bridge-agent history` lists them", 1)
    # Slurm reuses its ids.
    _, job, folder, name = max(found)
    return _one(load(folder, name), as_json) if job == wanted else _list({one[2:] for one in found}, as_json)


def _names(state_dir: Path) -> list[str]:
    return [entry.name for entry in os.scandir(state_dir / "runs") if entry.is_dir()]


def _of_job(
    folders: list[Path], wanted: str, candidates: Callable[[Path, str], Iterable[str]]
) -> list[tuple[str, str, Path, str]]:
    """The time, job, state folder and run of each start of this job, or of a task of this array."""
    found = []
    for folder in folders:
        for name in set(candidates(folder, wanted)):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                for _, path in attempt_files(places.run_folder(folder, name)):
                    with open(path, "rb") as file:
                        line = file.readline()
                    if wanted.encode() in line and f"{(start := json.loads(line))['job']}_".startswith(f"{wanted}_"):
                        found.append((start["time"], start["job"], folder, name))
    return found


def _list(runs: Iterable[tuple[Path, str]], as_json: bool) -> str:
    rows = []
    for folder, name in runs:
        try:
            rows.append(summary(load(folder, name)))
        except (AgentError, OSError) as error:
            rows.append({**summary(Run(name)), "attempts": None, "state": "unreadable", "why": str(error)})
    rows.sort(key=lambda row: (row["started"] or "", row["run"]))
    notes = [printable(row["why"]) for row in rows if row["state"] == "unreadable"]
    return json.dumps(rows, indent=2) if as_json else "\n".join([_table(_RUN_COLUMNS, rows), *notes])


def _one(run: Run, as_json: bool) -> str:
    whole = {**summary(run), "attempts": attempts(run)}
    if as_json:
        return json.dumps(whole, indent=2)
    lines = [f"run {run.id}: {whole['state']}" + (f" ({whole['why']})" if whole["why"] else "")]
    lines.append(f"checkpoint: {whole['checkpoint'] or 'none'}")
    tables = [_table(_ATTEMPT_COLUMNS, whole["attempts"])]
    if failures := [{**one, "attempt": row["attempt"]} for row in whole["attempts"] for one in row["failures"]]:
        tables += ["", _table(_FAILURE_COLUMNS, failures)]
    return "\n".join([*map(printable, lines), "", *tables])


def summary(run: Run) -> Row:
    first, last = (run.attempts[0], run.attempts[-1]) if run.attempts else (Attempt(0),) * 2
    checkpoint, last_word = run.last_checkpoint(), last.end or last.decision
    return {
        "run": run.id,
        "name": last.start and last.start.name,
        "job": last.job or None,
        "started": first.start and first.start.time,
        "attempts": sum(one.launch == 1 for one in run.attempts),
        "step": checkpoint and checkpoint.step,
        "checkpoint": checkpoint and checkpoint.path,
        "state": last.outcome.value if last.outcome else "running or killed",
        "why": last_word and last_word.why,
    }


def attempts(run: Run) -> list[Row]:
    rows, whole = [], run.whole_attempts()
    for attempt, following in zip(whole, [*whole[1:], None]):
        checkpoint, last_word = attempt.checkpoint, attempt.end or attempt.decision
        path, kept = next(iter(attempt.start.logs.items() if attempt.start else []), (None, None))
        rows.append(
            {
                "attempt": attempt.number,
                "job": attempt.job or None,
                "started": attempt.start and attempt.start.time,
                "ended": last_word and last_word.time,
                "stopped_by": attempt.stop and attempt.stop.reason,
                "first_step": next((training.step for training in attempt.training.values()), None),
                "last_step": checkpoint and checkpoint.step,
                "checkpoint": checkpoint and checkpoint.path,
                "save_seconds": checkpoint and checkpoint.save_seconds,
                "lost_seconds": following and _lost(attempt, following),
                "outcome": last_word.outcome.value if last_word else "killed" if following else "running or killed",
                "status": attempt.end and attempt.end.status,
                "log": kept if kept and os.path.exists(kept) else path,
                "launches": attempt.launch,
                "failures": list(map(_failure, attempt.failures)),
            }
        )
    return rows


def _failure(one: Failure) -> Row:
    where = {"rank": one.rank, "node": one.node or None, "step": one.step}
    return {"failed": one.time, "fault": one.fault.value, **where, "error": one.text}


def _lost(attempt: Attempt, following: Attempt) -> float | None:
    """From the last step that was kept until the next attempt trains."""
    began, resumed = (next(iter(one.training.values()), one.start) for one in (attempt, following))
    if not ((kept := attempt.checkpoint or began) and resumed):
        return None
    return round(ledger.seconds(vars(resumed)) - ledger.seconds(vars(kept)) + (vars(kept).get("save_seconds") or 0), 3)


def _table(columns: tuple[str, ...], rows: list[Row]) -> str:
    cells = [[name.removesuffix("_seconds").replace("_", " ").upper() for name in columns]]
    cells += [[_cell(name, row[name]) for name in columns] for row in rows]
    widths = [max(len(line[at]) for line in cells) for at in range(len(columns))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _cell(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if name in ("started", "ended", "failed"):
        return datetime.fromtimestamp(ledger.seconds({"time": value})).strftime("%Y-%m-%d %H:%M:%S")
    return spell(value) if name.endswith("_seconds") else printable(value)
