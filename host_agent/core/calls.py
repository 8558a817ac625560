"""The events that a client's calls become, and the replies. `runtime.protocol` translates, and the .proto explains."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Union

from bridge_client._protocol.match import Match
from host_agent.core.job import Cause
from host_agent.core.records import Checkpoint, Fit, Outcome


@dataclass(frozen=True)
class Poll:
    """A caller wants the `Status`. Each subclass also tells what its loop is doing."""

    stage: str = ""
    claim: str = ""
    identity: str = ""
    wants_checkpoints: bool = False
    can_save: bool = False
    save_taken: bool = False


@dataclass(frozen=True)
class Hello(Poll):
    """A loop begins. Where it is a fit, `stage` is only its name, and the `Match` gives its stage."""

    fit: Fit | None = None
    # The fit is training already, and can load nothing.
    has_begun: bool = False
    in_format_2: Fit | None = None


@dataclass(frozen=True)
class Heartbeat(Poll):
    # The loop has been from one safe point to the next.
    has_looped: bool = False


class Saving(Poll):
    """A save has begun."""


class Goodbye(Poll):
    """The loop ran to its end."""


class SignalSeen(NamedTuple):
    number: int
    is_warning: bool = False


class Stats(NamedTuple):
    """A loop repeats these figures of itself."""

    stage: str = ""
    claim: str = ""
    first_step: int | None = None
    last_step: int | None = None
    waits: Sequence[float] = ()
    unrecorded_save: float | None = None
    best: str = ""


class BatchDigest(NamedTuple):
    """Training has read this batch after the stage's newest checkpoint."""

    stage: str
    claim: str
    digest: str


class Saved(NamedTuple):
    checkpoint: Checkpoint


class SaveFailed(NamedTuple):
    stage: str
    why: str


class RequeueRequest(NamedTuple):
    stage: str = ""
    claim: str = ""
    step: int | None = None


class Once(NamedTuple):
    """A command of `bridge-requeue once` is about to begin, or has ended."""

    name: str
    key: str
    begins: bool
    has_succeeded: bool


class OnceReply(NamedTuple):
    is_done: bool


class Access(enum.Enum):
    GRANTED = "the caller may use its stage"
    OTHER_COMMAND = "it may, though the stage's owner had another identity before"
    TAKEN = "another claim owns the stage"
    IN_DOUBT = "the stage's checkpoints may be another loop's"


class Status(NamedTuple):
    run_id: str
    attempt: int
    job_id: str
    cause: Cause | None
    undecided: bool
    seconds_left: float | None
    access: Access
    match: Match | None
    save_in: float | None = None
    checkpoints: Sequence[Checkpoint] = ()
    abandoned: Sequence[Checkpoint] = ()


@dataclass(frozen=True)
class Recorded:
    """The core has taken a checkpoint's record."""

    goes_back: bool = False


class RequeueReply(NamedTuple):
    message: str
    # Where it is refused, how the run will end instead.
    refusal: Outcome | None = None


Call = Union[Poll, SignalSeen, Stats, BatchDigest, Saved, SaveFailed, RequeueRequest, Once]
Reply = Union[OnceReply, Status, Recorded, RequeueReply]
