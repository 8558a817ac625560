"""When a loop should save and train on."""

from __future__ import annotations

import math

from host_agent.core import calls, commands, timing
from host_agent.core.state import State, Turn

_FIRST_SECONDS, _USUAL_SECONDS = 60.0, 1800.0
# So that saves take 2% of the time at most.
_SAVES_IN_A_PERIOD = 50


def period(state: State, is_first: bool) -> float:
    """The first comes early: it times the storage, and finds what would make the save at a stop fail."""
    given, affordable = state.setup.settings.save_every, _SAVES_IN_A_PERIOD * (timing.measured(state).save or 0.0)
    usual = max(_USUAL_SECONDS, affordable) if given is None else given
    return min(usual, max(_FIRST_SECONDS, affordable)) if is_first and usual < math.inf else usual


def restart_clock(turn: Turn, stage: str, is_first: bool = False) -> None:
    turn.change_saves(clocks={**turn.state.launch.saves.clocks, stage: (turn.now, is_first)})


def save_in(turn: Turn, call: calls.Poll, stage: str) -> float | None:
    begins = bool(call.claim) and isinstance(call, calls.Hello)
    if call.save_taken or begins or (call.can_save and stage not in turn.state.launch.saves.clocks):
        restart_clock(turn, stage, is_first=not call.save_taken)
    if not call.can_save or turn.state.cause or turn.state.suspicion:
        return None
    since, is_first = turn.state.launch.saves.clocks[stage]
    due = turn.now if commands.wants_a_save(turn.state, stage) else since + period(turn.state, is_first)
    return max(0.0, due - turn.now) if due < math.inf else None
