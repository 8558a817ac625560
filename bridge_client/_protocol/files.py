"""The files through which a process shows the agent what it cannot say in a call: their names and layouts."""

from __future__ import annotations

import enum
import struct
from dataclasses import dataclass

LEFT_REQUEST = "request.pb"
NOTE = "note@"
# The first byte of one in the mailbox. Not every shared file system has locks, so there an end is also spelled out.
LOCKED, UNLOCKED, CLOSED = b"L", b"U", b"C"
# Beats, work, and the step or -1; and whether the loop has ended in a way that no signal can have caused.
HEARTBEAT = struct.Struct("qqq?")
# The folder of the exit records.
EXIT_RECORDS = "processes"
# Among the reports: the folder of the exceptions that have ended Pythons.
UNCAUGHT = "uncaught"
# Of the JSON in an exit record, and at the head of a report.
JSON_BYTES = 4096


def heartbeat(claim: str) -> str:
    """The name of the file that a loop keeps locked for as long as it lives."""
    return f"heartbeat-{claim.encode().hex()}"


@dataclass
class ExitRecord:
    """What holds if the process goes now."""

    rank: int
    node: str
    pid: int
    in_loop: bool = False
    # An exception's text, or else a deliberate exit's status. The status of `Interrupted` is left out.
    error: str = ""
    status: int | None = None
    failed_at: float = 0.0
    step: int | None = None
    # The failure ends the process: the program cannot catch it, or has not.
    is_fatal: bool = False
    # Python has begun its exit, so nothing has killed the program.
    has_exited: bool = False
    # The latest loop, and whether that has raised or was never closed.
    claim: str = ""
    loop_broke: bool = False
    # The program's own answer to this signal may have ended its work.
    signal: int = 0
    is_warning: bool = False

    @property
    def is_bad(self) -> bool:
        """Whether the process must not count as finished."""
        return self.in_loop or self.is_fatal or bool(self.signal)


@dataclass
class Uncaught:
    """The exception that has ended a Python of the job, with or without a client. The job may have gone on after it."""

    error: str
    rank: int | None
    node: str
    # It was still a member of a process group.
    in_group: bool
    # The process's start, the exception, and the last sign of life in its exit.
    began_at: float
    failed_at: float
    ended_at: float
    # The exception that was being handled when this one was raised.
    cause: str = ""


class Stance(enum.IntEnum):
    """What a rank does while its loop stands still."""

    # It works, or waits for something that may yet answer.
    UNCLEAR = 0
    # For other ranks.
    WAITS = 1
    # For something inside itself, where nothing is at work.
    STUCK = 2
    # And none of its threads can ever wake.
    DEADLOCKED = 3


@dataclass
class Sample:
    """Of a loop that stands still: when, how far it had come, and whether the process is busy all the same."""

    taken_at: float = 0.0
    beats: int = 0
    collectives: int = 0
    moving: bool = False
    stance: int = Stance.UNCLEAR
    # Of its process group.
    ranks: int = 1
