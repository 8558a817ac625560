"""The phases that leave nothing of a launch: on this node, and after a failure on the others too."""

from __future__ import annotations

from host_agent.core import ending, own_saves, timing
from host_agent.core import events as e
from host_agent.core.job import TIMEOUT_SECONDS
from host_agent.core.records import Fault
from host_agent.core.state import Asked, Phase, Turn

# For the ranks' reports, whose disk may be stuck.
_PATIENT_SECONDS, _HURRIED_SECONDS = 8.0, 0.5


def begin(turn: Turn, why: str = "") -> None:
    state, launch = turn.state, turn.state.launch
    if why:
        turn.say(f"ending the workload: {why}")
    # When a task exits with an error, srun signals the slower nodes, and with them pyxis.
    after_pyxis = launch.status != 0 or launch.asked is not Asked.NO
    turn.change_launch(ended_at=turn.now)
    ended_badly = launch.status or launch.failure or launch.deaths.unhandled or state.setup.script.drops_statuses
    has_failed = bool(ended_badly) and launch.asked is not Asked.ACCEPTED and state.can_start_steps
    patience = _PATIENT_SECONDS if timing.can_wait(state, turn.now + TIMEOUT_SECONDS) else _HURRIED_SECONDS
    task = e.EndLaunch(after_pyxis, has_failed, patience, launch.status, launch.deaths.handled_at)
    turn.enter(Phase.TEARING_DOWN, task)


def launch_ended(turn: Turn, answer: e.Answer) -> None:
    state = turn.state
    # What looked like a hang may have begun with another rank's error.
    failure = answer.failure or state.launch.failure or own_saves.unexplained(state, answer)
    turn.change_launch(first_status=answer.status, step_error=answer.step_error, dead_node=answer.dead_node)
    turn.change_launch(failure=failure)
    # Another launch needs the ports and GPUs of this one.
    clears = state.setup.settings.recover and failure is not None and failure.fault is not Fault.EXIT
    # A later SIGTERM may yet put the blame on the workload, so its first task is taken to have crashed.
    probes = state.setup.job.nodes > 1 and ending.may_be_a_nodes_fault(state.with_launch(first_status=1))
    if answer.error or ((clears or probes) and not timing.can_reach_nodes(state, turn.now)):
        turn.change_launch(leftovers=True)
    elif clears or probes:
        return turn.enter(Phase.CLEARING, e.ClearNodes() if clears else e.Probe(turn.now))
    ending.ask_slurm(turn)


def nodes_reached(turn: Turn, answer: e.Answer) -> None:
    dead_node, leftovers = answer.dead_node or turn.state.launch.dead_node, answer.leftovers or bool(answer.error)
    turn.change_launch(nodes_alive=answer.nodes_alive, dead_node=dead_node, leftovers=leftovers)
    ending.ask_slurm(turn)
