"""Tells a job in which nothing would be saved, while there is time to change that."""

from __future__ import annotations

import math

from host_agent.core import events as e
from host_agent.core.state import State, Turn
from host_agent.settings import format_duration

_PATIENCE_SECONDS = 60.0
_REMEDIES = (
    "  A loop of your own needs three lines (docs/own-loop.md):",
    "      from bridge_client import Resumable",
    "      with Resumable(model=model, optimizer=optimizer) as run:",
    "          for epoch in run.epochs(epochs):",
    "              for index, batch in run.enumerate(loader):",
    "                  ...  # one step of training",
    "  A program that saves and resumes by itself needs an option (docs/own-checkpoints.md):",
    "      bridge-agent run --checkpoints 'out/*.pt', and the newest whole one is in $REQUEUE_BRIDGE_CHECKPOINT",
    "  Lightning and the Hugging Face Trainer need no change. Likely causes there: training has not begun; "
    "REQUEUE_BRIDGE_CALLBACK is off; srun --export or ENROOT_CONFIG_PATH dropped the hook. "
    "Run `bridge-requeue status` where the training runs",
)
_IN_SHORT = (
    "if the script saves and resumes by itself, name its files with --checkpoints (docs/own-checkpoints.md); "
    "a loop of your own needs Resumable (docs/own-loop.md)"
)


def wait_anew(turn: Turn) -> None:
    """As a launch begins, and around a command of `once`. A run that has had a loop before is only slow to start."""
    state = turn.state
    patience = min(_PATIENCE_SECONDS, (state.job.deadline - state.job.start) / 4, state.setup.settings.start_within)
    is_excused = _was_protected(state) or state.launch.once
    turn.change(client_by=math.inf if is_excused else turn.now + patience, client_awaited_since=turn.now)


def look(turn: Turn, _: e.Timer) -> None:
    state, waited = turn.state, turn.now - turn.state.client_awaited_since
    if _is_looked_after(state) or _was_protected(state):
        return turn.change(client_by=math.inf)
    within = format_duration(round(waited))
    if state.setup.settings.checkpoints:
        why = f"{_no_checkpoint(state)} after {within}, so a stop or a crash would lose all its work"
        _warn(turn, f"warning: this job is NOT protected yet: {why}")
    else:
        why = f"no client has connected in {within}, so a stop or a crash would lose all its work"
        _warn(turn, f"warning: this job is NOT protected: {why}")
    is_over = waited >= (most := state.setup.settings.start_within) - 0.001
    turn.change(client_by=math.inf if is_over else state.client_awaited_since + most)
    turn.change_launch(is_given_up=is_over)


def finished(turn: Turn) -> None:
    """A short trial is over before the timer, and the week-long run is submitted next."""
    state = turn.state
    if _was_protected(state) or _is_looked_after(state) or state.run.done:
        return
    if state.setup.settings.checkpoints:
        turn.say(f"note: this job was NOT protected: {remedy(state)}")
    else:
        _warn(turn, "note: this job was NOT protected: no client connected, so a longer run would save nothing")


def called(turn: Turn) -> None:
    if not turn.state.launch.loops.has_called:
        turn.change_loops(has_called=True)
        protected(turn, "a client has connected")


def protected(turn: Turn, how: str) -> None:
    if turn.state.is_unprotected:
        turn.change(is_unprotected=False)
        turn.say(f"{how} after all, so that warning no longer holds")


def remedy(state: State, then: str = "") -> str:
    """For the end of a run that nothing has protected; else empty. `then` joins it to what follows."""
    if _was_protected(state) or any(one.client for one in state.run.attempts):
        return ""
    if state.setup.settings.checkpoints:
        return f"{_no_checkpoint(state)}; check that it names what the program saves{then}"
    return _IN_SHORT + then


def too_late(state: State) -> str:
    lacking = _no_checkpoint(state) if state.setup.settings.checkpoints else "no client connected"
    limit = format_duration(state.setup.settings.start_within)
    return f"{lacking} within {limit}; if it only needs longer, raise --start-within"


def _no_checkpoint(state: State) -> str:
    pattern, doubt = state.setup.settings.checkpoints, state.launch.own.doubt
    if doubt:
        return f"--checkpoints {pattern} has no match that is whole ({doubt})"
    return f"nothing new matches --checkpoints {pattern}"


def _was_protected(state: State) -> bool:
    return bool(state.run.stages)


def _is_looked_after(state: State) -> bool:
    """A program that is notified saves then, and one with a status for "continue me" keeps its own time."""
    settings, launch = state.setup.settings, state.launch
    if launch.loops.has_called or settings.notify_signal:
        return True
    return bool(state.run.own_saves or launch.own.saved_at) if settings.checkpoints else bool(settings.requeue_on_exit)


def _warn(turn: Turn, line: str) -> None:
    if not turn.state.is_unprotected:
        turn.change(is_unprotected=True)
        hint = (
            "  All is well if its first save is still to come. If not, check the pattern: "
            f"one that is relative begins in {turn.state.job.work_dir} (docs/own-checkpoints.md)",
        )
        turn.effects += map(e.Say, [line, *(hint if turn.state.setup.settings.checkpoints else _REMEDIES)])
