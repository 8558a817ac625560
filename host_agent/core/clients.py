"""Answers the clients' calls, and keeps the books on their loops."""

from __future__ import annotations

import dataclasses
import math

from bridge_client._protocol.fingerprints import OWN
from bridge_client.v1 import bridge_pb2 as pb
from host_agent.core import commands, hangs, periodic, policy, records, stages, stops, timing, unprotected
from host_agent.core import events as e
from host_agent.core import status as run_status
from host_agent.core.job import Cause
from host_agent.core.records import Outcome
from host_agent.core.state import Asked, Conclusion, FollowUp, LoopState, Turn
from host_agent.settings import spell

_CHECKPOINT_FIELDS = [field.name for field in pb.Checkpoint.DESCRIPTOR.fields]
_REFUSALS = {
    Outcome.CANCELLED: pb.REFUSAL_CANCELLED,
    Outcome.STOPPED: pb.REFUSAL_CANCELLED,
    Outcome.TERMINATED: pb.REFUSAL_TERMINATED,
    Outcome.FAILED: pb.REFUSAL_TERMINATED,
    Outcome.CAPPED: pb.REFUSAL_TOO_MANY_REQUEUES,
    Outcome.STALLED: pb.REFUSAL_NO_PROGRESS,
}


def called(turn: Turn, request: e.Call) -> None:
    if turn.state.run.attempts[-1].client is None:
        turn.write(records.Client(turn.time, loop=getattr(request, "activity", None) == pb.ACTIVITY_STARTING))
    # `bridge-requeue status` only looks.
    if not getattr(request, "list_checkpoints", False) or getattr(request, "activity", None):
        unprotected.called(turn)
    if isinstance(request, pb.GetStatusRequest):
        return turn.do(_status(turn, request))
    if request.checkpoint.path:
        _record(turn, request.stage, request.checkpoint)
    turn.do(_request(turn, request) if isinstance(request, pb.RequestRequeueRequest) else pb.RecordCheckpointResponse())


def gone(turn: Turn, event: e.LoopGone) -> None:
    state, loops = turn.state, turn.state.launch.loops
    if event.claim in loops.open:
        _close(turn, event.claim)
        # No loop hears of the clock until Slurm has borne it out.
        suspected = state.suspicion and not (event.by_itself and state.suspicion.cause is Cause.CLOCK)
        cut_short, died_at = bool(state.cause or suspected), loops.died_at if event.by_itself else turn.now
        turn.change_loops(state=LoopState.BROKEN, cut_short=loops.cut_short or cut_short, died_at=died_at)
        if event.by_itself:
            _note_the_end(turn, event.claim)


def died(turn: Turn, event: e.Died) -> None:
    if event.signal:
        stops.hear(turn, event.signal, event.is_warning, Cause.TASK_TERMINATED)
        turn.change_loops(cut_short=True)
    elif (event.in_loop or turn.state.setup.script.drops_statuses) and turn.state.launch.loops.death is None:
        turn.change_loops(death=event)


def _note_the_end(turn: Turn, claim: str) -> None:
    for stage, owner in turn.state.launch.loops.claims.items():
        if owner == claim and turn.state.run.stage(stage).cut_off_in:
            turn.write(records.Done(turn.time, stage))


def _after_a_death(turn: Turn, claim: str) -> None:
    """A script that has seen the failure, and then trains again, has dealt with it."""
    if (death := turn.state.launch.loops.death) is None:
        return turn.change_loops(handled_at=turn.now)
    # torchrun starts the same loop again.
    if claim == death.claim or not turn.state.setup.script.drops_statuses:
        turn.say(f"warning: a training process {death.how}, and the script has gone on; check that you meant that")
        turn.change_loops(death=None, handled_at=turn.now, has_outlived_a_death=True)


def _close(turn: Turn, claim: str) -> None:
    _not_saving(turn, claim)
    if claim in turn.state.launch.loops.open:
        hangs.progress(turn)
    turn.change_loops(open=turn.state.launch.loops.open - {claim})


