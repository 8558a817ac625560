"""The ledger's files: JSON Lines, one file for each attempt, each with a single writer."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from host_agent import log
from host_agent.core import records as r
from host_agent.core.run import Attempt, Run
from host_agent.errors import AgentError

FORMAT = 1
DEFAULT_STATE_DIR = ".requeue-bridge"
_PATIENCE_SECONDS = 2.0
_FILE = re.compile(r"attempt-(\d+)\.jsonl")
_KINDS = (r.Start, r.Client, r.Training, r.Claim, r.Rival, r.Fit, r.Checkpoint, r.Batch, r.Stop, r.Request)
_TYPES: dict[str, type[r.Record]] = {kind.__name__.lower(): kind for kind in (*_KINDS, r.Decision, r.End)}
_ENUMS = {"outcome": r.Outcome, "counts": r.Progress}


def run_folder(state_dir: Path, run_id: str) -> Path:
    return state_dir / "runs" / run_id


def load(state_dir: Path, run_id: str) -> Run:
    try:
        return Run(run_id).after(_entries(run_folder(state_dir, run_id)))
    except (TypeError, ValueError) as error:
        folder = run_folder(state_dir, run_id)
        raise AgentError(f"{folder} has a damaged record ({error}); restore its file or delete the line") from None


def _entries(folder: Path) -> Iterator[Attempt | r.Record]:
    names = os.listdir(folder) if folder.is_dir() else []
    for number, name in sorted((int(match[1]), match[0]) for match in map(_FILE.fullmatch, names) if match):
        yield Attempt(number)
        try:
            yield from filter(None, map(decode, (folder / name).read_text("utf-8-sig", "replace").split("\n")))
        except AgentError as error:
            raise AgentError(f"{folder / name} {error}") from None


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


def written(ticket: Future[bool]) -> bool:
    """Whether a record reached the disk within a short wait."""
    return bool(wait([ticket], _PATIENCE_SECONDS).done) and ticket.result()


class Writer:
    """Writes in a thread of its own, so that a stuck or full disk never blocks the requeue."""

    def __init__(self, folder: Path, attempt: int) -> None:
        self._path = folder / f"attempt-{attempt:04}.jsonl"
        folder.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        self._thread = ThreadPoolExecutor(1)
        self._unwritten = b""
        self._failing = False

    def append(self, record: r.Record) -> None:
        self._thread.submit(self._write, f"{encode(record)}\n".encode())

    def sync(self) -> Future[bool]:
        """A ticket for all records so far; see `written`."""
        return self._thread.submit(self._write, b"")

    def _write(self, line: bytes) -> bool:
        # What a full disk refused stays in line, and is written once there is room.
        self._unwritten += line
        try:
            if self._unwritten or self._failing:
                while self._unwritten:
                    self._unwritten = self._unwritten[os.write(self._descriptor, self._unwritten) :]
                os.fsync(self._descriptor)
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.say(
                    f"warning: cannot write {self._path} ({error.strerror}); the job goes on; make room on that disk"
                )
            self._failing = True
        return not self._failing
