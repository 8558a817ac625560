"""The files through which a process shows the agent what it cannot say in a call: their names and layouts."""

from __future__ import annotations

import struct
from dataclasses import dataclass

LEFT_REQUEST = "request.pb"
NOTE = "note@"
# The first byte of one in the mailbox. Not every shared file system has locks, so there an end is also spelled out.
LOCKED, UNLOCKED, CLOSED = b"L", b"U", b"C"
# The folder of the exit records, and the size of one.
EXIT_RECORDS, EXIT_RECORD_BYTES = "processes", 4096
# Beats, work and step.
HEARTBEAT = struct.Struct("qqq")
# Of a report, before its stacks.
HEAD_BYTES = 4096


def lifeline(claim: str) -> str:
    """The name of the note that a loop keeps for as long as it lives.

    It is empty, unless the loop has ended in a way that no signal can have caused.
    """
    return f"loop-{claim.encode().hex()}"


def heartbeat(claim: str) -> str:
    """Beside the socket."""
    return f"heartbeat-{claim.encode().hex()}"


@dataclass
class Facts:
    rank: int
    node: str
    pid: int
    in_loop: bool = False
    # An exception's text, or else a deliberate exit's status.
    error: str = ""
    status: int | None = None
    failed_at: float = 0.0
    step: int | None = None
    # The script cannot catch the exception, or has not.
    is_fatal: bool = False
    # Python has begun its exit, so nothing has killed the script.
    has_exited: bool = False
    # Written while the loop stands still: when, how far it had come, and whether the process is busy all the same.
    sampled_at: float = 0.0
    beats: int = 0
    collectives: int = 0
    moving: bool = False
