"""Reads what the workload's processes show of themselves: their reports, and their loops' pace."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Callable, NamedTuple

from bridge_client._protocol import files
from bridge_client._protocol.files import HEAD_BYTES, Facts
from bridge_client._protocol.work import Work
from host_agent.core.events import Beat

_MOST_BYTES = 1 << 17
_READ_SECONDS, _REMOVE_SECONDS = 8.0, 1.0


class Report(NamedTuple):
    facts: Facts
    stacks: str


def read(folder: Path, seconds: float = _READ_SECONDS) -> list[Report]:
    """As many as the disk gives in that time."""
    found: list[Report] = []

    def work() -> None:
        for name in os.listdir(folder):
            with contextlib.suppress(OSError, ValueError, TypeError, AttributeError), open(folder / name, "rb") as file:
                fields = json.loads(file.read(HEAD_BYTES))
                facts = Facts(**{key: fields[key] for key in fields.keys() & Facts.__dataclass_fields__.keys()})
                found.append(Report(facts, os.fsdecode(file.read(_MOST_BYTES))))

    for_at_most(seconds, work)
    return sorted(found, key=lambda report: report.facts.rank)


def remove(folder: Path) -> None:
    for_at_most(_REMOVE_SECONDS, lambda: shutil.rmtree(folder))


def for_at_most(seconds: float, work: Callable[[], None]) -> None:
    """A stuck disk must not block a requeue."""

    def run() -> None:
        with contextlib.suppress(OSError):
            work()

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(seconds)


class Paces:
    def __init__(self, private: Path) -> None:
        self._private = private
        self._last: dict[str, bytes] = {}

    def news(self, claims: frozenset[str]) -> Iterator[Beat]:
        """Of these open loops. The files of those that have closed are removed."""
        for claim in self._last.keys() - claims:
            del self._last[claim]
            (self._private / files.heartbeat(claim)).unlink(missing_ok=True)
        for claim in claims:
            try:
                page = (self._private / files.heartbeat(claim)).read_bytes()[: files.HEARTBEAT.size]
            except OSError:
                page = b""
            if page != self._last.get(claim, b""):
                self._last[claim] = page
                # Where something has cleared /dev/shm, silence means nothing.
                _, work, step = (
                    files.HEARTBEAT.unpack(page) if len(page) == files.HEARTBEAT.size else (0, Work.DONE, -1)
                )
                yield Beat(claim, Work(work) if work in list(Work) else Work.DONE, None if step < 0 else step)