def _not_saving(turn: Turn, claim: str | None) -> None:
    saving = turn.state.launch.loops.saving_since
    turn.change_loops(saving_since={other: since for other, since in saving.items() if other != claim})


def _status(turn: Turn, request: pb.GetStatusRequest) -> pb.Status:
    # Clients repeat the signal that they saw. All warnings mean the same, and SIGTERM something else.
    heard, is_term = turn.state.launch.loops.signals, request.signal_seen == e.SIGTERM
    if request.signal_seen and is_term not in heard:
        turn.change_loops(signals=heard | {is_term})
        stops.hear(turn, request.signal_seen, request.signal_is_warning, Cause.TASK_TERMINATED)
    state = turn.state
    status = pb.Status(
        run_id=state.run.id,
        attempt=state.run.attempts[-1].number,
        job_id=state.job.target,
        stop_due=state.cause is not None,
        stop_reason=state.cause.value if state.cause else "",
        cancelled=state.cause is Cause.CANCELLED,
        task_terminated=state.cause is Cause.TASK_TERMINATED,
        undecided=state.suspicion is not None,
        seconds_left=state.job.end and max(0.0, state.job.end - turn.now),
    )
    if request.claim and request.activity == pb.ACTIVITY_STARTING:
        _after_a_death(turn, request.claim)
    if not stages.admit(turn, request, status):
        turn.change_loops(state=LoopState.UNPROTECTED)
        return status
    stage = status.match.stage if status.HasField("match") else request.stage
    _follow(turn, request, stage)
    commands.called(turn, request, stage)
    periodic.answer(turn, request, stage, status)
    if request.list_checkpoints:
        for record in reversed(list(turn.state.run.stage(stage).checkpoints.values())):
            status.checkpoints.add(**{name: getattr(record, name) for name in _CHECKPOINT_FIELDS})
    return status


def _follow(turn: Turn, request: pb.GetStatusRequest, stage: str) -> None:
    state, loops, claim = turn.state, turn.state.launch.loops, request.claim
    trained = state.run.attempts[-1].training
    if request.HasField("first_step") and stage not in trained and len(trained) < stages.MAX_STAGES:
        turn.write(records.Training(turn.time, stage, request.first_step, end_is_noted=True))
    if request.activity == pb.ACTIVITY_STARTING:
        hangs.progress(turn)
        unsaved_since = turn.now if claim else loops.unsaved_since
        turn.change_loops(
            open=loops.open | {claim}, state=LoopState.OPEN, died_at=-math.inf, unsaved_since=unsaved_since
        )
    elif request.activity == pb.ACTIVITY_SAVING and state.cause is not Cause.CANCELLED:
        turn.change_loops(saving_since={claim: turn.now, **loops.saving_since})
    elif request.activity == pb.ACTIVITY_TRAINING and claim in loops.saving_since:
        _not_saving(turn, claim)
    elif request.activity == pb.ACTIVITY_DONE:
        _close(turn, claim)
        _note_the_end(turn, claim)
        turn.change_loops(state=LoopState.DONE if loops.state is LoopState.OPEN else loops.state)
    if request.next_batch and (newest := state.run.newest(stage)) and not newest.next_batch:
        turn.write(records.Batch(turn.time, stage, request.next_batch))
    if request.HasField("save_seconds"):
        seconds = timing.awake(state, turn.now, request.save_seconds)
        turn.change_loops(unrecorded_save=max(loops.unrecorded_save or 0.0, seconds))
    if request.best and request.best != turn.state.run.stage(stage).best:
        turn.write(records.Best(turn.time, stage, request.best))
    if request.last_step and request.activity == pb.ACTIVITY_TRAINING:
        run_status.change(turn, claim, last_step=request.last_step)
    _learn_waits(turn, request)
    if state.cause and loops.told_at is None:
        turn.change_loops(told_at=turn.now)


