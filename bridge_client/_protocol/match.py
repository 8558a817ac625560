"""The agent's answer to a fit's fingerprint, which both sides hold in this form."""

from collections.abc import Sequence
from typing import NamedTuple


class Match(NamedTuple):
    """What the agent made of a fit's fingerprint. `bridge.proto` explains the fields."""

    stage: str = ""
    remarks: Sequence[str] = ()
    refusal: str = ""
    changes: Sequence[str] = ()
    unmarked: bool = False
    run_had_finished: bool = False
    left_behind: bool = False
    repeats_start: bool = False
    saved_stages: int = 0
    final_bytes: int = 0
    awaited: Sequence[str] = ()
    then_draws: str = ""
