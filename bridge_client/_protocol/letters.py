"""A call as a file in the mailbox, and the limits of any call."""

from __future__ import annotations

import struct
import zlib

DEADLINE_SECONDS = 3.0
MAX_REQUEST_BYTES = 512 * 1024
CALL = "call-"
METHODS = ("GetStatus", "RecordCheckpoint", "RequestRequeue")
# How often the agent looks into a mailbox that nobody has used of late.
IDLE_SECONDS = 1.0
_HEAD = struct.Struct("!BII")


def letter(kind: int, content: bytes) -> bytes:
    """A call's file holds one with the method and the request. The agent adds one with the code and the reply."""
    return _HEAD.pack(kind, len(content), zlib.crc32(content, 1)) + content


def opened(data: bytes) -> tuple[int, bytes] | None:
    """None until it is whole."""
    kind, size, checksum = _HEAD.unpack_from(data.ljust(_HEAD.size, b"\0"))
    content = data[_HEAD.size : _HEAD.size + size]
    return (kind, content) if len(content) == size and zlib.crc32(content, 1) == checksum else None
