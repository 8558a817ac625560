"""The way to the agent from where its socket cannot be seen: files in the mailbox, a private folder of the run.

A network file system promises only that a file, once closed or synced, shows whole to whoever opens it next. So the
caller makes every file, and each look at one opens it anew.
"""

from __future__ import annotations

import contextlib
import os
import struct
import time
import zlib

from bridge_client._transport.unary import CallFailed, Code

CALL = "call-"
METHODS = ("GetStatus", "RecordCheckpoint", "RequestRequeue")
# How often the agent looks into a mailbox that nobody has used of late.
IDLE_SECONDS = 1.0
_LOOK_SECONDS = 0.03
_HEAD = struct.Struct("!BII")


def letter(kind: int, content: bytes) -> bytes:
    """A call's file holds one with the method and the request. The agent adds one with the code and the reply."""
    return _HEAD.pack(kind, len(content), zlib.crc32(content, 1)) + content


def opened(data: bytes) -> tuple[int, bytes] | None:
    """None until it is whole."""
    kind, size, checksum = _HEAD.unpack_from(data.ljust(_HEAD.size, b"\0"))
    content = data[_HEAD.size : _HEAD.size + size]
    return (kind, content) if len(content) == size and zlib.crc32(content, 1) == checksum else None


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
