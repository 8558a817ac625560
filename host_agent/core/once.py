"""The commands that a script runs with `bridge-requeue once`. One that has succeeded is progress, and stays done."""

from __future__ import annotations

from host_agent.core import calls, hangs, policy, records, unprotected
from host_agent.core.state import LoopState, State, Turn


def called(turn: Turn, call: calls.Once) -> None:
    is_done, running = call.key in turn.state.run.done, (turn.state.launch.once or frozenset()) - {call.key}
    if call.begins and not is_done:
        running |= {call.key}
    elif call.has_succeeded and not is_done and _hides_nothing(turn.state):
        turn.write(records.Once(turn.time, call.name, call.key))
        is_done = True
    turn.change_launch(once=running)
    if not turn.state.launch.loops.open:
        hangs.progress(turn)
    unprotected.wait_anew(turn)
    turn.do(calls.OnceReply(is_done))


def _hides_nothing(state: State) -> bool:
    """A script within the command may have passed over a stop, or over a crash of its training."""
    has_crashed = state.launch.deaths.unhandled or state.launch.loops.state is LoopState.BROKEN
    return policy.zero_means_done(state) and not has_crashed
