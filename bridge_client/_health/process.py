"""Keeps this process's report up to date, and tells its `Ending` what the loops do.

Whether a loop hangs is the agent's to say. The thread here only writes down where a loop that stands still is.
"""

from __future__ import annotations

import contextlib
import faulthandler
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from typing import Callable

from bridge_client._health import exit_record, source
from bridge_client._health.ending import Ending
from bridge_client._health.heartbeat import NO_STEP, Heartbeat
from bridge_client._health.leaving import leave
from bridge_client._health.motion import Motion, collectives
from bridge_client._health.report import Report
from bridge_client._protocol import environment
from bridge_client._protocol.errors import INTERRUPTED_STATUS
from bridge_client._protocol.work import Work

# Under `auto`: from when a loop that stands still is looked at, and how long an exit may stand still.
_STILL_SECONDS, _EXIT_SECONDS = 240.0, 1800.0
_STRANDED_LOOKS = 6
_ERROR_CHARACTERS = 300


class Health:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._report = Report(folder)
        given = os.environ.get(environment.PATIENCE, "auto")
        self._still, self._exit = (
            (_STILL_SECONDS, _EXIT_SECONDS) if given == "auto" else (float(given) / 3, float(given))
        )
        # Each open loop, and whether it waits for a rank that is gone.
        self._loops: dict[Heartbeat, Callable[[], bool]] = {}
        self._ending = Ending(self._exit) if os.environ.get(environment.RECOVERS) == "1" else None
        self._exiting = self._has_finished = False
        self._thread: threading.Thread | None = None
        self._idle = threading.Event()
        self._beats = self._stood = self._stranded = 0
        self._motion = Motion(0)
        # It runs before Python waits for the other threads, unlike `atexit`.
        with contextlib.suppress(RuntimeError):
            threading._register_atexit(self._python_exits)  # type: ignore[attr-defined]

    def loop_began(self, heartbeat: Heartbeat, rank: int | None, is_stranded: Callable[[], bool]) -> None:
        facts = self._report.facts
        self._loops = {**self._loops, heartbeat: is_stranded}
        if self._ending:
            self._ending.loop_began()
        facts.rank = facts.rank if rank is None else rank
        facts.in_loop, facts.error, facts.status, facts.is_fatal = True, "", None, False
        self._report.write()
        self._report.answer_signal(self._exit < math.inf)
        if self._ending and not faulthandler.is_enabled():
            # Or a segmentation fault would say nothing of where it was.
            faulthandler.enable(2)
        self._watch()

    def loop_ended(self, heartbeat: Heartbeat, error: BaseException | None) -> None:
        if error is None and heartbeat not in self._loops:
            return
        self._loops = {other: asks for other, asks in self._loops.items() if other is not heartbeat}
        self._report.facts.in_loop, self._has_finished = bool(self._loops), error is None
        if error is not None:
            self._note(error, heartbeat.step)
        if self._ending and error is None:
            self._ending.loop_finished()
        elif self._ending and isinstance(error, Exception) and exit_record.current():
            self._report.facts.is_fatal = self._ending.loop_failed(error)
            self._watch()
        self._report.write()
        if not self._loops:
            self._report.answer_signal(False)
            if not self._ending:
                self._rest()

    def close(self) -> None:
        """The launch is over, or this is a fork's copy."""
        self._loops, self._exiting = {}, True
        self._thread = self._ending = None
        self._report.close()

    def _note(self, error: BaseException, step: int) -> None:
        facts = self._report.facts
        facts.error, facts.status, facts.failed_at = "", None, time.time()
        facts.step = None if step == NO_STEP else step
        if isinstance(error, Exception):
            facts.error = " ".join("".join(traceback.format_exception_only(type(error), error)).split())
            facts.error = facts.error[:_ERROR_CHARACTERS]
        elif (status := _status(error.code) if isinstance(error, SystemExit) else 130) != INTERRUPTED_STATUS:
            facts.status = status

    def _python_exits(self) -> None:
        ran_to_its_end = self._ending is not None and self._ending.script_has_returned()
        # The status of a child of `multiprocessing` does not show.
        if self._exiting or (multiprocessing.parent_process() and not self._has_finished):
            return
        facts, error, step = self._report.facts, getattr(sys, "last_value", None), self._step()
        heard = 0 if ran_to_its_end else exit_record.of_exceptions().status
        self._exiting, status = True, 1 if error is not None else _status(heard)
        if status == 1 and facts.error:
            # The loop's exception has ended the script, or Hydra has made an exit of it.
            facts.is_fatal = True
        elif error is not None or (status and facts.status is None):
            self._note(error or SystemExit(status), step)
            facts.is_fatal = True
        elif not status:
            facts.error = ""
        # A `Bridge` need not be closed.
        for heartbeat in self._loops:
            heartbeat.beat(Work.DONE)
        facts.in_loop, facts.has_exited = False, True
        self._report.write()
        if self._ending and (status or heard is not None):
            self._ending.python_exits(status, bool(facts.error))
        elif self._ending:
            # It needs the signal to interrupt a wait.
            self._report.answer_signal(False)
            self._ending.python_exits(None, has_failed=False)
        elif self._exit < math.inf:
            faulthandler.dump_traceback_later(self._exit, file=2)

    def _step(self) -> int:
        return max((heartbeat.step for heartbeat in self._loops), default=NO_STEP)

    # The thread

    def _watch(self) -> None:
        if self._thread is None and (self._ending or self._exit < math.inf):
            self._idle.clear()
            self._thread = threading.Thread(target=self._run, name="requeue-bridge-health", daemon=True)
            self._thread.start()

    def _rest(self) -> None:
        thread, self._thread = self._thread, None
        self._idle.set()
        if thread is not None:
            # It may be writing to a disk that is stuck.
            thread.join(1)

    def _run(self) -> None:
        while not self._idle.wait(1) and self._thread is threading.current_thread():
            loops, ending = self._loops, self._ending
            beats = sum(heartbeat.beats for heartbeat in loops)
            self._stood, self._beats = self._stood + 1 if beats == self._beats else 0, beats
            if loops and not self._stood:
                self._motion = Motion(int(min(self._still, 60)))
            elif ending and (ending.is_under_way or not loops):
                ending.look(self._has_finished)
            elif loops and self._stood >= self._still:
                self._sample()
            self._stranded = self._stranded + 1 if ending and any(asks() for asks in loops.values()) else 0
            if self._stranded >= _STRANDED_LOOKS:
                self._report.facts.in_loop = False
                self._report.write()
                leave(128 + signal.SIGTERM, "had a SIGTERM, and cannot save without a rank that is gone")

    def _sample(self) -> None:
        facts, frames = self._report.facts, sys._current_frames().values()
        for heartbeat in self._loops:
            places, heartbeat.places = heartbeat.places, []
            if source.has_left_its_loop(places, frames):
                heartbeat.beat(Work.DONE)
        self._motion.look()
        # Ever more seldom: every rank writes to the shared disk.
        if time.time() - facts.sampled_at >= self._stood / 10:
            facts.sampled_at, facts.beats, facts.moving = time.time(), self._beats, self._motion.is_moving
            facts.collectives = collectives()
            self._report.write_stacks()


def _status(code: object) -> int:
    """As Python exits with it."""
    return code & 255 if isinstance(code, int) else int(code is not None)


_current: Health | None = None


def current() -> Health | None:
    """None under an agent that reads no reports."""
    global _current
    if _current is not None and _current.folder != os.environ.get(environment.REPORTS):
        _forget()
    if _current is None and environment.agent_present() and (folder := os.environ.get(environment.REPORTS)):
        _current = Health(folder)
    return _current


def _forget() -> None:
    global _current
    if _current is not None:
        _current.close()
    _current = None


# A loader's workers would write their stacks into their parent's report.
os.register_at_fork(after_in_child=_forget)
