"""The way to the agent from where its socket cannot be seen: files in the mailbox, a private folder of the run.

A network file system promises only that a file, once closed or synced, shows whole to whoever opens it next. So the
caller makes every file, and each look at one opens it anew.
"""

from __future__ import annotations

import contextlib
import os
import time

from bridge_client._protocol.codes import CallFailed, Code
from bridge_client._protocol.letters import CALL, IDLE_SECONDS, METHODS, letter, opened

_LOOK_SECONDS = 0.03


def create(mailbox: str, prefix: str) -> tuple[str, int]:
    """A new file's path and descriptor. Names sort by age."""
    path = f"{mailbox}/{prefix}{time.time_ns()}-{os.urandom(4).hex()}"
    return path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def call(mailbox: str, method: str, request: bytes, seconds: float) -> bytes:
    deadline, sent, path = time.monotonic() + IDLE_SECONDS + seconds, letter(METHODS.index(method), request), ""
    try:
        path, descriptor = create(mailbox, CALL)
        with open(descriptor, "wb") as file:
            file.write(sent)
        while (reply := _reply(path, len(sent))) is None:
            if time.monotonic() > deadline:
                raise CallFailed(Code.DEADLINE_EXCEEDED)
            time.sleep(_LOOK_SECONDS)
    except OSError as error:
        raise CallFailed(Code.UNAVAILABLE, error.strerror or "") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
    if reply[0] != Code.OK:
        raise CallFailed(reply[0], reply[1].decode())
    return reply[1]


def _reply(path: str, at: int) -> tuple[int, bytes] | None:
    with open(path, "rb") as file:
        return opened(file.read()[at:])
