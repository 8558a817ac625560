"""Ends a process that has nothing left to do but hangs: after its exception, at its exit, or alone in a collective.

It goes with the status that it would have had, so the batch script around it carries on as if it had not hung.

Only here does `scontrol suspend` count as waiting: it ends an idle process if it outlasts the limit, and a busy one
after 6 hours.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import signal
import threading
import time
from typing import Callable, NoReturn

from bridge_client._health.children import Children
from bridge_client._health.motion import Motion
from bridge_client._health.report import STACK_SIGNAL
from bridge_client._protocol.text import say

# For the stacks and the files' buffers, which the kernel's timer leaves out.
_BACKSTOP_SECONDS = 3
_SIGEV_THREAD = 2
# That timer runs on under `scontrol suspend`, so it gives a process that was last seen at work this long.
_BUSY_SECONDS = 6 * 3600
# A process that has failed gets only so long to tidy up, however busy it is.
_TIDYING_LOOKS = 1800


class Countdown:
    """Counts looks, a second apart, and not time: a suspended job is not hung."""

    def __init__(
        self,
        status: int,
        patience: float,
        why: str,
        children: Children,
        *,
        is_sure: bool,
        act: Callable[[str], object] | None = None,
    ) -> None:
        self._patience, self._why = patience, why
        self._act = act or (lambda why: force_exit(status, why, children.end))
        self._has_failed = is_sure and status != 0
        self._motion = Motion(int(patience), children)
        self._looks = 0
        self._timer = _KernelTimer(status) if is_sure else None
        self._wind()

    def look(self) -> None:
        self._motion.look()
        self._looks += 1
        self._wind()
        overdue = self._has_failed and self._looks > _TIDYING_LOOKS
        if overdue or (self._looks >= max(self._patience, 4) and not self._motion.is_moving):
            looks, self._looks = self._looks, 0
            self._act(f"{self._why} for {looks}s")

    def cancel(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.set(0)
            faulthandler.cancel_dump_traceback_later()

    def _wind(self) -> None:
        if (timer := self._timer) is not None:
            seconds = int(max(self._patience, _BUSY_SECONDS * (self._motion.has_just_moved and not self._has_failed)))
            timer.set(seconds + _BACKSTOP_SECONDS)
            # So that it does not go without a word.
            faulthandler.dump_traceback_later(seconds + _BACKSTOP_SECONDS - 1, file=2)


def force_exit(status: int, why: str, last: Callable[[], object] = int) -> NoReturn:
    say(f"warning: process {os.getpid()} has {why}, so it is ended with status {status}; its stacks show where to look")
    with contextlib.suppress(OSError, ValueError):
        faulthandler.dump_traceback(2)
    # Programs freeze their objects before they fork, and frozen ones are not listed.
    gc.unfreeze()
    for file in gc.get_objects():
        if issubclass(type(file), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with contextlib.suppress(Exception):
                file.flush()
    try:
        last()
    finally:
        os._exit(status)


def interrupter(children: Children) -> Callable[[str], None]:
    """Python exits with its own status after an error in an exit handler, or in its wait for threads."""

    def fail(*_: object) -> NoReturn:
        raise TimeoutError("requeue-bridge has ended this wait")

    def interrupt(why: str) -> None:
        say(f"warning: process {os.getpid()} has {why}, so its wait is interrupted; the error shows where")
        # Only now, since the agent may send that signal for another rank's stack.
        armed.set()
        signal.pthread_kill(threading.main_thread().ident or 0, STACK_SIGNAL)
        children.end()

    armed = threading.Event()
    if threading.current_thread() is threading.main_thread():
        signal.signal(STACK_SIGNAL, lambda *_: armed.is_set() and fail())
    return interrupt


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
