"""Tells a job in which nothing would be saved, while there is time to change that."""

from __future__ import annotations

import math

from host_agent.core import events as e
from host_agent.core.state import State, Turn
from host_agent.settings import format_duration

# A run that has had a loop before is only slow to start.
_FIRST_SECONDS, _KNOWN_SECONDS = 60.0, 300.0
_REMEDIES = (
    "  Lightning and the Hugging Face Trainer need no change. Likely causes there: training has not begun; "
    "REQUEUE_BRIDGE_CALLBACK is off; srun --export or ENROOT_CONFIG_PATH dropped the hook. "
    "Run `bridge-requeue status` where the training runs",
    "  A loop of your own needs these lines, where save(path) and load(path) are yours, and load gives the step:",
    "      from bridge_client import Bridge, Interrupted",
    "      with Bridge() as bridge:  # for several ranks: bridge_client.distributed.DistributedBridge",
    "          checkpoint = bridge.resume_checkpoint()",
    "          first = load(checkpoint.path) if checkpoint else 0",
    "          bridge.keep_random_state()",
    "          for step in range(first, steps):",
    "              if bridge.stop_requested():",
    "                  bridge.request_requeue(bridge.save_checkpoint(save, step), step)",
    "                  raise Interrupted",
    "              if bridge.save_requested():",
    "                  bridge.save_checkpoint(save, step)",
    "              ...  # one step of training",
    "  A program that saves on a signal needs: bridge-agent run --notify-signal USR2 --requeue-on-exit STATUS",
)


def patience(state: State) -> float:
    usual = _KNOWN_SECONDS if _was_protected(state) else _FIRST_SECONDS
    return min(usual, (state.job.deadline - state.job.start) / 4)


def look(turn: Turn, _: e.Timer) -> None:
    turn.change(client_by=math.inf)
    waited = format_duration(round(turn.now - turn.state.launch.began_at))
    why = f"no client has connected in {waited}, so a stop or a crash would lose all its work"
    _warn(turn, f"warning: this job is NOT protected: {why}")


def finished(turn: Turn) -> None:
    """A short trial is over before the timer, and the week-long run is submitted next."""
    if not _was_protected(turn.state):
        _warn(turn, "note: this job was NOT protected: no client connected, so a longer run would save nothing")


def called(turn: Turn) -> None:
    if not turn.state.launch.loops.has_called:
        turn.change_loops(has_called=True)
        if turn.state.was_warned_of_no_client:
            turn.change(was_warned_of_no_client=False)
            turn.say("a client has connected after all, so that warning no longer holds")


def _was_protected(state: State) -> bool:
    return bool(state.run.stages)


def _warn(turn: Turn, line: str) -> None:
    state, settings = turn.state, turn.state.setup.settings
    if state.launch.loops.has_called or state.was_warned_of_no_client or settings.notify_signal:
        return
    # Such a program keeps its own time and checkpoints.
    if not settings.requeue_on_exit:
        turn.change(was_warned_of_no_client=True)
        turn.effects += map(e.Say, [line, *_REMEDIES])
