"""Reads the loops' heartbeats: how far each has got, and whether it is still there."""

from __future__ import annotations

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from bridge_client._protocol import files
from bridge_client._protocol.work import Work
from host_agent.core.events import Beat, LoopGone

# Where something has cleared /dev/shm, silence means nothing.
_UNWATCHED = files.HEARTBEAT.pack(0, Work.DONE, -1, False)


class Heartbeats:
    def __init__(self, private: Path) -> None:
        self._private = private
        self._last: dict[str, bytes] = {}

    def beats(self, claims: frozenset[str]) -> Iterator[Beat]:
        """Of these open loops. The files of those that have closed are removed."""
        for claim in self._last.keys() - claims:
            self._last[claim] = b""
            # The rank that torchrun starts in the place of a dead one has the same claim, and may hold the file by now.
            if self.gone(claim) or not self._path(claim).exists():
                del self._last[claim]
                self._path(claim).unlink(missing_ok=True)
        for claim in claims:
            try:
                page = self._path(claim).read_bytes()
            except OSError:
                page = b""
            # Its last byte tells how the loop has ended, which is no progress.
            if page[:-1] != self._last.get(claim, b"")[:-1]:
                self._last[claim] = page
                _, work, step, _ = _fields(page)
                yield Beat(claim, Work(work) if work in list(Work) else Work.DONE, None if step < 0 else step)

    def gone(self, claim: str) -> LoopGone | None:
        """A loop holds a lock on its file, which dies with it. A shell loop has no such file."""
        with contextlib.suppress(OSError), self._path(claim).open("r+b", 0) as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return LoopGone(claim, by_itself=_fields(file.read())[-1])
        return None

    def _path(self, claim: str) -> Path:
        return self._private / files.heartbeat(claim)


def _fields(page: bytes) -> tuple[int, int, int, bool]:
    return files.HEARTBEAT.unpack(page if len(page) == files.HEARTBEAT.size else _UNWATCHED)
