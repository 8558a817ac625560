"""The ledger's files: JSON Lines, one file for each attempt, each with a single writer."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from host_agent.core import records as r
from host_agent.core.run import Attempt, Run
from host_agent.errors import AgentError
from host_agent.ledger.places import run_folder

FORMAT = 1
_FILE = re.compile(r"attempt-(\d+)\.jsonl")
_OF_LOOPS = (r.Client, r.Training, r.Done, r.Claim, r.Rival, r.Fit, r.Checkpoint, r.Batch, r.Best, r.Request)
_OF_THE_AGENT = (r.Start, r.OwnSave, r.Stop, r.Rewind, r.Unsaved, r.Failure, r.Relaunch, r.Decision, r.End)
_TYPES: dict[str, type[r.Record]] = {kind.__name__.lower(): kind for kind in (*_OF_LOOPS, *_OF_THE_AGENT, r.Once)}
_ENUMS = {"outcome": r.Outcome, "counts": r.Progress, "fault": r.Fault}


def attempt_file(folder: Path, number: int) -> Path:
    return folder / f"attempt-{number:04}.jsonl"


def attempt_files(folder: Path) -> list[tuple[int, Path]]:
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted((int(match[1]), folder / match[0]) for match in map(_FILE.fullmatch, names) if match)


def load(state_dir: Path, run_id: str, read: Iterable[Attempt | r.Record] | None = None) -> Run:
    """`read` are its `entries`, where the caller needs them too."""
    try:
        return Run(run_id).after(read or entries(run_folder(state_dir, run_id)))
    except (TypeError, ValueError) as error:
        folder = run_folder(state_dir, run_id)
        raise AgentError(f"{folder} has a damaged record ({error}); restore its file or delete the line") from None


def entries(folder: Path) -> Iterator[Attempt | r.Record]:
    for number, path in attempt_files(folder):
        yield Attempt(number)
        try:
            yield from filter(None, map(decode, path.read_text("utf-8-sig", "replace").split("\n")))
        except AgentError as error:
            raise AgentError(f"{path} {error}") from None


def append(path: Path, record: r.Record) -> None:
    """To an attempt whose agent is gone, and may have left a torn line."""
    with open(path, "a+b") as file:
        file.seek(max(0, file.tell() - 1))
        file.write(b"\n" * (file.read(1) not in b"\n") + f"{encode(record)}\n".encode())
        file.flush()
        os.fsync(file.fileno())


def encode(record: r.Record) -> str:
    kind, fields = "decision" if isinstance(record, r.Successor) else type(record).__name__.lower(), vars(record)
    if isinstance(record, r.Checkpoint):
        # As in the protocol, only what is set.
        fields = {one.name: fields[one.name] for one in dataclasses.fields(record) if fields[one.name] != one.default}
    return json.dumps({"v": FORMAT, "type": kind, **fields}, default=lambda member: member.value)


def decode(line: str) -> r.Record | None:
    """None for a line that a kill or a full disk has torn, or whose type is unknown. Unknown fields are dropped."""
    try:
        found: Any = json.loads(line)
    except ValueError:
        return None
    if not (isinstance(found, dict) and isinstance(found.get("v"), int) and isinstance(found.get("type"), str)):
        return None
    if found["v"] > FORMAT:
        raise AgentError(f"has format {found['v']}, which is newer than this program; upgrade requeue-bridge")
    kind = r.Successor if found["type"] == "decision" and "follow_up" in found else _TYPES.get(found["type"])
    if kind is None:
        return None
    known = found.keys() & kind.__dataclass_fields__.keys()
    return kind(**{name: _ENUMS[name](found[name]) if name in _ENUMS else found[name] for name in known})
