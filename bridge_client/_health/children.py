"""Tells whether the processes that this one has started are at work, by looking at them once a second."""

from __future__ import annotations

import contextlib
import multiprocessing.process
import os
import signal
from typing import Any

from bridge_client._health import kernel

_CPU_SECONDS = 0.05
# More than a small program reads as it starts, as `sleep` does in a shell's loop.
_READ_BYTES = 1 << 16
# More than the log or the keep-alives of a service that nothing waits for.
_WRITTEN_BYTES = 256


class Children:
    def __init__(self, patience: float = 0.0, only_awaited: bool = False) -> None:
        """One that the process waits for may be idle for so many looks, as between two tries of an upload."""
        self._patience, self._only_awaited = patience, only_awaited
        self._idle_looks = 0
        self._are_awaited = False
        self._before: kernel.Usage | None = None

    def are_at_work(self, are_awaited: bool = False) -> bool:
        pids = kernel.descendants(os.getpid())
        before, self._before, self._are_awaited = self._before, (now := kernel.usage(pids)), are_awaited
        # A sum that falls has lost a process or a connection.
        seconds, read, written = (abs(one - other) for one, other in zip(now, before or now))
        will_be_awaited = are_awaited or any(not one.daemon for one in _of_multiprocessing())
        moved = seconds > _CPU_SECONDS or read > _READ_BYTES or written > (0 if will_be_awaited else _WRITTEN_BYTES)
        moved = moved or any(kernel.state(pid, thread) == "D" for pid in pids for thread in kernel.threads(pid))
        self._idle_looks = 0 if moved else self._idle_looks + 1
        if are_awaited or (will_be_awaited and not self._only_awaited):
            return moved or self._idle_looks < self._patience or not kernel.LISTS_CHILDREN
        return moved and not self._only_awaited

    def end(self) -> None:
        """Those that would not have outlived this process. They may hold a pipe that the batch script waits for."""
        living = kernel.descendants(os.getpid())
        joined = [one.pid for one in _of_multiprocessing() if one.pid in living]
        theirs = [one for child in joined for one in (child, *kernel.descendants(child))]
        for pid in living if self._are_awaited else theirs:
            with contextlib.suppress(OSError):
                if os.getsid(pid) == os.getsid(0):
                    os.kill(pid, signal.SIGKILL)


def _of_multiprocessing() -> list[Any]:
    """`active_children` would reap them, and so take a status from the thread that waits for it."""
    return list(getattr(multiprocessing.process, "_children", ()))
