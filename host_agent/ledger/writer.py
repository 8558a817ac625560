"""Writes one attempt's records, and puts the run's files back if the state folder is deleted meanwhile."""

from __future__ import annotations

import contextlib
import itertools
import os
import zlib
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Callable

from bridge_client._protocol import privacy
from host_agent import log
from host_agent.core.records import Record
from host_agent.ledger import jsonl, places

_PATIENCE_SECONDS = 2.0
_MOST_SMALL_FILES = 1000


def written(ticket: Future[bool]) -> bool:
    """Whether a record reached the disk within a short wait."""
    return bool(wait([ticket], _PATIENCE_SECONDS).done) and ticket.result()


class Writer:
    """Writes in a thread of its own, so that a stuck or full disk never blocks the requeue.

    `path` is the attempt's file, and `marker` leads the job to its run. `repair` makes what else the workload needs.
    """

    def __init__(self, path: Path, marker: Path, repair: Callable[[], object]) -> None:
        self._path, self._marker, self._repair = path, marker, repair
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._thread = ThreadPoolExecutor(1)
        self._unwritten = b""
        self._failing = False
        # Compressed: the other files, and all of this one.
        self._copies: dict[Path, bytes] = {}
        self._packer, self._packed = zlib.compressobj(1), bytearray()

    def append(self, record: Record) -> None:
        self._thread.submit(self._write, f"{jsonl.encode(record)}\n".encode())

    def sync(self) -> Future[bool]:
        """A ticket for all records so far; see `written`."""
        return self._thread.submit(self._write, b"")

    def remember_the_run(self) -> None:
        earlier = (path for _, path in jsonl.attempt_files(self._path.parent) if path != self._path)
        self._thread.submit(self._remember, itertools.chain([self._marker], earlier))

    def remember(self, small_files: Iterable[Path]) -> None:
        self._thread.submit(self._remember, itertools.islice(small_files, _MOST_SMALL_FILES))

    def close(self) -> None:
        self._thread.submit(lambda: os.close(self._descriptor))
        self._thread.shutdown(wait=False)

    def _remember(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with contextlib.suppress(OSError):
                self._copies[path] = zlib.compress(path.read_bytes(), 1)

    def _write(self, line: bytes) -> bool:
        # What a full disk refused stays in line, and is written once there is room.
        self._unwritten += line
        self._packed += self._packer.compress(line)
        try:
            if not (os.path.exists(self._path) and os.path.exists(self._marker)):
                self._restore()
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

    def _restore(self) -> None:
        state_dir = self._path.parents[2]
        for path, packed in self._copies.items():
            places.make(state_dir, path.parent)
            with contextlib.suppress(FileExistsError), open(path, "xb", opener=privacy.opener) as file:
                file.write(zlib.decompress(packed))
        if not os.path.exists(self._path):
            places.make(state_dir, self._path.parent)
            deleted, self._descriptor = self._descriptor, privacy.opener(str(self._path), os.O_WRONLY | os.O_CREAT)
            self._unwritten = zlib.decompress(self._packed + self._packer.copy().flush())
            log.say(
                f"warning: {self._path.parent} was deleted in mid-run; the agent has written it again, but not its "
                "checkpoints. Give --state-dir a folder that nothing clears"
            )
            with contextlib.suppress(OSError):
                os.close(deleted)
            self._repair()
