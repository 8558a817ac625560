"""Naming signals, and hearing them without acting inside a handler."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any, Callable

# These cannot be caught, or already mean something to every program.
_UNUSABLE = {"SIGKILL", "SIGSTOP", "SIGCHLD", "SIGCONT", "SIGPIPE", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"}


def parse_signal(value: str | int) -> signal.Signals:
    """Read `USR1`, `SIGUSR1`, `usr1` or `10`."""
    text = str(int(value) if isinstance(value, signal.Signals) else value).strip().upper()
    try:
        found = signal.Signals(int(text)) if text.isdigit() else signal.Signals["SIG" + text.removeprefix("SIG")]
    except (KeyError, ValueError):
        raise ValueError(f"{value!r} is not a signal; write a name such as USR1, or its number") from None
    if found.name in _UNUSABLE:
        raise ValueError(f"{found.name} cannot carry a warning; use USR1, USR2 or TERM")
    return found


class Listener:
    """Notes the warning signals and SIGTERM, and passes each on to the handler that was there before."""

    def __init__(self, warnings: Iterable[int]) -> None:
        self.warnings = frozenset(warnings)
        self.signals = self.warnings | {signal.SIGTERM}
        self.seen = 0
        # Entered around each call of an earlier handler.
        self.around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._pid = os.getpid()
        self._previous: dict[int, Any] = {}
        self._passing_on = False

    @property
    def terminated(self) -> bool:
        return self.seen == signal.SIGTERM and self.seen not in self.warnings

    def is_sure_of_silence(self) -> bool:
        """Whether no signal has come. One that other code has claimed might have come unheard."""
        return not self.seen and all(signal.getsignal(number) == self._handle for number in self.signals)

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
        # A handler installed after ours may call ours in turn.
        if callable(previous) and previous is not signal.default_int_handler and not self._passing_on:
            self._passing_on = True
            try:
                with self.around():
                    previous(number, frame)
            finally:
                self._passing_on = False
