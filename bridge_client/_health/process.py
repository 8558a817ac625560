"""Watches this process's loops from a thread, and tells its exit record, its report and its watchdog what they do.

Whether a loop hangs is the agent's to say. The thread here only writes down where a loop that stands still is.
"""

from __future__ import annotations

import contextlib
import faulthandler
import math
import multiprocessing
import os
import signal
import threading
import time
from typing import Callable

from bridge_client._health import collectives, exit_record, source
from bridge_client._health.forced_exit import force_exit
from bridge_client._health.heartbeat import NO_STEP, Heartbeat
from bridge_client._health.motion import Motion, python_is_exiting
from bridge_client._health.report import Report
from bridge_client._health.standstill import Standstill
from bridge_client._health.watchdog import Watchdog
from bridge_client._protocol import environment, files
from bridge_client._protocol.work import REGULAR, Work

# Under `auto`: from when a loop that stands still is looked at in any case, and how long an exit may stand still.
_STILL_SECONDS, _EXIT_SECONDS = 240.0, 1800.0
# It is looked at sooner once it has stood this many times longer than ever in that work. Each rank then writes a file.
_UNUSUAL, _RANKS_A_SECOND = 2, 100
_STRANDED_LOOKS = 6


class Health:
    def __init__(self, recorder: exit_record.Recorder) -> None:
        self.recorder = recorder
        self._report = Report(recorder.reports, recorder.record)
        given = os.environ.get(environment.PATIENCE, "auto")
        self._still, self._exit = (
            (_STILL_SECONDS, _EXIT_SECONDS) if given == "auto" else (float(given) / 3, float(given))
        )
        # Each loop that is watched, and whether it waits for a rank that is gone.
        self._loops: dict[Heartbeat, Callable[[], bool]] = {}
        self._watchdog = Watchdog(self._exit) if os.environ.get(environment.RECOVERS) == "1" else None
        self._exiting = self._has_finished = False
        self._thread: threading.Thread | None = None
        self._idle, self._exit_noticed = threading.Event(), threading.Lock()
        self._beats = self._stood = self._stranded = 0
        self._motion, self._standstill = Motion(0), Standstill()
        self._loop_thread = threading.main_thread()
        # In looks, by the work of the loops; and the work in which they stand now.
        self._longest: dict[frozenset[Work], int] = {}
        self._works: frozenset[Work] = frozenset()
        # It runs before Python waits for the other threads, unlike `atexit`.
        with contextlib.suppress(RuntimeError):
            threading._register_atexit(self._python_exits)  # type: ignore[attr-defined]

    def watch(self, heartbeat: Heartbeat, is_stranded: Callable[[], bool]) -> None:
        """For a loop that has begun, and has its stage."""
        self._loops, self._loop_thread = {**self._loops, heartbeat: is_stranded}, threading.current_thread()
        if self._watchdog:
            self._watchdog.loop_began()
        self._report.write()
        self._report.answer_signal(self._exit < math.inf)
        if self._watchdog and not faulthandler.is_enabled():
            # Or a segmentation fault would say nothing of where it was.
            faulthandler.enable(2)
        self._start_thread()

    def loop_ended(self, heartbeat: Heartbeat, error: BaseException | None) -> None:
        self.recorder.loop_ended(heartbeat, error, heartbeat.step)
        if error is None and heartbeat not in self._loops:
            return
        self._loops = {other: asks for other, asks in self._loops.items() if other is not heartbeat}
        self._has_finished = error is None
        if self._watchdog and error is None:
            self._watchdog.loop_finished()
        elif self._watchdog and isinstance(error, Exception) and self.recorder.decides_the_status():
            self.recorder.record.is_fatal = self._watchdog.loop_failed(error)
            self.recorder.write()
            self._start_thread()
        self._report.write()
        if not self._loops:
            self._report.answer_signal(False)
            if not self._watchdog:
                self._stop_thread()

    def close(self) -> None:
        """The launch is over, or this is a fork's copy."""
        self._loops, self._exiting = {}, True
        self._thread = self._watchdog = None
        self._report.close()

    def _python_exits(self) -> None:
        # Both the main thread and ours may notice.
        if not self._exit_noticed.acquire(blocking=False):
            return
        has_returned = self._watchdog is not None and self._watchdog.program_has_returned()
        # The status of a child of `multiprocessing` does not show.
        if self._exiting or (multiprocessing.parent_process() and not self._has_finished):
            return
        self._exiting, step = True, max((heartbeat.step for heartbeat in self._loops), default=NO_STEP)
        status = self.recorder.python_exits(has_returned, step)
        # A `Bridge` need not be closed.
        for heartbeat in self._loops:
            heartbeat.beat(Work.DONE)
        self._report.write()
        if self._watchdog:
            if status is None:
                # It needs the signal to interrupt a wait.
                self._report.answer_signal(False)
            self._watchdog.python_exits(status, bool(self.recorder.record.error))
        elif self._exit < math.inf:
            faulthandler.dump_traceback_later(self._exit, file=2)

    # The thread

    def _start_thread(self) -> None:
        if self._thread is None and (self._watchdog or self._exit < math.inf):
            self._idle.clear()
            self._thread = threading.Thread(target=self._run, name="requeue-bridge-health", daemon=True)
            self._thread.start()

    def _stop_thread(self) -> None:
        thread, self._thread = self._thread, None
        self._idle.set()
        if thread is not None:
            # It may be writing to a disk that is stuck.
            thread.join(1)

    def _run(self) -> None:
        was_exiting = False
        while not self._idle.wait(1) and self._thread is threading.current_thread():
            loops, watchdog = self._loops, self._watchdog
            beats = sum(heartbeat.beats for heartbeat in loops)
            if watchdog and was_exiting:
                # An executor that was imported after us waits for its workers before our turn comes.
                self._python_exits()
            was_exiting = python_is_exiting()
            stood, self._stood, self._beats = self._stood, self._stood + 1 if beats == self._beats else 0, beats
            if loops and not self._stood:
                self._has_got_on(stood)
            elif watchdog and (watchdog.is_counting or not loops):
                watchdog.look(self._has_finished)
            elif loops and self._stood >= min(self._still, self._unusual()):
                self._sample()
            self._stranded = self._stranded + 1 if watchdog and any(asks() for asks in loops.values()) else 0
            if self._stranded >= _STRANDED_LOOKS:
                # In the report alone, so that this rank is not taken for the one that died first.
                self.recorder.record.in_loop = False
                self._report.write()
                force_exit(128 + signal.SIGTERM, "had a SIGTERM, and cannot save without a rank that is gone")

    def _has_got_on(self, stood: int) -> None:
        self._longest[self._works] = max(stood, self._longest.get(self._works, 0))
        self._works = frozenset(heartbeat.work for heartbeat in self._loops)
        self._motion, self._standstill = Motion(int(min(self._still, 60))), Standstill()
        if self._report.sample.taken_at:
            self._report.sample = files.Sample()
            self._report.write()

    def _unusual(self) -> float:
        if not self._works <= REGULAR:
            return math.inf
        return max(_UNUSUAL * (self._longest.get(self._works, 0) + 1), collectives.ranks() / _RANKS_A_SECOND)

    def _sample(self) -> None:
        frames, now = source.of_other_threads().values(), time.time()
        for heartbeat in self._loops:
            if source.has_left_its_loop(heartbeat.places, frames):
                heartbeat.places = []
                heartbeat.beat(Work.DONE)
        self._motion.look()
        self._standstill.look(self._loop_thread, self._stood)
        # Ever more seldom: every rank writes to the shared disk.
        if now - self._report.sample.taken_at >= self._stood / 10:
            seen = self._motion.is_moving, self._standstill.stance
            self._report.write_stacks(files.Sample(now, self._beats, collectives.begun(), *seen, collectives.ranks()))


_current: Health | None = None


def current() -> Health | None:
    """None with no agent. From the first call on, the status that the process exits with is known."""
    global _current
    recorder = exit_record.current()
    if _current is not None and _current.recorder is not recorder:
        _forget()
    if _current is None and recorder is not None:
        _current = Health(recorder)
    if recorder is not None and recorder.decides_the_status():
        exit_record.hear_exits()
    return _current


def _forget() -> None:
    global _current
    if _current is not None:
        _current.close()
    _current = None


# A loader's workers would write their stacks into their parent's report.
os.register_at_fork(after_in_child=_forget)
