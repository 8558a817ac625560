"""Tells a process that is busy from one that is stuck, by looking at it once a second from another thread."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

# A loop that polls is now and then caught on another line, and a log grows by a few bytes.
_CHANGES = 3
_BYTES = 1 << 18
_CPU_SECONDS = 0.3


class Motion:
    def __init__(self, looks: int) -> None:
        """It is judged by the last so many looks."""
        self._changes: collections.deque[bool] = collections.deque(maxlen=max(looks, _CHANGES))
        self._before: tuple[object, int, float] | None = None

    @property
    def is_moving(self) -> bool:
        return sum(self._changes) >= _CHANGES

    def look(self, *, waiting_counts: bool) -> None:
        """With `waiting_counts`, so does the work of a child that it waits for, or of another thread."""
        frames, threads = sys._current_frames(), [one for one in threading.enumerate() if not one.daemon]
        stacks = [_places(frames.get(thread.ident or 0)) for thread in threads]
        before, self._before = self._before, (now := (stacks, _bytes_moved(), time.process_time()))
        if before is not None:
            waits = any(name.endswith("/subprocess.py") for stack in stacks for name, _ in stack[-1:])
            # The main thread's time proves nothing: a wait for the GPU spins.
            computes = not threading.main_thread().is_alive() and stacks[1:] and now[2] - before[2] > _CPU_SECONDS
            moved = now[0] != before[0] or now[1] - before[1] > _BYTES
            self._changes.append(moved or (waiting_counts and bool(waits or computes)))


def collectives() -> int:
    """How many this rank has begun. Of two ranks in the same step, the one with fewer keeps the other waiting."""
    with contextlib.suppress(Exception):
        return int(sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group())
    return 0


def _places(frame: Any) -> list[tuple[str, int]]:
    """Outermost first, and without our own polling for other ranks."""
    places = [(one.f_code.co_filename, line) for one, line in traceback.walk_stack(frame)][::-1] if frame else []
    ours = (at for at, (name, _) in enumerate(places) if name.endswith("bridge_client/_group.py"))
    waiting = any(one.f_code.co_name == "_waiting" for one, _ in traceback.walk_stack(frame)) if frame else False
    return places[: next(ours, None)] if waiting else places


def _bytes_moved() -> int:
    with contextlib.suppress(OSError, ValueError):
        return sum(map(int, Path("/proc/self/io").read_text().split()[1:4:2]))
    return 0
