"""Reads the reports of the workload's processes, from a shared disk that may be stuck."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import threading
from pathlib import Path
from typing import Callable, NamedTuple

from bridge_client._protocol.files import JSON_BYTES, UNCAUGHT, ExitRecord, Sample, Uncaught

_MOST_BYTES = 1 << 17
_READ_SECONDS, _REMOVE_SECONDS = 8.0, 1.0


class Report(NamedTuple):
    record: ExitRecord
    sample: Sample
    stacks: str


def read(folder: Path, seconds: float = _READ_SECONDS) -> list[Report]:
    """As many as the disk gives in that time."""
    found: list[Report] = []

    def work() -> None:
        for name in os.listdir(folder):
            with contextlib.suppress(OSError, ValueError, TypeError), open(folder / name, "rb") as file:
                record, sample = json.loads(file.read(JSON_BYTES))
                found.append(Report(ExitRecord(**record), Sample(**sample), os.fsdecode(file.read(_MOST_BYTES))))

    for_at_most(seconds, work)
    return sorted(found, key=lambda report: report.record.rank)


def uncaught(folder: Path, seconds: float) -> list[Uncaught]:
    found: list[Uncaught] = []

    def work() -> None:
        for path in (folder / UNCAUGHT).iterdir():
            with contextlib.suppress(OSError, ValueError, TypeError), open(path, "rb") as file:
                found.append(Uncaught(**json.loads(file.read(_MOST_BYTES))))

    for_at_most(seconds, work)
    return list(found)


def remove(folder: Path) -> None:
    for_at_most(_REMOVE_SECONDS, lambda: shutil.rmtree(folder))


def for_at_most(seconds: float, work: Callable[[], None]) -> None:
    """A stuck disk must not block a requeue."""

    def run() -> None:
        with contextlib.suppress(OSError):
            work()

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(seconds)
