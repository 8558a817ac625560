"""The ledger's files: JSON Lines, one file for each attempt, each with a single writer."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from host_agent import log
from host_agent.errors import AgentError

FORMAT = 1
DEFAULT_STATE_DIR = ".requeue-bridge"
_PATIENCE_SECONDS = 2.0
_FILE = re.compile(r"attempt-(\d+)\.jsonl")

Record = dict[str, Any]


def run_folder(state_dir: Path, run_id: str) -> Path:
    return state_dir / "runs" / run_id


def read(folder: Path) -> Iterator[tuple[int, list[Record]]]:
    """Each attempt's number and records, in order."""
    names = os.listdir(folder) if folder.is_dir() else []
    for number, name in sorted((int(match[1]), match[0]) for match in map(_FILE.fullmatch, names) if match):
        yield number, list(_parse(folder / name))


def _parse(path: Path) -> Iterator[Record]:
    for line in path.read_text("utf-8-sig", "replace").split("\n"):
        try:
            record = json.loads(line)
        except ValueError:
            continue  # torn by a kill or a full disk
        if not (isinstance(record, dict) and isinstance(record.get("v"), int) and "type" in record):
            continue
        if record["v"] > FORMAT:
            raise AgentError(
                f"{path} has format {record['v']}, which is newer than this program; upgrade requeue-bridge"
            )
        yield record


def seconds(record: Record) -> float:
    return datetime.fromisoformat(record["time"].replace("Z", "+00:00")).timestamp()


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

    def append(self, kind: str, **fields: Any) -> Record:
        now = datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        record = {"v": FORMAT, "type": kind, "time": now, **fields}
        self._thread.submit(self._write, json.dumps(record).encode() + b"\n")
        return record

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
