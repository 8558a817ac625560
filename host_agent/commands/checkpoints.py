"""`bridge-agent checkpoints`, and the choice that `resume --from` makes among them."""

from __future__ import annotations

import dataclasses
import json
import os
import time
from pathlib import Path

from bridge_client._protocol import checkpoints
from bridge_client._protocol.fingerprints import is_an_evaluation
from host_agent.commands import disk
from host_agent.commands.tables import Row, format_bytes, table
from host_agent.core import records
from host_agent.core.run import Run
from host_agent.errors import REFUSED, AgentError
from host_agent.ledger import own_files

_COLUMNS = ("stage", "step", "age_seconds", "size", "state", "path")
_NOT_FINITE = "its weights are not finite"


def listing(state_dir: Path, run: Run, as_json: bool) -> str:
    rows = [_row(run, key, one) for (_, key), one in _there(state_dir, run).items()]
    if as_json:
        return json.dumps(rows, indent=2)
    shown = [{**row, "size": row["size"] and format_bytes(row["size"]), "state": _state(row)} for row in rows]
    return table(_COLUMNS, shown) if rows else f"run {run.id} has no checkpoint that can be seen from here"


def chosen(state_dir: Path, run: Run, wanted: str) -> tuple[str, records.Checkpoint]:
    """By its path or its step, with its key. Of several at one step, the newest of the stage that saved last."""
    keys = {one: key for (_, key), one in _there(state_dir, run).items()}
    wanted, there, last = wanted.strip(), [*keys], run.last_checkpoint()
    if wanted.isdecimal() and len(wanted) < 19:
        found = [one for one in there if one.step == int(wanted) and not is_an_evaluation(one.stage)]
        found = [one for one in found if last and one.stage == last.stage] or found
    else:
        found = [one for one in there if _real(wanted) in (_real(one.path), _real(f"{one.path}/checkpoint-{one.step}"))]
    look = f"`bridge-agent checkpoints {run.id}` lists them"
    if not found:
        raise AgentError(f"run {run.id} has no checkpoint with the step or the path {wanted[:200]}; {look}", REFUSED)
    if len({one.stage for one in found}) > 1:
        raise AgentError(f"several stages have a checkpoint of step {wanted}, so give a path; {look}", REFUSED)
    problems = [(one, _problem(one)) for one in reversed(found)]
    one, problem = min(problems, key=lambda pair: bool(pair[1]))
    if problem:
        raise AgentError(f"cannot go on from {one.path}: {problem}; choose another, as {look}", REFUSED)
    return keys[one], one


def _there(state_dir: Path, run: Run) -> dict[tuple[str, str], records.Checkpoint]:
    """By stage and key, oldest first. Most in the ledger were pruned. A program's own is given where it is whole."""
    known = (one for stage in run.stages.values() for one in (*stage.abandoned.values(), *stage.checkpoints.values()))
    copies = own_files.Copies(state_dir, run)
    found: dict[tuple[str, str], records.Checkpoint] = {}
    for one in sorted(known, key=lambda one: one.time):
        if isinstance(one, records.OwnSave):
            if path := copies.locate(one):
                found[one.stage, one.key] = dataclasses.replace(one, path=path)
        elif checkpoints.is_url(one.path) or os.path.exists(one.path):
            found[one.stage, one.key] = one
    return found


def _real(path: str) -> str:
    return path.rstrip("/") if checkpoints.is_url(path) else os.path.realpath(checkpoints.locate(path))


def _problem(one: records.Checkpoint) -> str | None:
    """It is read whole, as a resume would. A login node may lack the library and the keys for a URL."""
    if one.diverged or checkpoints.is_url(one.path) or isinstance(one, records.OwnSave):
        return _NOT_FINITE if one.diverged else None
    return checkpoints.damage(checkpoints.Checkpoint(one.path, fingerprint=one.fingerprint))


def _row(run: Run, key: str, one: records.Checkpoint) -> Row:
    problem, is_url = _problem(one), checkpoints.is_url(one.path)
    return {
        "stage": one.stage or "main",
        "step": one.step,
        "age_seconds": max(0, round(time.time() - one.taken_at)),
        "size": None if is_url else disk.size(Path(one.path)),
        "sound": None if is_url and not problem else not problem,
        "problem": problem,
        "final": one.final,
        "abandoned": key in run.stage(one.stage).abandoned,
        "path": one.path,
    }


def _state(row: Row) -> str:
    state = row["problem"] or ("sound" if row["sound"] else "not read")
    return str(state + ", final" * row["final"] + ", gone back from" * row["abandoned"])
