"""Ends a process that has nothing left to do but hangs: after its exception, at its exit, or alone in a collective.

It goes with the status that it would have had, so the script around it carries on as if it had not hung.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import time
from typing import NoReturn

from bridge_client._vitals.motion import Motion
from bridge_client.text import say

# For the stacks and the files' buffers, which the kernel's timer leaves out.
_BACKSTOP_SECONDS = 3
_SIGEV_THREAD = 2


class Leaving:
    """Counts looks, a second apart, and not time: a suspended job is not hung."""

    def __init__(self, status: int, patience: float, why: str, *, is_sure: bool = True) -> None:
        self._status, self._patience, self._why = status, patience, why
        self._motion = Motion(int(patience))
        self._looks = 0
        self._timer = _KernelTimer(status) if is_sure else None
        self._wind()

    def look(self) -> None:
        self._motion.look(waiting_counts=not self._status)
        self._looks += 1
        self._wind()
        # A process that has failed gets only so long to tidy up, however busy it is.
        overdue = self._status and self._looks > 40 * self._patience
        if overdue or (self._looks >= max(self._patience, 4) and not self._motion.is_moving):
            leave(self._status, f"{self._why} for {self._looks}s")

    def cancel(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.set(0)

    def _wind(self) -> None:
        if (timer := self._timer) is not None:
            timer.set(int(self._patience) + _BACKSTOP_SECONDS)


def leave(status: int, why: str) -> NoReturn:
    say(f"warning: process {os.getpid()} has {why}, so it is ended with status {status}; its stacks follow")
    with contextlib.suppress(OSError, ValueError):
        faulthandler.dump_traceback(2)
    for file in gc.get_objects():
        if issubclass(type(file), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with contextlib.suppress(Exception):
                file.flush()
    os._exit(status)


class _Event(ctypes.Structure):
    """Linux's `struct sigevent`."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 52),
    )


class _KernelTimer:
    """Calls C's `_exit` when it runs out. No Python thread runs while the GIL is held, or late in Python's exit."""

    def __init__(self, status: int) -> None:
        self._id = ctypes.c_void_p()
        self._library: ctypes.CDLL | None = None
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL("librt.so.1")
            event = _Event(status, 0, _SIGEV_THREAD, ctypes.cast(ctypes.CDLL(None)._exit, ctypes.c_void_p))
            if library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)) == 0:
                self._library = library

    def set(self, seconds: int) -> None:
        """0 stops it."""
        if self._library is not None:
            self._library.timer_settime(self._id, 0, (ctypes.c_long * 4)(0, 0, seconds, 0), None)
