"""How long a launch may stand still before it counts as hung. A false alarm is worse than a late one."""

from __future__ import annotations

import math

from bridge_client._protocol.files import Stance
from bridge_client._protocol.work import REGULAR, Work
from host_agent.core import alerts, own_pace
from host_agent.core import events as e
from host_agent.core.job import Cause
from host_agent.core.records import Failure, Fault, seconds
from host_agent.core.state import LoopState, Phase, State, Turn
from host_agent.settings import format_duration

_HOUR = 3600.0
_FLOORS = {
    Work.STARTING: 6 * _HOUR,
    Work.STEP: 600.0,
    Work.EVALUATION: _HOUR / 2,
    Work.SAVE: _HOUR,
    Work.BETWEEN_EPOCHS: 2 * _HOUR,
    Work.LOOP: _HOUR / 2,
}
# Where the ranks show that none will get on: for one that is deadlocked, and for those that only seem so.
_CLEAR_FLOORS = {Stance.DEADLOCKED: 15.0, Stance.STUCK: 180.0}
# The time in which no loop is open, and the time until a launch's first step.
_OUTSIDE, START_UP = "outside", "start-up"
_OUTSIDE_FLOOR = _HOUR
# A given limit is meant for steps, and a loop's start has the checkpoint to load and its workers to start.
_LEAST_START_SECONDS = 60.0
_WITHOUT_A_NODE_SECONDS = 20.0
# torchrun kills its ranks this long after its SIGTERM, and srun after KillWait.
_TORCHRUN_KILL_SECONDS = 30.0
# Times the longest that was seen; the limit, for a rank that is still busy; and the limit that had been too short.
_SLACK, _BUSY, _AGAIN = 5, 12, 4


def beat(turn: Turn, event: e.Beat) -> None:
    launch = turn.state.launch
    if event.claim in launch.loops.open:
        progress(turn, was_cut_off=event.work is Work.DONE)
        work = {claim: one for claim, one in launch.watchdog.work.items() if claim in launch.loops.open}
        turn.change_watchdog(work={**work, event.claim: event.work})
    if event.step is not None:
        turn.change_watchdog(step=event.step, start_up=launch.watchdog.start_up or turn.now - launch.began_at)


def progress(turn: Turn, was_cut_off: bool = False) -> None:
    """Also just before a loop opens or closes. A step that `was_cut_off` may have waited for a rank that had failed."""
    watchdog, longest = turn.state.launch.watchdog, dict(turn.state.launch.watchdog.longest)
    for name in [work.name.lower() for work in _works(turn.state) if work is not None] or [_OUTSIDE]:
        if not ((watchdog.is_hang or was_cut_off) and name in ("step", "loop")):
            longest[name] = max(longest.get(name, 0.0), round(turn.now - watchdog.since, 1))
    if watchdog.is_hang:
        turn.say(f"the workload has got on again, after {format_duration(turn.now - watchdog.since)}")
    turn.change_watchdog(since=turn.now, longest=longest, look_at=0.0, is_hang=False)


def learned(state: State) -> dict[str, float]:
    """What the run has shown so far. Each decision passes it on."""
    earlier = (one.decision.paces for one in reversed(state.run.attempts) if one.decision and one.decision.paces)
    durations, watchdog = dict(next(earlier, {})), state.launch.watchdog
    durations.update({name: max(took, durations.get(name, 0.0)) for name, took in watchdog.longest.items()})
    # The latest, since the first may have had data to prepare.
    return {**durations, START_UP: round(watchdog.start_up, 1)} if watchdog.start_up else durations


def limit(state: State) -> float:
    given, launch = state.setup.settings.hang_timeout, state.launch
    if given == math.inf:
        return math.inf
    durations = learned(state)
    if launch.loops.open:
        return max(_limit_of(state, work, durations) for work in _works(state))
    if own_pace.is_in_charge(state):
        return _limit_between_saves(state)
    # Nothing tells what a script does before or between its loops, unless it is on its way back to one.
    if state.run.attempts[-1].client or not state.run.left_waiting():
        return math.inf
    # From the ledger too, since an agent that died with its node has passed nothing on.
    firsts = [(one.start, one.client) for one in state.run.attempts if one.launch == 1]
    known = [seconds(client.time) - seconds(start.time) for start, client in firsts if start and client]
    seen = _SLACK * max([durations.get(_OUTSIDE, 0.0), *known])
    return max(_OUTSIDE_FLOOR, seen) * _again(state) if given is None else max(given, _LEAST_START_SECONDS, seen)


