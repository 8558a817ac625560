"""The agent's answers, as the ranks share them. A tuple passes between ranks as a list, from which it is made again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.match import Match


class Welcome(NamedTuple):
    """The answer to a loop that begins."""

    stage_taken: bool = False
    stage_in_doubt: bool = False
    other_command: bool = False
    stop_due: bool = False
    # Until the job's end, if it has one.
    seconds_left: float | None = None
    match: Match | None = None
    # Newest first.
    checkpoints: Sequence[Checkpoint] = ()
    abandoned: Sequence[Checkpoint] = ()

    def shared(self) -> list[Any]:
        return [*self[:-2], *(list(map(vars, listed)) for listed in self[-2:])]

    @classmethod
    def of(cls, shared: list[Any]) -> Welcome:
        *flags, match = shared[:-2]
        lists = ([Checkpoint(**fields) for fields in listed] for listed in shared[-2:])
        return cls._make([*flags, match and Match(*match), *lists])


class Recorded(NamedTuple):
    # It is safely in the ledger.
    written: bool = False
    goes_back: bool = False


class Stop(NamedTuple):
    reason: str = "a signal came"
    # By the job's owner, so no save should start.
    cancelled: bool = False


class Requeue(NamedTuple):
    accepted: bool
    message: str
