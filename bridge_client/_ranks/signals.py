"""Hearing signals without acting inside a handler."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any, Callable


def submitits_signals() -> list[int]:
    """Those at which submitit would requeue the job, without a save of ours."""
    numbers = signal.valid_signals() if "submitit" in sys.modules else ()
    return [number for number in numbers if _is_submitits(signal.getsignal(number))]


def _is_submitits(handler: object) -> bool:
    return getattr(handler, "__qualname__", "") == "SignalHandler.checkpoint_and_try_requeue"


class Listener:
    """Notes the warning signals and SIGTERM, and passes each on to the handler that was there before."""

    def __init__(self, warnings: Iterable[int]) -> None:
        self.warnings = frozenset(warnings)
        self.signals = self.warnings | {signal.SIGTERM}
        self.seen = 0
        # Entered around each call of an earlier handler.
        self.around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        # Whether the loop will come to a safe point and save. An earlier handler's exit then gives way to that.
        self.loop_saves: Callable[[], bool] = bool
        # Told the signal as an earlier handler is called, and 0 if that has returned.
        self.tell: Callable[[int], object] = int
        self.was_passed_on = False
        self._put_off: Callable[[], object] | None = None
        self._pid = os.getpid()
        self._previous: dict[int, Any] = {}
        self._passing_on = False

    @property
    def terminated(self) -> bool:
        return self.seen == signal.SIGTERM and self.seen not in self.warnings

    @property
    def is_displaced(self) -> bool:
        return any(signal.getsignal(number) != self._handle for number in self.signals)

    @property
    def has_reached_the_script(self) -> bool:
        """Whether a handler of the script's has run: one that we called, or one that called ours."""
        return self.was_passed_on or bool(self.seen and self.is_displaced)

    def is_sure_of_silence(self) -> bool:
        """Whether no signal has come. One that other code has claimed might have come unheard."""
        return not (self.seen or self.is_displaced)

    def catch_up(self) -> None:
        """After the save, submitit keeps its own state. How the process then ends is the loop's matter."""
        put_off, self._put_off = self._put_off, None
        if put_off is not None:
            with contextlib.suppress(Exception, SystemExit):
                put_off()

    def install(self) -> None:
        """Safe to repeat, which takes back a signal that other code has claimed since."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in self.signals:
            if signal.getsignal(number) != self._handle:
                self._previous[number] = signal.signal(number, self._handle)

    def restore(self) -> None:
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if previous is None else previous)
        self._previous.clear()
        # It may hold a model.
        self.around = contextlib.nullcontext

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A forked child inherited us, and `Pool.terminate()` must still be able to end it.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if self.seen != signal.SIGTERM:
            self.seen = number
        previous = self._previous.get(number)
        if _is_submitits(previous) and self.loop_saves():
            self._put_off = functools.partial(self._previous[number], number, None)
        # A handler installed after ours may call ours in turn.
        elif callable(previous) and previous is not signal.default_int_handler and not self._passing_on:
            self._passing_on = self.was_passed_on = True
            try:
                self.tell(number)
                with self.around():
                    previous(number, frame)
            except SystemExit:
                if not self.loop_saves():
                    raise
            finally:
                self._passing_on = False
            self.tell(0)
