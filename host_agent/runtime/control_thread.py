"""Tends the run's desk in a thread of its own, since that disk may be stuck: news go out, and orders come in."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from pathlib import Path
from typing import Callable

from host_agent.core import events as e
from host_agent.core import status
from host_agent.core.records import Outcome
from host_agent.core.state import Phase, State
from host_agent.ledger import identity, places
from host_agent.ledger.control_files import Desk
from host_agent.runtime.reports import for_at_most
from host_agent.scheduler import FOLLOWS, SchedulerError
from host_agent.scheduler.follow_up import FollowUpJobs

_LOOK_SECONDS = 1.0
# A thousand tasks of an array share one file server, so news grow rarer as an attempt goes on.
_RAREST_NEWS_SECONDS, _NEWS_IN_A_LIFE = 15.0, 60
_PATIENCE_SECONDS = 2.0


class Clerk:
    """`state` gives the machine's latest, and `post` hands it an event."""

    def __init__(self, state: Callable[[], State], state_dir: Path, post: Callable[[e.Event], None]) -> None:
        self._state, self._state_dir, self._post = state, state_dir, post
        self._desk = Desk(state_dir, state().run.id)
        # A stop for the job that this one follows may have come too late for that one.
        self._jobs = {state().job.target, *os.environ.get(FOLLOWS, "").split()[1:]}
        self._chores: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._restore: Callable[[], None] = lambda: None
        self._heard: set[str] = set()
        self._began, self._told = time.time(), status.News(0.0, 0, "")

    def is_stopped(self) -> bool:
        return bool(self._jobs & self._desk.stopped_jobs())

    def keep_submission(self, jobs: FollowUpJobs) -> bool:
        """Returns whether `resume` will be able to submit the run again."""
        places.register(self._state_dir)
        state, kept = self._state(), self._desk.submission()
        is_ours = any(state.job.target in (before.job, before.follow_up) for before in state.run.attempts[-2:-1])
        if not is_ours:
            # The user has submitted the run anew, and perhaps in another way.
            self._desk.forget_submission()
        with contextlib.suppress(SchedulerError, OSError):
            submission = kept if kept and is_ours else jobs.as_submitted()
            self._restore = lambda: self._desk.keep(submission)
            self._restore()
            return not submission.problem
        return False

    def start(self) -> None:
        self._thread.start()

    def mend(self) -> None:
        self._chores.put(self._restore)

    def answer(self, answer: e.SaveAnswer, is_written: Callable[[], object]) -> None:
        def chore() -> None:
            is_written()
            self._desk.answer(answer)

        self._chores.put(chore)

    def announce(self, follow_up: str) -> None:
        state = self._state()
        self._chores.put(lambda: identity.announce(self._state_dir, state.setup.site.cluster, follow_up, state.run.id))

    def close(self) -> None:
        if self._state().run.attempts[-1].outcome is Outcome.FINISHED:
            self._chores.put(self._desk.forget_submission)
        self._chores.put(None)
        for_at_most(_PATIENCE_SECONDS, self._thread.join)

    def _run(self) -> None:
        chore: Callable[[], None] | None = self._look
        while chore is not None:
            with contextlib.suppress(OSError):
                chore()
            try:
                chore = self._chores.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                chore = self._look

    def _look(self) -> None:
        state, now = self._state(), time.time()
        if state.phase is Phase.DONE:
            return
        if not state.is_stopped and self.is_stopped():
            self._post(e.StopOrder())
        heard, self._heard = self._heard, self._heard | self._desk.save_orders()
        for name in self._heard - heard:
            self._post(e.SaveOrder(name))
        latest, told = status.of(state, now), self._told
        pause = min(_RAREST_NEWS_SECONDS, (now - self._began) / _NEWS_IN_A_LIFE)
        if now >= told.time + pause or (latest.stage, latest.doing == "hung") != (told.stage, told.doing == "hung"):
            self._told = latest
            self._desk.publish(latest)
