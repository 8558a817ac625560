"""Tells a process that is busy from one that is stuck, by looking at it once a second from another thread."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import os
import re
import socket
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from bridge_client._health import kernel, source
from bridge_client._health.children import Children

# A loop that polls is now and then caught on another line, and a log grows by a few bytes.
_CHANGES = 3
_BYTES = 1 << 18
_CPU_SECONDS = 0.3
# Not a queue, on which a loop waits for a loader's worker that may be stuck.
_WAITS_FOR_A_CHILD = re.compile(r"/(subprocess|multiprocessing/(pool|popen_\w+))\.py$")
_GROUP, _GROUP_WAITS = "bridge_client/_ranks/group.py", ("_await_all", "_answer", "meet", "any_rank")
# Of Linux's `struct tcp_info`, in words of eight bytes: those sent and received are the last two.
_TCP_INFO_WORDS = 17
_LIBC = ctypes.CDLL(None)


class Motion:
    def __init__(self, looks: int, children: Children | None = None) -> None:
        """It is judged by the last so many looks. Without `children` to look at, any wait for one counts as work."""
        self._children = children
        looks = max(looks, _CHANGES)
        self._changes: collections.deque[bool] = collections.deque(maxlen=looks)
        # Work comes in bursts, so even a short limit must allow for still seconds.
        self._needed = min(_CHANGES, looks // 2)
        self._before: tuple[object, int, float] | None = None

    @property
    def is_moving(self) -> bool:
        return sum(self._changes) >= self._needed

    @property
    def has_just_moved(self) -> bool:
        return bool(self._changes) and self._changes[-1]

    def look(self) -> None:
        frames, threads = source.of_other_threads(), [one for one in threading.enumerate() if not one.daemon]
        stacks = [_places(frames.get(thread.ident or 0)) for thread in threads]
        before, self._before = self._before, (now := (stacks, bytes_moved(), _cpu_wanted(threads)))
        if before is not None:
            # The innermost calls only: a fork has those of `multiprocessing` below its own.
            calls = (name for stack in stacks for name, _ in stack[-3:])
            waits = _is_in_waitpid(threads) or any(map(_WAITS_FOR_A_CHILD.search, calls))
            waits = self._children.are_at_work(waits) if self._children else waits
            # The main thread's time proves nothing: a wait for the GPU spins.
            computes = python_is_exiting() and stacks[1:] and now[2] - before[2] > _CPU_SECONDS
            moved = now[0] != before[0] or now[1] - before[1] > _BYTES
            self._changes.append(bool(moved or waits or computes))


def python_is_exiting() -> bool:
    """The main thread still seems alive while it waits for an executor's workers."""
    return bool(getattr(threading, "_SHUTTING_DOWN", False))


def is_in_our_exchange(frame: Any) -> bool:
    """Whether it polls for other ranks."""
    calls = (one.f_code for one, _ in traceback.walk_stack(frame)) if frame else ()
    return any(code.co_filename.endswith(_GROUP) and code.co_name in _GROUP_WAITS for code in calls)


def _places(frame: Any) -> list[tuple[str, int]]:
    """Outermost first, and without our own polling for other ranks."""
    places = source.places(frame)[::-1] if frame else []
    ours = (at for at, (name, _) in enumerate(places) if name.endswith(_GROUP))
    return places[: next(ours, None)] if is_in_our_exchange(frame) else places


def _is_in_waitpid(threads: list[threading.Thread]) -> bool:
    """As in `os.system`, which has no frame."""
    with contextlib.suppress(OSError):
        return any(Path(f"/proc/self/task/{kernel.id_of(one)}/wchan").read_text() == "do_wait" for one in threads)
    return False


def _cpu_wanted(threads: list[threading.Thread]) -> float:
    return time.process_time() + sum(kernel.schedule(os.getpid(), kernel.id_of(one))[1] for one in threads)


def bytes_moved() -> int:
    with contextlib.suppress(OSError, ValueError):
        return sum(kernel.own_io()) + sum(_tcp_bytes(int(name)) for name in os.listdir("/proc/self/fd"))
    return 0


def _tcp_bytes(descriptor: int) -> int:
    """`/proc/self/io` leaves them out. A `socket` object would change the descriptor's mode, or close it."""
    info, size = (ctypes.c_uint64 * _TCP_INFO_WORDS)(), ctypes.c_uint(8 * _TCP_INFO_WORDS)
    _LIBC.getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
    return int(sum(info[-2:]))
