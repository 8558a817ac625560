"""Keeps the books on a launch's loops: which are open or saving, and how each has ended."""

from __future__ import annotations

import math

from host_agent.core import calls, hangs, records, stops
from host_agent.core import events as e
from host_agent.core.job import Cause
from host_agent.core.state import LoopState, Turn


def follow(turn: Turn, call: calls.Poll) -> None:
    launch, loops, claim = turn.state.launch, turn.state.launch.loops, call.claim
    if isinstance(call, calls.Hello):
        hangs.progress(turn)
        turn.change_loops(open=loops.open | {claim}, state=LoopState.OPEN)
        turn.change_deaths(last_at=-math.inf)
        turn.change_saves(unsaved_since=turn.now if claim else launch.saves.unsaved_since)
    elif isinstance(call, calls.Saving) and turn.state.cause is not Cause.CANCELLED:
        turn.change_saves(under_way={claim: turn.now, **launch.saves.under_way})
    elif isinstance(call, calls.Heartbeat) and claim in launch.saves.under_way:
        not_saving(turn, claim)
    elif isinstance(call, calls.Goodbye):
        close(turn, claim)
        _note_the_end(turn, claim, ran_to_its_end=True)
        turn.change_loops(state=LoopState.DONE if loops.state is LoopState.OPEN else loops.state)
    if turn.state.cause and loops.told_at is None:
        turn.change_loops(told_at=turn.now)


def gone(turn: Turn, event: e.LoopGone) -> None:
    state, loops = turn.state, turn.state.launch.loops
    if event.claim in loops.open:
        close(turn, event.claim, was_cut_off=True)
        # No loop hears of the clock until Slurm has borne it out.
        suspected = state.suspicion and not (event.by_itself and state.suspicion.cause is Cause.CLOCK)
        turn.change_loops(state=LoopState.BROKEN, cut_short=loops.cut_short or bool(state.cause or suspected))
        if event.by_itself:
            _note_the_end(turn, event.claim)
        else:
            turn.change_deaths(last_at=turn.now)


def died(turn: Turn, event: e.Died) -> None:
    if event.signal:
        stops.hear(turn, event.signal, event.is_warning, Cause.TASK_TERMINATED)
        turn.change_loops(cut_short=True)
    elif (event.in_loop or turn.state.setup.script.drops_statuses) and turn.state.launch.deaths.unhandled is None:
        turn.change_deaths(unhandled=event)


def _note_the_end(turn: Turn, claim: str, ran_to_its_end: bool = False) -> None:
    for stage, owner in turn.state.launch.claims.by_stage.items():
        if owner == claim and turn.state.run.stage(stage).cut_off_in:
            turn.write(records.Done(turn.time, stage, ran_to_its_end))


def after_a_death(turn: Turn, claim: str) -> None:
    """A script that has seen the failure, and then trains again, has dealt with it."""
    if (death := turn.state.launch.deaths.unhandled) is None:
        return turn.change_deaths(handled_at=turn.now)
    # torchrun starts the same loop again.
    if claim == death.claim or not turn.state.setup.script.drops_statuses:
        turn.say(f"warning: a training process {death.how}, and the script has gone on; check that you meant that")
        turn.change_deaths(unhandled=None, handled_at=turn.now, was_outlived=True)


def close(turn: Turn, claim: str, was_cut_off: bool = False) -> None:
    not_saving(turn, claim)
    if claim in turn.state.launch.loops.open:
        hangs.progress(turn, was_cut_off)
        turn.change_loops(closed_at=turn.now)
    turn.change_loops(open=turn.state.launch.loops.open - {claim})


def not_saving(turn: Turn, claim: str | None) -> None:
    saving = turn.state.launch.saves.under_way
    turn.change_saves(under_way={other: since for other, since in saving.items() if other != claim})
