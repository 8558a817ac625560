"""Decides, under `--recover`, when a process has nothing left to do, and how long it may then stand still."""

from __future__ import annotations

import math
import sys
import threading
from types import FrameType
from typing import Callable

from bridge_client._health import source
from bridge_client._health.leaving import Leaving, interrupter

_TEARDOWN_SECONDS = 6.0


class Ending:
    """`look` is the thread's to call, and the rest the script's."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._leaving: Leaving | None = None
        # Whether the reason for it still holds. Once Python exits, it always does.
        self._holds: Callable[[], bool] = _only_waits
        self._script: FrameType | None = None
        self._exiting = False

    @property
    def is_under_way(self) -> bool:
        return self._leaving is not None

    def loop_began(self) -> None:
        self._stay()
        if main := _main_frame():
            self._script = source.outermost(main)

    def loop_finished(self) -> None:
        if not self._exiting:
            self._stay()

    def loop_failed(self, error: Exception) -> bool:
        """Returns whether the script cannot catch it."""
        # The frames that have called us since, as for a hook, are not in its way.
        reached = error.__traceback__
        sure = reached is not None and source.cannot_catch(reached.tb_frame)
        self._holds = lambda: sure or _is_handling_an_exception()
        self._leave(1, _TEARDOWN_SECONDS if sure else self._patience, "hung after its exception", sure)
        return sure

    def script_has_returned(self) -> bool:
        """Only once, since the frame would keep the script's objects alive."""
        script, self._script = self._script, None
        return bool(script and source.has_returned(script))

    def python_exits(self, status: int | None, has_failed: bool) -> None:
        """The status is None after `sys.exit(main())`, which has the function in hand before we can listen to it."""
        self._exiting = True
        self._stay()
        if status is not None:
            self._leave(status, _TEARDOWN_SECONDS if has_failed else self._patience, "hung at its exit")
        elif self._patience < math.inf:
            self._leaving = Leaving(0, self._patience, "hung at its exit", is_sure=False, act=interrupter())

    def look(self, has_finished: bool) -> None:
        leaving = self._leaving
        if leaving is not None and (self._exiting or self._holds()):
            leaving.look()
        elif leaving is not None:
            self._stay()
        elif has_finished and not self._exiting and _only_waits():
            self._holds = _only_waits
            self._leave(0, self._patience, "hung in the script's last line", is_sure=False)

    def _leave(self, status: int, patience: float, why: str, is_sure: bool = True) -> None:
        self._stay()
        if patience < math.inf:
            self._leaving = Leaving(status, patience, why, is_sure=is_sure)

    def _stay(self) -> None:
        leaving, self._leaving = self._leaving, None
        if leaving is not None:
            leaving.cancel()


def _is_handling_an_exception() -> bool:
    # Python 3.9 cannot tell whether another thread has dealt with its exception.
    by_thread: dict[object, object] = getattr(sys, "_current_exceptions", dict)()
    handled = by_thread.get(threading.main_thread().ident)
    return bool(handled[1] if isinstance(handled, tuple) else handled)


def _only_waits() -> bool:
    frame = _main_frame()
    return frame is not None and source.only_waits(frame)


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)
