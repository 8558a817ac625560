"""What the run's owner asks for from a login node: a stop, or a save."""

from __future__ import annotations

from bridge_client._protocol.work import Work
from host_agent.core import calls, own_pace, stops
from host_agent.core import events as e
from host_agent.core.job import Cause
from host_agent.core.records import Checkpoint
from host_agent.core.state import State, Turn

# A loop passes over a save where it has one of that step. And it tells of a try as it begins, so two have failed.
_TRIES = 3
_CALLS_WITHOUT_ASKING = 3
_NEVER_ASKS = (
    "the script never asks whether to save; have its loop call `bridge.save_requested()` or `bridge-requeue save-due`"
)


def stop(turn: Turn, _: e.StopCommand) -> None:
    if not turn.state.is_stopped:
        turn.change(is_stopped=True)
        turn.say("the run's owner has stopped it, so it will not continue until it is resumed")
        stops.stop(turn, Cause.OWNER)


def nobody_will_save(state: State) -> bool:
    launch = state.launch
    return launch.watchdog.is_hang or not (
        own_pace.has_a_client(state) or own_pace.is_in_charge(state) or launch.notified
    )


def save(turn: Turn, command: e.SaveCommand) -> None:
    claims, loops = turn.state.launch.claims.by_stage, turn.state.launch.loops
    turn.say("the run's owner asks for a save")
    turn.change(save_commands={**turn.state.save_commands, command.name: 0})
    turn.change_own(asked_at=turn.now)
    turn.change_saves(owed=frozenset(stage for stage, claim in claims.items() if claim in loops.open))


def wants_a_save(state: State, stage: str) -> bool:
    return bool(state.save_commands) or stage in state.launch.saves.owed


def polled(turn: Turn, call: calls.Poll, stage: str) -> None:
    saves, work = turn.state.launch.saves, turn.state.launch.watchdog.work.get(call.claim)
    # Our own adapters always come to ask. Of a plain loop, it shows once it has been round.
    is_plain = isinstance(call, calls.Heartbeat) and call.has_looped and work in (None, Work.LOOP)
    is_shell = type(call) is calls.Poll and not call.wants_checkpoints
    if saves.calls_without_asking is not None:
        count = saves.calls_without_asking + bool(is_plain or is_shell)
        turn.change_saves(calls_without_asking=None if call.can_save else count)
    if call.save_taken:
        turn.change_saves(owed=saves.owed - {stage})
        # Loops that run side by side take the same command up.
        if not turn.state.launch.saves.owed & {*turn.state.launch.saves.clocks}:
            turn.change(save_commands={name: tries + 1 for name, tries in turn.state.save_commands.items()})


def saved(turn: Turn, checkpoint: Checkpoint) -> None:
    if turn.now - checkpoint.background_seconds < turn.state.launch.own.asked_at:
        # It was being written already, and lacks the steps that the owner wants. But no try has failed.
        return turn.change(save_commands=dict.fromkeys(turn.state.save_commands, 0))
    turn.change_saves(owed=turn.state.launch.saves.owed - {checkpoint.stage})
    _answer(turn, path=checkpoint.path)


def refuse_hopeless_saves(turn: Turn) -> None:
    """Nobody should wait for a save that will not come."""
    state, launch, loops = turn.state, turn.state.launch, turn.state.launch.loops
    if not state.save_commands:
        return
    if max(state.save_commands.values()) >= _TRIES:
        _answer(turn, problem="the loop has tried, but recorded no checkpoint; the job's log says why")
    elif launch.watchdog.is_hang:
        _answer(turn, problem="the loop hangs; the job's log has its stacks, and `bridge-agent stop` would end it")
    elif own_pace.is_in_charge(state):
        if state.is_unprotected or (state.setup.settings.notify_signal and not own_pace.interval(state)):
            _answer(turn, problem="the program saves by itself and cannot be asked to, and no save of it is in sight")
    elif launch.claims.by_stage and not loops.open - {""}:
        newest = state.run.last_checkpoint()
        path = newest.path if newest and newest.final else ""
        _answer(turn, path, "" if path else "the script is outside its training loop; try again when it trains")
    elif (launch.saves.calls_without_asking or 0) >= _CALLS_WITHOUT_ASKING:
        _answer(turn, problem=_NEVER_ASKS)
    elif not loops.has_called and (state.is_unprotected or state.setup.settings.notify_signal):
        _answer(turn, problem="no training loop has called the agent; if the script is still starting, try again later")


def _answer(turn: Turn, path: str = "", problem: str = "") -> None:
    turn.effects += [e.SaveAnswer(name, path, problem) for name in turn.state.save_commands]
    turn.change(save_commands={})
