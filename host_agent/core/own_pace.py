"""When a program that saves by itself will save next, and how late it may be ended."""

from __future__ import annotations

import math

from host_agent.core.job import RESERVE_SECONDS
from host_agent.core.state import State

_RECENT = 8
# The next save may come this much later than the slowest of the recent ones.
_LATE_SHARE, _LATE_SECONDS = 0.1, 0.5
# The start of a save is seen late by up to this share of the interval, and these seconds.
UNSEEN_SHARE, UNSEEN_SECONDS = 1 / 20, 5.0


def has_a_client(state: State) -> bool:
    """One that will answer a stop. A shell script has no loop to announce, and saves when it next asks."""
    client, loops = state.run.attempts[-1].client, state.launch.loops
    return bool(loops.open) or (loops.has_called and client is not None and not client.loop)


def is_in_charge(state: State) -> bool:
    """Whether `--checkpoints` times the stop. A loop goes first, and what follows one must show that it saves."""
    if not state.setup.settings.checkpoints or has_a_client(state):
        return False
    return not state.launch.loops.has_called or state.launch.own.saved_at > state.launch.loops.closed_at


def interval(state: State) -> float | None:
    """The longest recent time from one save to the next. Where none is known, that from a start to the first save."""
    known = [one.interval for one in state.run.own_saves[-_RECENT:] if one.interval]
    return max([*known, state.launch.own.interval], default=0.0) or start_up(state)


def start_up(state: State) -> float | None:
    """From the start of a launch to its first save."""
    known = [one.since_launch for one in state.run.own_saves if one.since_launch]
    return max([*known[-_RECENT:], state.launch.own.start_up]) or None


def last_start(state: State, margin: float = 0.0) -> float:
    """A save that begins later might not end in time."""
    if not state.job.end:
        return math.inf
    unseen = min(UNSEEN_SHARE * (interval(state) or 0.0), UNSEEN_SECONDS)
    # A folder that is made long before it is filled looks like a slow save.
    saving = min(2 * (_save_seconds(state) + unseen), (state.job.end - state.job.start) / 4)
    return state.job.end - max(margin, RESERVE_SECONDS + saving + 1.0)


def stop_time(state: State) -> float:
    latest, saved_at = last_start(state, state.setup.settings.min_margin), state.launch.own.saved_at
    next_at = saved_at + (1 + _LATE_SHARE) * (interval(state) or 0.0) + _LATE_SECONDS
    return min(saved_at, latest) if saved_at and next_at - _save_seconds(state) > latest else latest


def _save_seconds(state: State) -> float:
    return max((one.save_seconds or 0.0 for one in state.run.own_saves[-_RECENT:]), default=0.0)
