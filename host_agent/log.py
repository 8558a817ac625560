"""The agent's lines in the job's log."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor, wait
from typing import Callable, TypeVar

from bridge_client._protocol import text

T = TypeVar("T")
# The log is on a shared disk, and a stuck disk must not block a requeue.
_writer = ThreadPoolExecutor(1)
_PATIENCE_SECONDS = 2.0


def say(message: str) -> None:
    _writer.submit(text.say, message, "bridge-agent")


def flush() -> None:
    in_turn(int)


def in_turn(work: Callable[[], T]) -> T | None:
    """Work on the log's file, once the lines so far are in it. None where that fails, or is slow."""
    doing = _writer.submit(work)
    return doing.result() if wait([doing], _PATIENCE_SECONDS).done and not doing.exception() else None
