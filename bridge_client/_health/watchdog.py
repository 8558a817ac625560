"""Decides, under `--recover`, when a process has nothing left to do, and how long it may then stand still.

The agent cannot do this. It could only kill, which would turn a finished program's status 0 into a failure, and nothing
that it sees tells a program that is stuck at its end from one that waits and will go on.
"""

from __future__ import annotations

import math
import sys
import threading
from types import FrameType
from typing import Callable

from bridge_client._health import source
from bridge_client._health.children import Children
from bridge_client._health.forced_exit import Countdown, interrupter

_TEARDOWN_SECONDS = 6.0
# However short the limit: it is meant for steps.
_IDLE_CHILD_SECONDS = 20.0


class Watchdog:
    """`look` is the thread's to call, and the rest the program's."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._countdown: Countdown | None = None
        # Whether the reason for it still holds. Once Python exits, it always does.
        self._holds: Callable[[], bool] = _only_waits
        self._top_frame: FrameType | None = None
        self._exiting = self._has_failed = False

    @property
    def is_counting(self) -> bool:
        return self._countdown is not None

    def loop_began(self) -> None:
        self._cancel()
        if main := _main_frame():
            self._top_frame = source.outermost(main)

    def loop_finished(self) -> None:
        if not self._exiting:
            self._cancel()

    def loop_failed(self, error: Exception) -> bool:
        """Returns whether the program cannot catch it."""
        # The frames that have called us since, as for a hook, are not in its way.
        reached = error.__traceback__
        sure = reached is not None and source.cannot_catch(reached.tb_frame)
        self._has_failed = True
        self._holds = lambda: sure or _is_handling_an_exception()
        self._count_down(1, _TEARDOWN_SECONDS if sure else self._patience, "hung after its exception", sure)
        return sure

    def program_has_returned(self) -> bool:
        """Only once, since the frame would keep the program's objects alive."""
        frame, self._top_frame = self._top_frame, None
        return bool(frame and source.has_returned(frame))

    def python_exits(self, status: int | None, has_failed: bool) -> None:
        """The status is None after `sys.exit(main())`, which has the function in hand before we can listen to it."""
        self._exiting, self._has_failed = True, has_failed
        self._cancel()
        if status is not None:
            self._count_down(status, _TEARDOWN_SECONDS if has_failed else self._patience, "hung at its exit")
        elif self._patience < math.inf:
            interrupt = interrupter(children := self._children(self._patience))
            self._countdown = Countdown(0, self._patience, "hung at its exit", children, is_sure=False, act=interrupt)

    def look(self, has_finished: bool) -> None:
        countdown = self._countdown
        if countdown is not None and (self._exiting or self._holds()):
            countdown.look()
        elif countdown is not None:
            self._cancel()
        elif has_finished and not self._exiting and _only_waits():
            self._holds, self._has_failed = _only_waits, False
            self._count_down(0, self._patience, "hung in the script's last line", is_sure=False)

    def _count_down(self, status: int, patience: float, why: str, is_sure: bool = True) -> None:
        self._cancel()
        if patience < math.inf:
            self._countdown = Countdown(status, patience, why, self._children(patience), is_sure=is_sure)

    def _children(self, patience: float) -> Children:
        """An idle one gets as long as a hang at exit, of which the countdown's own `patience` is a part."""
        # After a failure they may be other ranks, which spin as they wait for this one.
        return Children(max(self._patience, _IDLE_CHILD_SECONDS) - patience, only_awaited=self._has_failed)

    def _cancel(self) -> None:
        countdown, self._countdown = self._countdown, None
        if countdown is not None:
            countdown.cancel()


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
