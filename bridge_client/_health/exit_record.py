"""Keeps the record of how this process ends, since a pipe or a missing `set -e` hides its status.

The record says what holds if the process goes now. So a loop's exception is a failure only if it ends the process, and
not where the program catches it. One copy lies beside the socket, under a lock that dies with the process; another
heads the process's report.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Callable, NoReturn

from bridge_client._protocol import environment, files
from bridge_client._protocol.errors import INTERRUPTED_STATUS
from bridge_client._protocol.signals import parse_signal
from bridge_client._startup.uncaught import text_of
from bridge_client._transport.notes import Note

_FULL_MAILBOX = 1000
_first_pid = functools.cache(os.getpid)


class Recorder:
    """Serves one process in one launch, which it knows by the folder for the `reports`."""

    def __init__(self, reports: str) -> None:
        task, rank = environment.task()
        rank = rank if "RANK" in os.environ else task
        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self.record = files.ExitRecord(int(rank) if rank.isdecimal() else 0, node, os.getpid())
        self.reports = reports
        # The parent hears of a child's failure, and decides.
        self._is_child = os.getpid() != _first_pid() or multiprocessing.parent_process() is not None
        # Beyond the first node, only a process that talks to the agent or fails leaves a copy: there may be thousands.
        self.mailbox = ""
        self._loops: set[object] = set()
        self._status: int | None = None
        self._note: Note | None = None
        self._lock = threading.RLock()

    def decides_the_status(self) -> bool:
        """Whether a failure of the code that runs now would be the program's own."""
        return threading.current_thread() is threading.main_thread() and not self._is_child

    def loop_began(self, loop: object, claim: str, rank: int | None) -> None:
        record, self._status = self.record, None
        self._loops.add(loop)
        record.rank, record.claim = record.rank if rank is None else rank, claim
        record.error, record.status, record.is_fatal, record.loop_broke = "", None, False, False
        self.write()

    def loop_ended(self, loop: object, error: BaseException | None = None, step: int = -1) -> None:
        if loop in self._loops:
            self._loops.remove(loop)
            self.record.loop_broke = error is not None
            if isinstance(error, SystemExit):
                self.exit_called(error.code, (frame for frame, _ in traceback.walk_tb(error.__traceback__)))
        if error is not None:
            self._note_failure(error, step)
        self.write()

    def obeys(self, number: int, is_warning: bool) -> None:
        """The program's own answer to this signal may end its work. 0 takes that back."""
        if self.decides_the_status():
            self.record.signal, self.record.is_warning = number, is_warning
            self._status = self._status if number else None
            self.write()

    def exit_called(self, code: object, frames: Iterable[FrameType]) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        self._status, running = _status_of(code), {frame.f_code for frame in frames}
        warning = parse_signal(os.environ.get(environment.SIGNAL, "USR1"))
        for number in () if self.record.signal else (warning, signal.SIGTERM):
            if getattr(signal.getsignal(number), "__code__", None) in running:
                return self.obeys(int(number), number == warning)

    def python_exits(self, has_returned: bool = False, step: int = -1) -> int | None:
        """Returns the status, if that is known. `has_returned` says that the program ran to its last line."""
        record, error = self.record, getattr(sys, "last_value", None)
        status = 1 if error is not None else 0 if has_returned else self._status
        if not record.has_exited:
            record.has_exited, record.is_fatal = True, bool(status)
            # Then the loop's exception has ended the program, or Hydra has made an exit of it.
            is_noted = status == 1 and record.error
            if not status:
                record.error = ""
            elif not is_noted and (error is not None or not record.status):
                self._note_failure(error or SystemExit(status), step)
        # A `Bridge` need not be closed.
        record.loop_broke, self._loops = record.loop_broke or bool(self._loops), set()
        lacks_a_copy = record.is_fatal and self._note is None and environment.agent_present()
        if lacks_a_copy and (mailbox := environment.mailbox()):
            with contextlib.suppress(OSError):
                self.mailbox = mailbox if len(os.listdir(mailbox)) < _FULL_MAILBOX else ""
        self.write()
        return status

    def write(self) -> None:
        self.record.in_loop = bool(self._loops)
        if self._is_child or not environment.agent_present():
            return
        with self._lock, contextlib.suppress(OSError):
            if self._note is None and self.record.is_bad:
                with contextlib.suppress(OSError):
                    os.mkdir(os.path.join(os.path.dirname(environment.socket_path()), files.EXIT_RECORDS))
                self._note = Note(f"{files.EXIT_RECORDS}/{time.time_ns()}-{self.record.pid}", self.mailbox)
            if self._note is not None:
                self._note.write(json.dumps(vars(self.record)).ljust(files.JSON_BYTES).encode())

    def close(self) -> None:
        if self._note is not None and os.getpid() == self.record.pid:
            self._note.close()
        self._note, self.mailbox = None, ""

    def _note_failure(self, error: BaseException, step: int) -> None:
        record = self.record
        record.error, record.status, record.failed_at = "", None, time.time()
        record.step = step if step >= 0 else None
        if isinstance(error, Exception):
            record.error = text_of(error)
        elif (status := _status_of(error.code) if isinstance(error, SystemExit) else 130) != INTERRUPTED_STATUS:
            record.status = status


_current: Recorder | None = None


def current() -> Recorder | None:
    """None with no agent. It patches nothing, and so may begin with the import: the loop may run in a child."""
    global _current
    reports = os.environ.get(environment.REPORTS, "")
    if _current is not None and (_current.reports, _current.record.pid) != (reports, os.getpid()):
        # A fork's copy, or a process that outlives launches.
        _current.close()
        _current = None
    if _current is None and reports and environment.agent_present():
        _current = Recorder(reports)
    return _current


@functools.cache
def hear_exits() -> None:
    """Hydra and click turn an exception into `sys.exit(1)`, and Python shows nobody the status that it exits with."""
    for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(owner, name):
            setattr(owner, name, _heard(getattr(owner, name)))


def _heard(leave: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    @functools.wraps(leave)
    def exit(code: object = None) -> NoReturn:
        if recorder := current():
            recorder.exit_called(code, (frame for frame, _ in traceback.walk_stack(sys._getframe())))
        leave(code)

    return exit


def _status_of(code: object) -> int:
    """As Python exits with it."""
    return code & 255 if isinstance(code, int) else int(code is not None)


@atexit.register
def _at_exit() -> None:
    if recorder := current():
        recorder.python_exits()
        # Beside the socket, the lock tells the agent for as long as the process lives.
        if recorder.mailbox:
            recorder.close()
