"""The control thread writes the run's status and reads its owner's commands. Their disk may be stuck."""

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
from host_agent.ledger.control_files import ControlFiles
from host_agent.runtime.reports import for_at_most
from host_agent.scheduler import FOLLOWS, SchedulerError
from host_agent.scheduler.follow_up import FollowUpJobs

_LOOK_SECONDS = 1.0
# A thousand tasks of an array share one file server, so writes grow rarer as an attempt goes on.
_LONGEST_PAUSE_SECONDS, _WRITES_IN_A_LIFE = 15.0, 60
_PATIENCE_SECONDS = 2.0


class ControlThread:
    """`state` gives the machine's latest, and `post` hands it an event."""

    def __init__(self, state: Callable[[], State], state_dir: Path, post: Callable[[e.Event], None]) -> None:
        self._state, self._state_dir, self._post = state, state_dir, post
        self._files = ControlFiles(state_dir, state().run.id)
        # A stop for the job that this one follows may have come too late for that one.
        self._jobs = {state().job.target, *os.environ.get(FOLLOWS, "").split()[1:]}
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._restore: Callable[[], None] = lambda: None
        self._heard: set[str] = set()
        self._began, self._published = time.time(), status.RunStatus(0.0, 0, "")

    def forget_an_obeyed_stop(self) -> None:
        """Before the attempt begins. A job that was held, and runs, has been released by hand."""
        if self._state().run.last.is_held:
            self._files.withdraw_stops()

    def is_stopped(self) -> bool:
        return bool(self._jobs & self._files.stopped_jobs())

    def keep_submission(self, jobs: FollowUpJobs) -> bool:
        """Returns whether `resume` will be able to submit the run again."""
        places.register(self._state_dir)
        state, kept = self._state(), self._files.submission()
        is_ours = any(state.job.target in (before.job, before.follow_up) for before in state.run.attempts[-2:-1])
        if not is_ours:
            # The user has submitted the run anew, and perhaps in another way.
            self._files.forget_submission()
        with contextlib.suppress(SchedulerError, OSError):
            submission = kept if kept and is_ours else jobs.as_submitted()
            self._restore = lambda: self._files.keep(submission)
            self._restore()
            return not submission.problem
        return False

    def start(self) -> None:
        self._thread.start()

    def repair(self) -> None:
        self._tasks.put(self._restore)

    def answer(self, answer: e.SaveAnswer, is_written: Callable[[], object]) -> None:
        def task() -> None:
            is_written()
            self._files.answer(answer)

        self._tasks.put(task)

    def announce(self, follow_up: str) -> None:
        state = self._state()
        self._tasks.put(lambda: identity.announce(self._state_dir, state.setup.site.cluster, follow_up, state.run.id))

    def close(self) -> None:
        # One whose weights have diverged may yet be taken back.
        if (run := self._state().run).last.outcome is Outcome.FINISHED and not run.trouble():
            self._tasks.put(self._files.forget_submission)
        self._tasks.put(None)
        for_at_most(_PATIENCE_SECONDS, self._thread.join)

    def _run(self) -> None:
        task: Callable[[], None] | None = self._look
        while task is not None:
            with contextlib.suppress(OSError):
                task()
            try:
                task = self._tasks.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                task = self._look

    def _look(self) -> None:
        state, now = self._state(), time.time()
        if state.phase is Phase.DONE:
            return
        if not state.is_stopped and self.is_stopped():
            self._post(e.StopCommand())
        heard, self._heard = self._heard, self._heard | self._files.save_commands()
        for name in self._heard - heard:
            self._post(e.SaveCommand(name))
        latest, published = status.of(state, now), self._published
        pause = min(_LONGEST_PAUSE_SECONDS, (now - self._began) / _WRITES_IN_A_LIFE)
        # The owner's command shows what it waits for.
        is_awaited = state.is_stopped or state.save_commands
        is_news = latest.doing != published.doing and (is_awaited or "hung" in (latest.doing, published.doing))
        if now >= published.time + pause or latest.stage != published.stage or is_news:
            self._published = latest
            self._files.publish(latest)
