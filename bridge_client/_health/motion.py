"""Tells a process that is busy from one that is stuck, by looking at it once a second from another thread."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import os
import re
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from bridge_client._health import source

# A loop that polls is now and then caught on another line, and a log grows by a few bytes.
_CHANGES = 3
_BYTES = 1 << 18
_CPU_SECONDS = 0.3
# Not a queue, on which a loop waits for a loader's worker that may be stuck.
_WAITS_FOR_A_CHILD = re.compile(r"/(subprocess|multiprocessing/(pool|popen_\w+))\.py$")
# Of Linux's `struct tcp_info`, in words of eight bytes: those sent and received are the last two.
_TCP_INFO_WORDS = 17
_LIBC = ctypes.CDLL(None)


class Motion:
    def __init__(self, looks: int) -> None:
        """It is judged by the last so many looks."""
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
        frames, threads = sys._current_frames(), [one for one in threading.enumerate() if not one.daemon]
        stacks = [_places(frames.get(thread.ident or 0)) for thread in threads]
        before, self._before = self._before, (now := (stacks, _bytes_moved(), _cpu_wanted(threads)))
        if before is not None:
            waits = _is_in_waitpid() or any(_WAITS_FOR_A_CHILD.search(name) for stack in stacks for name, _ in stack)
            # The main thread's time proves nothing: a wait for the GPU spins.
            computes = not threading.main_thread().is_alive() and stacks[1:] and now[2] - before[2] > _CPU_SECONDS
            moved = now[0] != before[0] or now[1] - before[1] > _BYTES
            self._changes.append(bool(moved or waits or computes))


def collectives() -> int:
    """How many this rank has begun. Of two ranks in the same step, the one with fewer keeps the other waiting."""
    with contextlib.suppress(Exception):
        return int(sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group())
    return 0


def _places(frame: Any) -> list[tuple[str, int]]:
    """Outermost first, and without our own polling for other ranks."""
    places = source.places(frame)[::-1] if frame else []
    ours = (at for at, (name, _) in enumerate(places) if name.endswith("bridge_client/_ranks/group.py"))
    waiting = any(one.f_code.co_name == "waiting" for one, _ in traceback.walk_stack(frame)) if frame else False
    return places[: next(ours, None)] if waiting else places


def _is_in_waitpid() -> bool:
    """As in `os.system`, which has no frame."""
    with contextlib.suppress(OSError):
        return Path("/proc/self/wchan").read_text() == "do_wait"
    return False


def _cpu_wanted(threads: list[threading.Thread]) -> float:
    """Seconds on a core, and in the queue for one: on a crowded node, a thread at work spends most of them there."""
    seconds = time.process_time()
    for thread in threads:
        with contextlib.suppress(OSError):
            seconds += int(Path(f"/proc/self/task/{thread.native_id}/schedstat").read_text().split()[1]) / 1e9
    return seconds


def _bytes_moved() -> int:
    with contextlib.suppress(OSError, ValueError):
        files = sum(map(int, Path("/proc/self/io").read_text().split()[1:4:2]))
        return files + sum(_tcp_bytes(int(name)) for name in os.listdir("/proc/self/fd"))
    return 0


def _tcp_bytes(descriptor: int) -> int:
    """`/proc/self/io` leaves them out. A `socket` object would change the descriptor's mode, or close it."""
    info, size = (ctypes.c_uint64 * _TCP_INFO_WORDS)(), ctypes.c_uint(8 * _TCP_INFO_WORDS)
    _LIBC.getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
    return int(sum(info[-2:]))
