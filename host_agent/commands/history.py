"""`bridge-agent history`: the ledger as tables, or as JSON."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from bridge_client._protocol.fingerprints import is_an_evaluation
from bridge_client._protocol.text import printable
from host_agent import ledger
from host_agent.commands import disk, goodput
from host_agent.commands.goodput import Use
from host_agent.commands.tables import Row, format_bytes, table
from host_agent.core.records import Failure
from host_agent.core.run import Attempt, Run
from host_agent.errors import AgentError
from host_agent.ledger import logs, own_files
from host_agent.ledger.jsonl import entries, load
from host_agent.ledger.places import run_folder
from host_agent.settings import format_duration

_NAMED_STAGES = 10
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


def of_runs(runs: Iterable[tuple[Path, str]], as_json: bool) -> str:
    rows = []
    for folder, name in runs:
        try:
            rows.append(summary(load(folder, name)))
        except (AgentError, OSError) as error:
            rows.append({**summary(Run(name)), "attempts": None, "state": "unreadable", "why": str(error)})
    rows.sort(key=lambda row: (row["started"] or "", row["run"]))
    notes = [printable(row["why"]) for row in rows if row["state"] == "unreadable"]
    return json.dumps(rows, indent=2) if as_json else "\n".join([table(_RUN_COLUMNS, rows), *notes])


def of_run(state_dir: Path, run_id: str, as_json: bool) -> str:
    first, second = itertools.tee(entries(run_folder(state_dir, run_id)))
    run = load(state_dir, run_id, first)
    whole = {**summary(run), "attempts": attempts(run), **_results(state_dir, run, goodput.of(state_dir, run, second))}
    if as_json:
        return json.dumps(whole, indent=2)
    lines = [f"run {run.id}: {whole['state']}" + (f" ({whole['why']})" if whole["why"] else "")]
    lines.append(f"checkpoint: {whole['checkpoint'] or 'none'}")
    tables = [table(_ATTEMPT_COLUMNS, whole["attempts"])]
    if failures := [{**one, "attempt": row["attempt"]} for row in whole["attempts"] for one in row["failures"]]:
        tables += ["", table(_FAILURE_COLUMNS, failures)]
    return "\n".join([*map(printable, lines), "", *tables, "", *map(printable, _closing_lines(whole))])


def _results(state_dir: Path, run: Run, spent: dict[goodput.Use, float]) -> Row:
    last = run.last_checkpoint()
    stages = [
        {"stage": name or "main", "final_model": one.newest.path if run.is_finished(name) and one.newest else None}
        | {"best_checkpoint": one.best or None}
        for name, one in run.stages.items()
        if (run.is_finished(name) or one.best) and not is_an_evaluation(name)
    ]
    return {
        "checkpoint": last and own_files.shown(state_dir, run, last),
        "goodput": goodput.share(spent),
        "seconds": {use.name.lower(): round(seconds, 3) for use, seconds in spent.items()},
        "disk_bytes": sum(map(disk.size, disk.checkpoint_folders(state_dir, run))),
        "final_model": last.path if last and last.final else None,
        "best_checkpoint": (last and run.stage(last.stage).best) or None,
        "stages": stages,
        "saves_by_itself": bool(run.own_saves),
    }


def _closing_lines(whole: Row) -> Iterator[str]:
    spent = {use: seconds for use in Use if (seconds := whole["seconds"][use.name.lower()]) >= 0.05}
    total = sum(seconds for use, seconds in spent.items() if use is not Use.IDLE)
    if whole["goodput"] is None:
        yield "goodput: not known, since no loop has told of any training"
    else:
        yield f"goodput: {whole['goodput']:.0%} of {format_duration(total)} went into training that was kept"
    for use, seconds in spent.items():
        yield f"  {format_duration(seconds):>10}  {'' if use is Use.IDLE else f'{seconds / total:.0%}':>4}  {use.value}"
    yield f"disk in use: {format_bytes(whole['disk_bytes'])}, besides the script's own files"
    if len(stages := whole["stages"]) > _NAMED_STAGES:
        yield f"{len(stages) - _NAMED_STAGES} earlier stages are left out here; --json has all"
    if whole["saves_by_itself"] and not stages:
        return
    for key, absent in (("final_model", "none"), ("best_checkpoint", "none known")):
        name, known = key.replace("_", " "), [one for one in stages[-_NAMED_STAGES:] if one[key]]
        for one in known:
            there = "://" in one[key] or os.path.exists(one[key])
            where = f" of {one['stage']}" * (len(stages) > 1 or not whole[key])
            yield f"{name}{where}{'' if there else ' (not found from here)'}: {one[key]}"
        if not known:
            yield f"{name}: {absent}"


def summary(run: Run) -> Row:
    first, last = (run.attempts[0], run.attempts[-1]) if run.attempts else (Attempt(0),) * 2
    checkpoint, ending = run.last_checkpoint(), last.end or last.decision
    return {
        "run": run.id,
        "name": last.start and last.start.name,
        "job": last.job or None,
        "started": first.start and first.start.time,
        "attempts": sum(one.launch == 1 for one in run.attempts),
        "step": checkpoint and checkpoint.step,
        "checkpoint": checkpoint and checkpoint.path,
        "state": last.outcome.value if last.outcome else "running or killed",
        "why": ending and ending.why,
    }


def attempts(run: Run) -> list[Row]:
    rows, whole = [], run.whole_attempts()
    for attempt, following in zip(whole, [*whole[1:], None]):
        checkpoint, ending = attempt.checkpoint, attempt.end or attempt.decision
        rows.append(
            {
                "attempt": attempt.number,
                "job": attempt.job or None,
                "started": attempt.start and attempt.start.time,
                "ended": ending and ending.time,
                "stopped_by": attempt.stop and attempt.stop.reason,
                "first_step": next((training.step for training in attempt.training.values()), None),
                "last_step": checkpoint and checkpoint.step,
                "checkpoint": checkpoint and checkpoint.path,
                "save_seconds": checkpoint and checkpoint.save_seconds,
                "lost_seconds": following and _lost(attempt, following),
                "outcome": ending.outcome.value if ending else "killed" if following else "running or killed",
                "status": attempt.end and attempt.end.status,
                "log": logs.where(attempt),
                "launches": attempt.launch,
                "failures": list(map(_failure, attempt.failures)),
            }
        )
    return rows


def _failure(one: Failure) -> Row:
    where = {"rank": one.rank, "node": one.node or None, "step": one.step}
    return {"failed": one.time, "fault": one.fault.value, **where, "error": one.text}


def _lost(attempt: Attempt, following: Attempt) -> float | None:
    """From the last step that was kept until the next attempt trains, but for the time that the run had ended."""
    began, resumed = (next(iter(one.training.values()), one.start) for one in (attempt, following))
    if not ((kept := attempt.checkpoint or began) and resumed):
        return None
    lost = ledger.seconds(vars(resumed)) - ledger.seconds(vars(kept)) + (vars(kept).get("save_seconds") or 0)
    if attempt.end and attempt.end.final and following.start:
        lost -= ledger.seconds(vars(following.start)) - ledger.seconds(vars(attempt.decision or attempt.end))
    return round(float(lost), 3)
