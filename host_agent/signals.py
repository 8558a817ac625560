"""Turns the agent's signals into events, from its first instant to its last."""

from __future__ import annotations

import queue
import signal
from typing import Any, Callable, Union

# A signal's number, or work for the supervisor's thread.
Event = Union[int, Callable[[], object]]

_HEARD = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD)


class Signals:
    def __init__(self, warning: int) -> None:
        # This queue, unlike the others, may be written to from a signal handler.
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._numbers = {*_HEARD, warning}
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Signals:
        for number in self._numbers:
            self._previous[number] = signal.signal(number, lambda heard, _: self.events.put(heard))
        # The command line held these back while the agent was loading.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._numbers)
        return self

    def __exit__(self, *details: object) -> None:
        for number, handler in self._previous.items():
            # A late warning, or the SIGTERM that follows our own requeue, must not replace the exit status.
            signal.signal(number, handler if number == signal.SIGINT else lambda *_: None)
