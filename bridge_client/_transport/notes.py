"""Files in which a process shows the agent what holds if it goes now. Their locks die with it."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
from urllib.parse import quote

from bridge_client._protocol import environment
from bridge_client._protocol.files import CLOSED, LOCKED, NOTE, UNLOCKED
from bridge_client._transport import mail


class Note:
    """Lies beside the socket, or in the `mailbox`, from which the agent copies it there. Raises `OSError`."""

    def __init__(self, name: str, mailbox: str = "") -> None:
        self._content = b""
        if mailbox:
            self._state, (_, descriptor) = UNLOCKED, mail.create(mailbox, _prefix(name))
        else:
            path = os.path.join(os.path.dirname(environment.socket_path()), name)
            # Not emptied: another process may have it mapped, and would get a SIGBUS.
            self._state, descriptor = b"", os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._file = open(descriptor, "r+b", 0)  # noqa: SIM115
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH)
            self._state = self._state and LOCKED
        except OSError:
            if not mailbox:
                # Unlocked, it would say that the process is gone.
                os.unlink(path)
                raise
        self.write(b"")

    def write(self, content: bytes) -> None:
        """In the mailbox, no shorter than before."""
        self._content = content
        os.pwrite(self._file.fileno(), self._state + content, 0)
        if self._state:
            os.fsync(self._file.fileno())
        elif content:
            self._file.truncate(len(content))

    def mapped(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), len(self._content))

    def close(self) -> None:
        with contextlib.suppress(OSError), self._file:
            self._state = self._state and CLOSED
            self.write(self._content)


def _prefix(name: str) -> str:
    return NOTE + "".join(f"{quote(part, safe='')}@" for part in (name, os.uname().nodename))