def _limit_between_saves(state: State) -> float:
    """Of a program that saves by itself, and shows nothing else."""
    given, has_begun = state.setup.settings.hang_timeout, state.launch.own.has_written
    seen = _SLACK * max(own_pace.interval(state) or 0.0, 0.0 if has_begun else own_pace.start_up(state) or 0.0)
    if given is not None:
        return given if has_begun else max(given, _LEAST_START_SECONDS, seen)
    return max(_OUTSIDE_FLOOR, seen) * _again(state) if seen else math.inf


def _clear_limits(state: State) -> dict[Stance, float]:
    """Those of `auto` that come before the usual one. Work that was cut short once is not judged by them again."""
    works = [work for work in _works(state) if work in REGULAR and work is not None]
    if state.setup.settings.hang_timeout is not None or not works or works != _works(state) or _again(state) > 1:
        return {}
    durations, usual = learned(state), limit(state)
    seen = _SLACK * max(durations.get(work.name.lower(), 0.0) for work in works)
    return {stance: max(floor, seen) for stance, floor in _CLEAR_FLOORS.items() if max(floor, seen) < usual}


def due(state: State) -> float:
    if state.phase not in (Phase.RUNNING, Phase.STOPPING):
        return math.inf
    watchdog = state.launch.watchdog
    allowed = (
        _WITHOUT_A_NODE_SECONDS
        if _outlives_its_loop(state)
        else min(_clear_limits(state).values(), default=limit(state))
    )
    return min(max(watchdog.since + allowed, watchdog.look_at), _waits_for_a_dead_node(state))


def look(turn: Turn, can_reach_nodes: bool) -> None:
    # A suspension may have been noticed since the timer fell due.
    if turn.now < due(turn.state) - 0.001:
        return
    if turn.now >= _waits_for_a_dead_node(turn.state) - 0.001:
        return _node_is_gone(turn)
    turn.change_watchdog(look_at=math.inf)
    since, limits = turn.state.launch.watchdog.since, _clear_limits(turn.state)
    if limits and turn.now < since + limit(turn.state) - 0.001:
        turn.do(e.Examine(since, hung_from=min(one for one in limits if turn.now >= since + limits[one] - 0.01)))
    elif not _outlives_its_loop(turn.state):
        is_auto, by_the_log = turn.state.setup.settings.hang_timeout is None, own_pace.is_in_charge(turn.state)
        turn.do(e.Examine(since, is_auto, limit(turn.state) / 2 if by_the_log else 0.0))
    elif can_reach_nodes:
        turn.do(e.Probe(since))


