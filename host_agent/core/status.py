"""What an attempt tells `bridge-agent status`: what it is doing, how far it has come, and how fast."""

from __future__ import annotations

import math
from dataclasses import dataclass

from bridge_client._protocol.fingerprints import is_an_evaluation
from bridge_client._protocol.work import Work
from host_agent.core import events as e
from host_agent.core import own_pace, periodic, timing
from host_agent.core.records import Checkpoint
from host_agent.core.state import LAUNCHED, Phase, State, Throughput, Turn

# The speed is that of the last one to two such spans, with the validations and saves that fell into them.
_SPAN_SECONDS = 900.0
_DOING = {Work.STARTING: "starting", Work.EVALUATION: "evaluating", Work.SAVE: "saving", Work.DONE: "running"}


@dataclass(frozen=True)
class RunStatus:
    """Times are in seconds since 1970. Add a field only with a default."""

    time: float
    attempt: int
    doing: str
    stage: str | None = None
    step: int | None = None
    last_step: int | None = None
    steps_per_second: float | None = None
    progressed_at: float | None = None
    unsaved_since: float | None = None
    stop_at: float | None = None
    save_every: float | None = None
    save_every_why: str | None = None
    # Also where it is `doing` a stop.
    is_saving: bool = False


def beat(turn: Turn, event: e.Beat) -> None:
    # The first step has the start-up in it.
    if event.step is None or event.work is Work.STARTING or event.claim not in turn.state.launch.loops.open:
        return
    points = turn.state.launch.throughputs.get(event.claim, Throughput()).points
    if not points or event.step < points[-1][1]:
        change(turn, event.claim, points=((turn.now, event.step),) * 3, is_counted=event.work is Work.LOOP)
    elif event.step > points[-1][1]:
        first, middle, last = points
        older = (middle, last) if last[0] - middle[0] >= _SPAN_SECONDS else (first, middle)
        change(turn, event.claim, points=(*older, (turn.now, event.step)))


def saved(turn: Turn, checkpoint: Checkpoint) -> None:
    launch, stage, step = turn.state.launch, checkpoint.stage, checkpoint.step
    throughput = launch.throughputs.get(claim := launch.claims.by_stage.get(stage, ""))
    if step is None or throughput is None or not throughput.points or not throughput.is_counted:
        return
    first = began.step if (began := turn.state.run.attempts[-1].training.get(stage)) else 0
    count = _count_at(throughput, turn.now - checkpoint.background_seconds)
    earlier, real, scale = throughput.anchor or (first, first, 1.0)
    if count > earlier and step > real:
        # The count may lag a little, and that must not make a loop that calls once in each step look slower.
        scale = 1.0 if 0.9 < (ratio := (step - real) / (count - earlier)) < 1.5 else ratio
    change(turn, claim, anchor=(count, step, scale))


def _count_at(throughput: Throughput, then: float) -> int:
    """The loop has counted on while its checkpoint was written."""
    (began, first), *_, (ended, last) = throughput.points
    return last - round((last - first) * (ended - then) / (ended - began)) if then < ended > began else last


def change(turn: Turn, claim: str, **fields: object) -> None:
    launch = turn.state.launch
    throughputs = {other: throughput for other, throughput in launch.throughputs.items() if other in launch.loops.open}
    turn.change_launch(throughputs={**throughputs, claim: throughputs.get(claim, Throughput())._replace(**fields)})  # type: ignore[arg-type]


def of(state: State, now: float) -> RunStatus:
    launch, loops, watchdog = state.launch, state.launch.loops, state.launch.watchdog
    claims, unsaved_since, stop_at = launch.claims.by_stage, launch.saves.unsaved_since, timing.stop_time(state)
    if is_own := own_pace.is_in_charge(state):
        unsaved_since = launch.own.kept_at or launch.began_at or math.inf
    stage = next((name for name, claim in reversed([*claims.items()]) if claim in loops.open), None)
    throughput = Throughput() if stage is None else launch.throughputs.get(claims[stage], Throughput())
    (began, first), *_, (ended, last) = throughput.points or ((0.0, 0),) * 2
    count, real, scale = throughput.anchor or (0, 0, 1.0)
    # A shell script has no loop, and only its clock tells its stage.
    saving = next(reversed([*launch.saves.clocks]), None) if not claims else stage
    asks = saving in launch.saves.clocks and launch.saves.calls_without_asking is None
    period = periodic.period(state, saving) if saving is not None and asks else None
    return RunStatus(
        now,
        state.run.attempts[-1].number,
        _doing(state, watchdog.work.get("" if stage is None else claims[stage])),
        stage,
        None if stage is None else real + round((last - count) * scale) if throughput.points else watchdog.step,
        throughput.last_step,
        scale * (last - first) / (ended - began) if ended > began else None,
        watchdog.since if (watchdog.work and loops.open) or (is_own and launch.began_at) else None,
        unsaved_since if unsaved_since < math.inf and (stage is not None or not claims or is_own) else None,
        stop_at if stop_at < math.inf else None,
        period.seconds if period and period.seconds < math.inf else None,
        period.why if period else None,
        bool(launch.saves.under_way),
    )


def _doing(state: State, work: Work | None) -> str:
    loops = state.launch.loops
    if state.phase not in LAUNCHED:
        return "starting" if state.phase in (Phase.PREPARING, Phase.LAUNCHING) else "ending"
    if state.launch.watchdog.is_hang:
        return "hung"
    if state.phase is not Phase.RUNNING:
        return "stopping"
    if loops.open - {""}:
        stages = (name for name, claim in state.launch.claims.by_stage.items() if claim in loops.open)
        usual = "evaluating" if all(map(is_an_evaluation, stages)) else "training"
        return usual if work is None else _DOING.get(work, usual)
    if loops.open:
        return "evaluating"
    if state.is_unprotected:
        return "unprotected"
    if own_pace.is_in_charge(state):
        return "saving" if state.launch.own.is_writing else "training" if state.launch.own.saved_at else "running"
    return "running" if loops.has_called or state.launch.once is not None else "starting"
