"""Hears that a stop is due, and has all ranks take it at the same safe point.

A thread on each rank does the talking, so a step pays only for counting. Once a stop is due, each thread
votes for the next safe point that its rank has not passed, and the highest vote wins. The threads vote,
not the loops, because a loop may be inside a collective that waits for a rank which has already halted.

Such a collective may keep the GIL, and so the thread from voting. A rank that has halted in vain therefore goes on to
the next point. Whether the loops stop at a point is settled once for all, by the first rank that stays or goes.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from signal import SIGTERM
from time import perf_counter as clock
from typing import Any, Callable

from bridge_client._protocol.text import say
from bridge_client._ranks.group import Group, RankFailed
from bridge_client._ranks.periodic import Periodic
from bridge_client._ranks.signals import Listener
from bridge_client._transport.link import Link

Fields = dict[str, Any]
# Of the rank that talks to the agent.
_TICK_SECONDS = 0.2
# What the exchanges of a stop take, besides its save.
_RANKS_A_SECOND = 1000
# Each call costs the agent about 4 ms. Its margin allows 2 s until all ranks know of a stop.
_POLL_SECONDS = 1.35
# How long a rank halts for the votes, besides what their number takes: at first, and at each point after that.
_HALT_SECONDS, _LATER_HALT_SECONDS = 3.0, 1.0
# The agent refuses a call that has more.
_MAX_SECONDS = 7 * 86400
# A stop that the agent can explain: no task has crashed.
_ORDERLY = "orderly"


class StopCoordinator:
    def __init__(
        self,
        group: Group,
        listener: Listener,
        link: Link | None,
        send_heartbeat: Callable[[], None],
        due: bool,
        outlook: Callable[[], Fields],
    ) -> None:
        """`link` is given on the one rank that talks to the agent. `outlook` adds to each report."""
        self.first_step: int | None = None
        self.is_saving = self._is_writing = False
        # How many safe points the loop has passed.
        self.points = 0
        self._displaced = False
        # Held for each exchange with the agent, so that records reach it in order.
        self.talking = threading.Lock()
        self._group = group
        self._listener = listener
        self._link = link
        self._send_heartbeat = send_heartbeat
        self._outlook = outlook
        self._periodic = Periodic(group)
        self._poll_at = time.monotonic() + _POLL_SECONDS
        self._kind_of_stop: object = True
        self._halted_at = 0
        self._alarm = due
        self._target = 1 if due else math.inf
        self._is_settled = due
        self._agreed = threading.Event()
        self._wake = threading.Event()
        self._closing = False
        self._failure: RankFailed | None = None
        # The three longest between safe points, shortest first, and when the last point was passed.
        self._waits = [0.0] * 3
        self._passed_at = 0.0
        self._first_training_point = math.inf
        self._thread = threading.Thread(target=self._run, name="requeue-bridge", daemon=True)
        if due:
            self._agreed.set()
        else:
            self._thread.start()

    def reached_stop(self) -> bool:
        """Count a safe point, and say whether it is the agreed one. Every rank must pass the same points."""
        now, self.points = clock(), self.points + 1
        wait, self._passed_at = now - self._passed_at, now
        if wait > self._waits[0] and self.points > self._first_training_point + 1:
            self._waits = sorted([wait, *self._waits[1:]])
        if self._displaced:
            # The script has set a handler of its own since the loop began, and only this thread can take it back.
            self._displaced = False
            self._listener.install()
        if not (self._alarm or self._listener.seen):
            return False
        in_vain = not (self._is_settled or self._agreed.is_set() or self._halt())
        # Up to that rank's last point, this one may yet come to the same exception by itself.
        if self._failure and self.points > self._failure.points:
            raise self._failure
        if not self._is_settled and (in_vain or self.points >= self._target):
            # The store has gone with its rank, so no stop can be made.
            with contextlib.suppress(RuntimeError):
                self._is_settled = self._group.settle(f"stop/{self.points}", not in_vain)
        return self._is_settled

    def reached_save(self) -> bool:
        """Count a point at which the loop could save and go on. Every rank must pass the same ones."""
        return self._periodic.reached(self._waits[-1])

    def is_writing(self, is_so: bool) -> None:
        """A thread is finishing a save, and the next must not fall due before it has."""
        self._is_writing = is_so
        if not is_so:
            self._poll_at = 0.0

    def is_stranded(self) -> bool:
        """Slurm and torchrun send SIGTERM when a rank has died, and then no stop can be agreed."""
        return self._listener.seen == SIGTERM and self._target == math.inf and self._kind_of_stop != _ORDERLY

    def training_begins(self, step: int | None) -> None:
        """The wait after the next safe point is not measured: start-up and compilation fall into it."""
        self.first_step = step
        self._first_training_point = self.points + 1

    def leave_out(self, seconds: float) -> None:
        """Of the present wait."""
        self._passed_at += seconds

    def news(self, signal: int) -> Fields:
        """What the agent should know, as fields of a status request."""
        waits = [wait and wait + self._group.size // _RANKS_A_SECOND for wait in self._waits]
        return {
            "signal_seen": signal,
            "signal_is_warning": signal in self._listener.warnings,
            "first_step": self.first_step,
            "waits": [wait for wait in waits if 0 < wait <= _MAX_SECONDS],
            **self._outlook(),
        }

    def close(self) -> None:
        self._closing = True
        self._group.abandon()
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()

    def _halt(self) -> bool:
        """Returns whether the vote has ended meanwhile."""
        group, seconds = self._group, _LATER_HALT_SECONDS if self._halted_at else _HALT_SECONDS
        self._halted_at = self.points
        self._wake.set()
        has_ended = self._agreed.wait(seconds + 3 * group.size / _RANKS_A_SECOND if group.size > 1 else None)
        self._passed_at = clock()
        return has_ended

    def _run(self) -> None:
        try:
            if self._await_stop():
                # The alarm goes up before the count is read, so the loop cannot slip past the vote.
                self._alarm = True
                vote = self._halted_at or self.points + 1
                self._target = self._group.collect(vote, max, channel="v")
        except RankFailed as failure:
            self._failure = failure
        except Exception as error:
            if not self._closing:
                say(
                    f"warning: lost touch with the other ranks ({error}), so the loop cannot save at a stop; "
                    "look for another rank's error in the log"
                )
        finally:
            self._agreed.set()

    def _await_stop(self) -> bool:
        group, posted = self._group, 0
        while not self._closing:
            if (has_news := group.has_news()) and (kind := group.peek("stop")):
                self._kind_of_stop = kind
                return True
            self._periodic.listen(has_news)
            signal, self._displaced = self._listener.seen, self._listener.is_displaced
            if signal != posted:
                group.post("signal", posted := signal)
            if self._link is None:
                if signal and group.size == 1:
                    return True
            else:
                self._send_heartbeat()
                signal = signal or group.peek("signal") or 0
                if (signal or self._is_time_to_ask()) and (self._ask(self._link, signal) or signal):
                    group.announce("stop", self._kind_of_stop)
                    return True
            self._wake.wait(group.tick if self._link is None else _TICK_SECONDS)
            self._wake.clear()
        return False

    def _is_time_to_ask(self) -> bool:
        return self._periodic.taken or time.monotonic() >= self._poll_at

    def _ask(self, link: Link, signal: int) -> bool:
        periodic = self._periodic
        # In this order, since the loop may take a save up meanwhile.
        is_ready, taken = periodic.is_ready and not self.is_saving, periodic.taken
        if taken:
            periodic.taken = False
        saves = {"can_save": periodic.points > 0 and not self._is_writing, "save_taken": taken}
        status = link.report("SAVING" if self.is_saving else "TRAINING", **self.news(signal), **saves)
        self._poll_at = time.monotonic() + _POLL_SECONDS
        if status is None:
            return False
        with self.talking:
            link.catch_up()
        if status.stop_due and not status.task_terminated:
            self._kind_of_stop = _ORDERLY
        elif status.save_in:
            self._poll_at = min(self._poll_at, time.monotonic() + status.save_in)
        elif status.HasField("save_in") and is_ready:
            periodic.name_a_point()
        return status.stop_due
