"""When a loop should save and train on.

A save costs its stall, and a failure costs half a period on average. The sum is least where the period is the root of
twice the stall times the mean time between failures (MTBF), which is Young's rule.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from host_agent.core import calls, commands, records, timing
from host_agent.core.records import Checkpoint, Fault, Outcome
from host_agent.core.run import Attempt, Run
from host_agent.core.state import Clock, State, Turn
from host_agent.settings import format_duration

_FIRST_SECONDS = 60.0
# So that the storage is left to others for nine tenths of the time.
_WRITES_IN_A_PERIOD = 10
# In seconds, and as a share of the MTBF, whichever is shorter. At the shortest, failures cost a thousandth of the time.
_SHORTEST, _UNTIMED = (60.0, 1 / 480), (1800.0, 1 / 16)
_RECENT_SAVES = 5
# One may still be on its way.
_TRIES_IN_THE_BACKGROUND = 2
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_ORDERLY = (Outcome.FINISHED, Outcome.CANCELLED)


class Period(NamedTuple):
    seconds: float
    why: str


def period(state: State, stage: str) -> Period:
    """Of a stage that has a clock."""
    if (given := state.setup.settings.save_every) is not None:
        return Period(given, "set by --save-every")
    (mtbf, rate), clock = _mtbf(state, stage), state.launch.saves.clocks[stage]
    if (costs := _costs(state.run, stage, clock)) is None:
        return Period(min(_UNTIMED[0], _UNTIMED[1] * mtbf), "no save has been timed yet")
    stall, write = costs
    return max(
        Period(math.sqrt(2 * stall * mtbf), f"that loses least, with a stall of {format_duration(stall)} and {rate}"),
        Period(_WRITES_IN_A_PERIOD * write, f"a write takes {format_duration(write)}, and may take 10% of the time"),
        Period(min(_SHORTEST[0], _SHORTEST[1] * mtbf), f"more often would gain under 0.1%, with {rate}"),
    )


def save_in(turn: Turn, call: calls.Poll, stage: str) -> float | None:
    clock = turn.state.launch.saves.clocks.get(stage)
    if (call.claim and isinstance(call, calls.Hello)) or (call.can_save and clock is None):
        _set(turn, stage, clock := Clock(turn.now))
    if call.save_taken:
        clock = clock or Clock(turn.now)
        _set(turn, stage, Clock(turn.now, clock.taken + 1, clock.tries + 1, has_saved=True))
        _announce(turn, stage)
    state = turn.state
    if not call.can_save or state.cause or state.suspicion:
        return None
    due = turn.now if commands.wants_a_save(state, stage) else _due(state, stage, turn.now)
    return max(0.0, due - turn.now) if due < math.inf else None


def saved(turn: Turn, checkpoint: Checkpoint) -> None:
    """Also one that the script's framework has made by itself."""
    since = turn.now - checkpoint.background_seconds
    clock = turn.state.launch.saves.clocks.get(checkpoint.stage, Clock(since))
    tries = clock.tries if checkpoint.stall_seconds is None else 0
    _set(turn, checkpoint.stage, Clock(max(since, clock.since), clock.taken, tries, has_saved=True))


def _set(turn: Turn, stage: str, clock: Clock) -> None:
    saves = turn.state.launch.saves
    turn.change_saves(clocks={**saves.clocks, stage: clock})
    if saves.history is None:
        earlier = [one for one in turn.state.run.attempts[:-1] if one.training or one.checkpoint]
        turn.change_saves(history=(turn.now - sum(map(_seconds_trained, earlier)), sum(map(_has_failed, earlier))))


def _due(state: State, stage: str, now: float) -> float:
    """The first comes early: it times the storage, and finds what would make the save at a stop fail.

    An array's tasks tend to start together. Each puts its first save off by a share of its own, and its second by the
    same share of a whole period.
    """
    clock, usual, measured = state.launch.saves.clocks[stage], period(state, stage).seconds, timing.measured(state)
    if usual == math.inf:
        return math.inf
    first = min(usual, max(_FIRST_SECONDS, _WRITES_IN_A_PERIOD * (measured.save or 0.0)))
    index = state.job.array_index
    share = int(index) * _GOLDEN_RATIO % 1 if index.isdecimal() else 0.0
    wait = usual + share * (usual - first) * (clock.taken == 1) if clock.has_saved else first * (1 + share)
    # The stop would have to wait for that write, and then save all the same.
    is_too_late = measured.write and max(now, clock.since + wait) + measured.write > timing.stop_time(state)
    return math.inf if is_too_late else clock.since + wait


def _costs(run: Run, stage: str, clock: Clock) -> tuple[float, float] | None:
    """The stall and the whole time of the stage's next periodic save.

    Saves at a stop and the framework's own hold training up throughout, so they tell only where ours do too.
    """
    timed = [one for one in run.stage(stage).checkpoints.values() if one.save_seconds is not None]
    background = [one for one in timed if one.stall_seconds is not None and clock.tries < _TRIES_IN_THE_BACKGROUND]
    if not (recent := (background or timed)[-_RECENT_SAVES:]):
        return None
    # The median, since a launch's first also allocates the buffers.
    stall = sorted(one.held_up_seconds for one in recent)[(len(recent) - 1) // 2]
    return stall, sum(one.save_seconds or 0.0 for one in recent) / len(recent)


def _mtbf(state: State, stage: str) -> tuple[float, str]:
    """With its basis in words. `--mtbf` counts as if the run had had one more failure, after so long."""
    saves, prior = state.launch.saves, state.setup.settings.mtbf
    assert saves.history is not None
    began, failures = saves.history
    trained = max(0.0, saves.clocks[stage].since - began - sum(long for _, long in state.launch.suspensions))
    mtbf = (prior + trained) / (1 + failures)
    basis = f"from --mtbf {format_duration(prior)}, and {failures or 'none'} in {format_duration(trained)} of this run"
    return mtbf, f"a failure every {format_duration(mtbf)} ({basis})"


def _seconds_trained(launch: Attempt) -> float:
    began = next(iter(launch.training.values()), launch.client)
    ended = launch.decision or launch.checkpoint
    return max(0.0, records.seconds(ended.time) - records.seconds(began.time)) if began and ended else 0.0


def _has_failed(launch: Attempt) -> bool:
    """Whether it ended in a way that loses the steps since the last periodic save."""
    if launch.failures:
        return launch.failures[0].fault is not Fault.EXIT
    stop, last = launch.stop, launch.checkpoint
    if launch.has_asked or launch.outcome in _ORDERLY or (stop and last and _answers(last, stop)):
        return False
    # With no decision, the agent has died too.
    return bool(stop) or launch.decision is None


def _answers(checkpoint: Checkpoint, stop: records.Stop) -> bool:
    return checkpoint.stall_seconds is None and checkpoint.time >= stop.time


def _announce(turn: Turn, stage: str) -> None:
    """Once it rests on a periodic save, and then only when it has changed much: a week has thousands."""
    saves = turn.state.launch.saves
    if turn.state.setup.settings.save_every is None and saves.clocks[stage].taken > 1:
        seconds, why = period(turn.state, stage)
        if not saves.announced / 2 <= seconds <= saves.announced * 2:
            turn.say(f"saving every {format_duration(seconds)}: {why}")
            turn.change_saves(announced=seconds)
