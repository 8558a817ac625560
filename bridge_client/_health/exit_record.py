"""Leaves word beside the socket of how this process ends, since a pipe or a missing `set -e` hides its status.

The file says what holds if the process goes now, and its lock dies with the process. So a loop's exception is a failure
only if it ends the process, and not where the script catches it.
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
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Callable, NoReturn

from bridge_client._protocol import environment, files
from bridge_client._protocol.signals import parse_signal
from bridge_client._transport.notes import Note

_FULL_MAILBOX = 1000


class ExitRecord:
    def __init__(self) -> None:
        self._pid = os.getpid()
        # Beyond the first node, only a process that talks to the agent or fails leaves word: there may be thousands.
        self.mailbox = ""
        self._place = ("", "")
        self._note: Note | None = None
        self._open: set[str] = set()
        self._claim = ""
        # Its latest loop raised.
        self._broke = False
        self.status: object = None
        self._signal, self._is_warning = 0, False

    def loop_began(self, claim: str) -> None:
        self._open.add(claim)
        self._claim, self._broke, self.status = claim, False, None
        self._write()

    def loop_ended(self, claim: str, error: BaseException | None = None) -> None:
        if claim in self._open:
            self._open.remove(claim)
            self._broke = error is not None
            if isinstance(error, SystemExit):
                self.exits(error.code, (frame for frame, _ in traceback.walk_tb(error.__traceback__)))
            self._write()

    def obeys(self, number: int, is_warning: bool) -> None:
        """The script's own answer to this signal may end its work. 0 takes that back."""
        self._signal, self._is_warning = number, is_warning
        self.status = self.status if number else None
        self._write()

    def exits(self, status: object, frames: Iterable[FrameType]) -> None:
        self.status, running = status, {frame.f_code for frame in frames}
        warning = parse_signal(os.environ.get(environment.SIGNAL, "USR1"))
        for number in () if self._signal else (warning, signal.SIGTERM):
            if getattr(signal.getsignal(number), "__code__", None) in running:
                return self.obeys(int(number), number == warning)

    def at_exit(self) -> None:
        how = f"exited with status {str(self.status)[:200]}" if self.status else ""
        if (error := getattr(sys, "last_value", None)) is not None:
            how = "raised " + " ".join(traceback.format_exception_only(type(error), error)[-1].split())[:200]
        # A `Bridge` need not be closed.
        self._broke, self._open = self._broke or bool(self._open), set()
        if how and self._note is None and (mailbox := environment.mailbox()):
            with contextlib.suppress(OSError):
                self.mailbox = mailbox if len(os.listdir(mailbox)) < _FULL_MAILBOX else ""
        self._write(how)
        if self._note is not None and self._place[1] and os.getpid() == self._pid:
            self._note.close()
            self._note, self.mailbox = None, ""

    def _write(self, how: str = "") -> None:
        if os.getpid() != self._pid or not environment.agent_present():
            return
        facts = {"how": how, "open": bool(self._open), "signal": self._signal}
        word = {**facts, "claim": self._claim, "in_loop": self._broke or facts["open"], "is_warning": self._is_warning}
        with contextlib.suppress(OSError):
            if (note := self._file(create=any(facts.values()))) is not None:
                note.write(json.dumps(word).ljust(files.EXIT_RECORD_BYTES).encode())

    def _file(self, create: bool) -> Note | None:
        folder = os.path.join(os.path.dirname(environment.socket_path()), files.EXIT_RECORDS)
        if folder != self._place[0] and self._note is not None:
            # A process that outlives attempts.
            self._note.close()
            self._note, self._signal = None, 0
        if self._note is None and create:
            with contextlib.suppress(OSError):
                os.mkdir(folder)
            self._note = Note(f"{files.EXIT_RECORDS}/{time.time_ns()}-{self._pid}", self.mailbox)
            self._place = folder, self.mailbox
        return self._note


def current() -> ExitRecord | None:
    """None in a thread, and in a child of `multiprocessing`: the script hears of their failures, and decides."""
    if threading.current_thread() is not threading.main_thread() or multiprocessing.parent_process() is not None:
        return None
    _hear_exits()
    return of_exceptions()


@functools.cache
def of_exceptions() -> ExitRecord:
    """Patches nothing, and so may begin with the import: the loop may then run in a child of this process."""
    word = ExitRecord()
    atexit.register(word.at_exit)
    return word


@functools.cache
def _hear_exits() -> None:
    """Hydra and click turn an exception into `sys.exit(1)`, and Python shows nobody the status that it exits with."""
    for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(owner, name):
            setattr(owner, name, _heard(getattr(owner, name)))


def _heard(leave: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    @functools.wraps(leave)
    def exit(code: object = None) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            of_exceptions().exits(code, (frame for frame, _ in traceback.walk_stack(sys._getframe())))
        leave(code)

    return exit
