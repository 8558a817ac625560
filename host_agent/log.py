"""The agent's lines in the job's log, and keeping that log when Slurm would truncate it."""

from __future__ import annotations

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor, wait

from bridge_client import text

# The log is on a shared disk, and a stuck disk must not block a requeue.
_writer = ThreadPoolExecutor(1)
_PATIENCE_SECONDS = 2.0
_TAIL_BYTES = 1 << 20


def say(message: str) -> None:
    _writer.submit(text.say, message, "bridge-agent")


def flush() -> None:
    wait([_writer.submit(int)], _PATIENCE_SECONDS)


def output_files() -> list[str]:
    """The files that standard output and standard error go to."""
    paths = [os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in (1, 2)]
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path)]


def length() -> int:
    return os.fstat(2).st_size


def tail(since: int) -> str:
    """The end of what standard error got after `length` was `since`. Empty unless that is a file."""
    reading = _writer.submit(_tail, since)
    return reading.result() if wait([reading], _PATIENCE_SECONDS).done and not reading.exception() else ""


def move(moves: dict[str, str]) -> None:
    """A rename takes no time or space at any size, and late lines follow the file."""
    for source, target in moves.items():
        _writer.submit(_move, source, target)
    flush()


def point_to(moves: dict[str, str]) -> None:
    """Leave a line where a log was moved from."""
    for source, target in moves.items():
        _writer.submit(_point, source, target)
    flush()


def _tail(since: int) -> str:
    if not os.path.isfile("/proc/self/fd/2"):
        return ""
    with open("/proc/self/fd/2", "rb") as file:
        file.seek(max(since, length() - _TAIL_BYTES))
        return os.fsdecode(file.read(_TAIL_BYTES))


def _point(source: str, target: str) -> None:
    with contextlib.suppress(OSError), open(source, "x") as file:
        print(f"bridge-agent: the last attempt's output is in {text.printable(target)}", file=file)


def _move(source: str, target: str) -> None:
    with contextlib.suppress(OSError):
        if not os.path.lexists(target):
            os.rename(source, target)
