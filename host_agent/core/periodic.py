"""When a loop should save and train on."""

from __future__ import annotations

import math

from bridge_client.v1 import bridge_pb2 as pb
from host_agent.core import commands, timing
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
    turn.change_loops(save_clocks={**turn.state.launch.loops.save_clocks, stage: (turn.now, is_first)})


def answer(turn: Turn, request: pb.GetStatusRequest, stage: str, status: pb.Status) -> None:
    begins = bool(request.claim) and request.activity == pb.ACTIVITY_STARTING
    if request.save_taken or begins or (request.can_save and stage not in turn.state.launch.loops.save_clocks):
        restart_clock(turn, stage, is_first=not request.save_taken)
    if request.can_save and not (turn.state.cause or turn.state.suspicion):
        since, is_first = turn.state.launch.loops.save_clocks[stage]
        if commands.wants_a_save(turn.state, stage):
            status.save_in = 0.0
        elif (due := since + period(turn.state, is_first)) < math.inf:
            status.save_in = max(0.0, due - turn.now)