def examined(turn: Turn, answer: e.Answer) -> None:
    """Under `--recover` this gives the launch its failure, and the machine then ends it."""
    state, watchdog, settings = turn.state, turn.state.launch.watchdog, turn.state.setup.settings
    assert isinstance(answer.task, e.Examine)
    if answer.task.since != watchdog.since or state.phase not in (Phase.RUNNING, Phase.STOPPING):
        return
    if isinstance(answer.task, e.Probe):
        return _node_is_gone(turn) if answer.nodes_alive is False else None
    stood, allowed = turn.now - watchdog.since, limit(state)
    if answer.task.hung_from is not None and not answer.evidence:
        # Ever more seldom, since each look reads a file of every rank.
        ahead = [one for one in _clear_limits(state).values() if one > stood]
        return turn.change_watchdog(look_at=watchdog.since + min(1.25 * stood, allowed, *ahead))
    if answer.busy and answer.task.spares_the_busy and stood < _BUSY * allowed:
        return turn.change_watchdog(look_at=turn.now + allowed / 2)
    stop = state.run.attempts[-1].stop if settings.recover and state.cause is Cause.TASK_TERMINATED else None
    if stop and turn.now < (killed_by := seconds(stop.time) + state.setup.site.kill_wait + _TORCHRUN_KILL_SECONDS):
        return turn.change_watchdog(look_at=killed_by)
    if stop:
        # No launcher sent that SIGTERM for another rank's crash, so someone wants the run to end.
        turn.change(cause=Cause.TERMINATED)
    rank, node = answer.behind or (None, "")
    behind = "" if rank is None else f"; rank {rank} on {node} fell behind"
    after = "" if watchdog.step is None else f" after step {watchdog.step}"
    lacking = "new checkpoint" if own_pace.is_in_charge(state) else "progress"
    why = answer.evidence or f"the limit is {format_duration(allowed)}"
    what = f"no {lacking} for {format_duration(stood)}{after} ({why}){behind}"
    turn.say(f"warning: a hang: {what}")
    alerts.send(turn, alerts.Kind.HUNG, what)
    no_stacks = [f"no rank has given its stack{f' ({answer.error})' * bool(answer.error)}"]
    for line in answer.lines or no_stacks * (not own_pace.is_in_charge(state)):
        turn.say(line)
    turn.change_watchdog(is_hang=True)
    if settings.recover:
        turn.change_launch(failure=Failure(turn.time, Fault.HANG, f"it hung for {format_duration(stood)}", rank, node))
    else:
        turn.say("nothing is ended; --recover would launch again, and --hang-timeout sets the limit")


def suspended(turn: Turn, away: float) -> None:
    launch, watchdog = turn.state.launch, turn.state.launch.watchdog
    # Stacks that were being gathered are of no use now.
    turn.change_watchdog(since=watchdog.since + away, look_at=math.inf if watchdog.is_hang else 0.0)
    turn.change_launch(began_at=launch.began_at + away, shrunk_at=launch.shrunk_at + away)
    turn.change_launch(throughputs={claim: one._replace(points=()) for claim, one in launch.throughputs.items()})


def _works(state: State) -> list[Work | None]:
    return [state.launch.watchdog.work.get(claim) for claim in state.launch.loops.open]


def _limit_of(state: State, work: Work | None, durations: dict[str, float]) -> float:
    if work is None or work is Work.DONE:
        return math.inf
    given, seen = state.setup.settings.hang_timeout, _SLACK * durations.get(work.name.lower(), 0.0)
    if given is not None:
        return max(given, _LEAST_START_SECONDS, seen) if work is Work.STARTING else given
    return max(_FLOORS[work], seen) * _again(state)


def _again(state: State) -> float:
    """Honest work that was cut short comes back at the same step."""
    earlier = (failure for one in state.run.since_restart() for failure in one.failures)
    return float(_AGAIN ** sum(one.fault is Fault.HANG and one.step == state.launch.watchdog.step for one in earlier))


def _node_is_gone(turn: Turn) -> None:
    turn.change_launch(failure=Failure(turn.time, Fault.HANG, "it waits for a node that is gone"))


def _outlives_its_loop(state: State) -> bool:
    """When a node dies the other ranks crash, but srun waits for it until Slurm notices, minutes later."""
    loops = state.launch.loops
    is_broken = loops.state is LoopState.BROKEN and not loops.open
    return is_broken and state.setup.settings.recover and state.setup.job.nodes > 1


def _waits_for_a_dead_node(state: State) -> float:
    """Under --no-kill the job lives on. A loop that has got on since does not need that node."""
    launch, works = state.launch, _works(state)
    if not (launch.watchdog.since <= launch.shrunk_at < math.inf and works) or {None, Work.DONE} & {*works}:
        return math.inf
    durations = learned(state)
    allowed = max(_limit_without_a_node(work, durations) for work in works if work is not None)
    return max(launch.shrunk_at, launch.watchdog.since + allowed)


def _limit_without_a_node(work: Work, durations: dict[str, float]) -> float:
    """The script may have given the node up, so work whose length is not known gets as long as under `auto`."""
    is_timed = work is not Work.STARTING and work.name.lower() in durations
    return max(_WITHOUT_A_NODE_SECONDS if is_timed else _FLOORS[work], _SLACK * durations.get(work.name.lower(), 0.0))
