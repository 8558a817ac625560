"""Serves one launch's processes that cannot see the socket, through a private folder on the shared disk.

Their calls go to the same server as the others'. Their notes are copied beside the socket, and each copy stays locked
while its process lives, so the rest of the agent never touches this disk, which may be stuck.

Where locks do not reach across nodes, a killed loop is noticed only when the script ends, or at the hang limit.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import re
import shutil
import stat
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Callable
from urllib.parse import unquote

from bridge_client._protocol import files, letters, privacy
from bridge_client._protocol.codes import CallFailed, Code
from host_agent.ownership import is_own
from host_agent.runtime import protocol
from host_agent.runtime.reports import for_at_most

_BUSY_SECONDS, _BUSY_FOR_SECONDS = 0.05, 5.0
_COPY_SECONDS = 0.5
_PATIENCE_SECONDS = 3.0
_MOST_BYTES = 2 * letters.MAX_REQUEST_BYTES
_NOTES = re.compile(rf"{files.heartbeat('')}\w*|{files.EXIT_RECORDS}/[\d-]+|{re.escape(files.LEFT_REQUEST)}")
# Takes a method's number and a request, and calls its last argument where the notes must be current.
Answer = Callable[[int, bytes, Callable[[], None]], bytes]


class Mailbox:
    def __init__(self, folder: Path, private: Path, answer: Answer) -> None:
        self._folder, self._private, self._answer = folder, private, answer
        self._answered: set[str] = set()
        self._copies: dict[str, IO[bytes]] = {}
        self._copied: dict[str, bytes] = {}
        self._copying = threading.Lock()
        self._copied_at = -math.inf
        self._room = threading.Semaphore(protocol.MAX_CALLS)
        self._closed = threading.Event()
        # A free lock proves nothing until one of that node's has been seen held: some file systems keep them apart.
        self._nodes_with_locks: set[str] = set()
        self._was_used = False
        self._make()
        threading.Thread(target=self._run, daemon=True).start()

    def catch_up(self) -> None:
        """Copy the notes as they are now, if the disk allows."""
        for_at_most(_PATIENCE_SECONDS if self._was_used else _COPY_SECONDS, self._copy_notes)

    def close(self) -> None:
        def remove() -> None:
            with self._copying:
                while self._copies:
                    self._copies.popitem()[1].close()
                shutil.rmtree(self._folder, ignore_errors=True)

        if not self._closed.is_set():
            self._closed.set()
            for_at_most(_PATIENCE_SECONDS / 3, remove)

    def _make(self) -> None:
        with contextlib.suppress(OSError):
            self._folder.mkdir(privacy.PRIVATE)

    def _names(self) -> list[str]:
        with contextlib.suppress(OSError):
            if is_own(self._folder):
                return sorted(os.listdir(self._folder))
        # The script may have cleared the run's folder.
        if not self._closed.is_set():
            self._make()
        return []

    def _run(self) -> None:
        used_at = -math.inf
        while not self._closed.wait(
            _BUSY_SECONDS if time.monotonic() < used_at + _BUSY_FOR_SECONDS else letters.IDLE_SECONDS
        ):
            names = self._names()
            self._was_used |= bool(names)
            self._answered &= set(names)
            for name in (name for name in names if name.startswith(letters.CALL) and name not in self._answered):
                used_at = time.monotonic()
                self._take_call(name)
            if names and time.monotonic() >= self._copied_at + _COPY_SECONDS:
                self._copy_notes()

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        with open(os.open(self._folder / name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+b", 0) as file:
            found = os.fstat(file.fileno())
            if not stat.S_ISREG(found.st_mode) or found.st_uid != self._folder.stat().st_uid:
                raise PermissionError(name)
            yield file

    # Calls

    def _take_call(self, name: str) -> None:
        try:
            with self._open(name) as file:
                data = file.read(_MOST_BYTES)
        except OSError:
            return
        if (call := letters.opened(data)) is None and len(data) == _MOST_BYTES:
            self._answered.add(name)
        elif call is not None and self._room.acquire(blocking=False):
            self._answered.add(name)
            threading.Thread(target=self._reply, args=(name, *call), daemon=True).start()

    def _reply(self, name: str, method: int, request: bytes) -> None:
        try:
            reply = letters.letter(Code.OK, self._answer(method, request, self._copy_notes))
        except CallFailed as error:
            reply = letters.letter(error.code, str(error).encode())
        finally:
            self._room.release()
        with contextlib.suppress(OSError), self._open(name) as file:
            os.pwrite(file.fileno(), reply, len(letters.letter(method, request)))

    # Notes

    def _copy_notes(self) -> None:
        asked_at = time.monotonic()
        with self._copying:
            # Calls that wait together share one pass.
            if self._copied_at > asked_at:
                return
            self._copied_at = time.monotonic()
            # Oldest first: the ranks that torchrun restarts write under the names of those before them.
            names = [name for name in self._names() if name.startswith(files.NOTE) and name.count("@") == 3]
            for name in sorted(names, key=lambda name: name.rpartition("@")[2]):
                with contextlib.suppress(OSError):
                    self._copy(name, *map(unquote, name.split("@")[1:3]))

    def _copy(self, name: str, target: str, node: str) -> None:
        with self._open(name) as file:
            is_gone = file.read(1) == files.LOCKED and self._is_free(file, node)
            data = os.pread(file.fileno(), _MOST_BYTES, 0)
        if not (data and _NOTES.fullmatch(target)) or self._closed.is_set():
            return
        if name not in self._copies:
            self._copies[name] = _held(self._private / target)
        if data != self._copied.get(name):
            os.pwrite(self._copies[name].fileno(), data[1:], 0)
            if data[1:]:
                self._copies[name].truncate(len(data) - 1)
            self._copied[name] = data
        if is_gone or data[:1] == files.CLOSED:
            os.unlink(self._folder / name)
            self._copies.pop(name).close()
            del self._copied[name]

    def _is_free(self, file: IO[bytes], node: str) -> bool:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            self._nodes_with_locks.add(node)
        except OSError:
            pass
        else:
            return node in self._nodes_with_locks
        return False


def _held(path: Path) -> IO[bytes]:
    """With a lock of the open file: one of the process would not stand against the agent's own tries."""
    path.parent.mkdir(exist_ok=True)
    # Not emptied: a process on this node may have it mapped.
    file = open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0)  # noqa: SIM115
    fcntl.fcntl(file, fcntl.F_OFD_SETLKW, struct.pack("hhqqq", fcntl.F_RDLCK, 0, 0, 0, 0))
    return file