def _learn_waits(turn: Turn, request: pb.GetStatusRequest) -> None:
    loops = turn.state.launch.loops
    new = {*(request.waits or [request.wait_seconds])} - {0.0, *loops.waits} - loops.false_waits
    awake = {wait: timing.awake(turn.state, turn.now, wait) for wait in new}
    # An older client tells only its longest wait, ended or not, and that may be a hang.
    waits = {wait if request.waits else min(wait, timing.DOUBTED_WAIT_SECONDS) for wait in awake.values()}
    if timing.DOUBTED_WAIT_SECONDS in waits - {*loops.waits}:
        turn.say(
            "warning: the loop has gone for over 5m without a chance to save, which is taken for a hang; "
            "if that is usual for it, set --min-margin to that time plus a save"
        )
    if new:
        false_waits = loops.false_waits | {wait for wait in new if awake[wait] != wait}
        turn.change_loops(waits=timing.longest(filter(None, [*loops.waits, *waits])), false_waits=false_waits)


def _record(turn: Turn, stage: str, checkpoint: pb.Checkpoint) -> None:
    new = records.Checkpoint(turn.time, stage, **{field.name: value for field, value in checkpoint.ListFields()})
    # Only within the attempt: in a later one the same path may hold new work, which shows only where there is a step.
    old, told_at = turn.state.run.attempts[-1].checkpoint, turn.state.launch.loops.told_at
    if old and all(
        getattr(old, name) == getattr(new, name) for name in ("stage", "path", "step", "final", "fingerprint")
    ):
        return commands.saved(turn, stage, new.path)
    seconds = new.save_seconds
    if seconds is None and told_at is not None and (new.fingerprint or OWN).startswith(OWN):
        seconds = turn.now - told_at
    turn.write(new := dataclasses.replace(new, save_seconds=seconds and timing.awake(turn.state, turn.now, seconds)))
    turn.change_loops(unsaved_since=turn.now)
    periodic.restart_clock(turn, stage)
    run_status.saved(turn, stage, new.step)
    commands.saved(turn, stage, new.path)
    if told_at is None:
        # Once a stop is due, the save that answers it follows.
        _not_saving(turn, turn.state.launch.loops.claims.get(stage))
    if told_at is not None or new.final:
        step = "" if new.step is None else f" at step {new.step}"
        took = "" if new.save_seconds is None else f", saved in {spell(new.save_seconds)}"
        turn.say(f"{'final ' if new.final else ''}checkpoint{step}{took}: {new.path}")


def _request(turn: Turn, request: pb.RequestRequeueRequest) -> pb.RequestRequeueResponse:
    _close(turn, request.claim)
    before, suspicion = turn.state.launch.asked, turn.state.suspicion
    if before is Asked.NO:
        step = request.checkpoint.step if request.checkpoint.HasField("step") else None
        turn.write(records.Request(turn.time, request.stage, step))
        turn.change_launch(asked=Asked.REFUSED)
    if turn.state.cause is None and (suspicion is None or suspicion.cause is Cause.CLOCK):
        stops.stop(turn, Cause.REQUEST)
    state = turn.state
    plan = policy.decide(state._replace(cause=state.cause or (suspicion.cause if suspicion else None)))
    reply = pb.RequestRequeueResponse(accepted=True, message=plan.why)
    if isinstance(plan, Conclusion):
        reply = pb.RequestRequeueResponse(refusal=_REFUSALS[plan.outcome], message=plan.why)
    elif isinstance(plan, FollowUp) and state.setup.follow_up_problem:
        reply = pb.RequestRequeueResponse(refusal=pb.REFUSAL_CANNOT_CONTINUE, message=state.setup.follow_up_problem)
    turn.change_launch(asked=Asked.ACCEPTED if reply.accepted else Asked.REFUSED)
    if turn.state.launch.asked is not before:
        turn.say("request accepted" if reply.accepted else f"request refused: {reply.message}")
    return reply
