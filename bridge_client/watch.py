"""Hears that a stop is due, and has all ranks take it at the same safe point.

A thread on each rank does the talking, so a step pays only for counting. Once a stop is due, each thread
votes for the next safe point that its rank has not passed, and the highest vote wins. The threads vote,
not the loops, because a loop may be inside a collective that waits for a rank which has already halted.
"""

from __future__ import annotations

import math
import threading
import time
from typing import TYPE_CHECKING, Any

from bridge_client.ranks import Ranks
from bridge_client.signals import Listener
from bridge_client.text import say

if TYPE_CHECKING:
    from bridge_client.link import Link

_TICK_SECONDS = 0.2
_POLL_SECONDS = 0.8


class Watch:
    def __init__(self, ranks: Ranks, listener: Listener, link: Link | None, due: bool) -> None:
        """`link` is given on the one rank that talks to the agent."""
        self.first_step: int | None = None
        self.saving = False
        # Held for each exchange with the agent, so that records reach it in order.
        self.talking = threading.Lock()
        self._ranks = ranks
        self._listener = listener
        self._link = link
        self._points = 0
        self._halted_at = 0
        self._alarm = due
        self._target = 1 if due else math.inf
        self._agreed = threading.Event()
        self._wake = threading.Event()
        self._closing = False
        self._longest_wait = 0.0
        self._first_training_point = math.inf
        self._thread = threading.Thread(target=self._run, name="requeue-bridge", daemon=True)
        if due:
            self._agreed.set()
        else:
            self._thread.start()

    def reached_stop(self) -> bool:
        """Count a safe point, and say whether it is the agreed one. Every rank must pass the same points."""
        self._points += 1
        if not (self._alarm or self._listener.seen):
            return False
        if not self._agreed.is_set():
            self._halted_at = self._points
            self._wake.set()
            self._agreed.wait()
        return self._points >= self._target

    def training_begins(self, step: int) -> None:
        """The wait after the next safe point is not measured: start-up and compilation fall into it."""
        self.first_step = step
        self._first_training_point = self._points + 1

    def news(self, signal: int) -> dict[str, Any]:
        """What the agent should know, as fields of a status request."""
        return {
            "signal_seen": signal,
            "signal_is_warning": signal in self._listener.warnings,
            "first_step": self.first_step,
            "wait_seconds": self._longest_wait,
        }

    def close(self) -> None:
        self._closing = True
        self._ranks.abandon()
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        try:
            if self._await_stop():
                self._ranks.post("stop", True)
                # The alarm goes up before the count is read, so the loop cannot slip past the vote.
                self._alarm = True
                vote = self._halted_at or self._points + 1
                self._target = max(self._ranks.gather(vote, channel="vote"))
        except Exception as error:
            if not self._closing:
                say(f"warning: lost touch with the other ranks ({error}); no stop can be agreed any more")
        finally:
            self._agreed.set()

    def _await_stop(self) -> bool:
        polled = moved = time.monotonic()
        points = 0
        while not self._closing:
            now = time.monotonic()
            if self._points != points or self.saving or points <= self._first_training_point:
                points, moved = self._points, now
            self._longest_wait = max(self._longest_wait, now - moved)

            signal = self._listener.seen
            if self._link is None:
                if signal:
                    self._ranks.post("signal", signal)
                    if self._ranks.size == 1:
                        return True
                if self._ranks.peek("stop"):
                    return True
            elif (signal := signal or self._ranks.peek("signal") or 0) or now - polled >= _POLL_SECONDS:
                if self._ask(self._link, signal) or signal:
                    return True
                polled = time.monotonic()
            self._wake.wait(_TICK_SECONDS)
            self._wake.clear()
        return False

    def _ask(self, link: Link, signal: int) -> bool:
        status = link.report("TRAINING", **self.news(signal))
        if status is None:
            return False
        with self.talking:
            link.catch_up()
        return status.stop_due
