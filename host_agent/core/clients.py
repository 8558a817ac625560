"""Answers the clients' calls."""

from __future__ import annotations

import dataclasses

from bridge_client._protocol.fingerprints import OWN
from host_agent.core import (
    alerts,
    calls,
    commands,
    fallback,
    loops,
    periodic,
    policy,
    records,
    stages,
    status,
    stops,
    timing,
    unprotected,
)
from host_agent.core.calls import Access, RequeueReply
from host_agent.core.events import SIGTERM
from host_agent.core.job import Cause
from host_agent.core.records import Outcome
from host_agent.core.state import Asked, Conclusion, FollowUp, LoopState, Turn, Waits
from host_agent.settings import format_duration


def poll(turn: Turn, call: calls.Poll) -> None:
    is_hello = isinstance(call, calls.Hello)
    # `bridge-requeue status` only looks.
    _note_the_client(turn, is_loop=is_hello, only_looks=type(call) is calls.Poll and call.wants_checkpoints)
    if is_hello and call.claim:
        loops.after_a_death(turn, call.claim)
    access, match = stages.admit(turn, call)
    state, stage = turn.state, match.stage if match else call.stage
    who, left = (state.run.id, state.run.attempts[-1].number, state.job.target), state.job.end
    reply = calls.Status(*who, state.cause, bool(state.suspicion), left and max(0.0, left - turn.now), access, match)
    if access in (Access.TAKEN, Access.IN_DOUBT) or (match and match.refusal):
        turn.change_loops(state=LoopState.UNPROTECTED)
        return turn.do(reply)
    loops.follow(turn, call)
    commands.polled(turn, call, stage)
    if is_hello and call.claim:
        fallback.loop_begins(turn, stage)
    if call.wants_checkpoints:
        known, offered = turn.state.run.stage(stage), fallback.offered(turn.state.run, stage)
        passed_over = [one for one in known.checkpoints.values() if one not in offered]
        reply = reply._replace(checkpoints=offered, abandoned=[*known.abandoned.values(), *passed_over])
    turn.do(reply._replace(save_in=periodic.save_in(turn, call, stage)))


def signal_seen(turn: Turn, seen: calls.SignalSeen) -> None:
    """Clients repeat the signal that they saw. All warnings mean the same, and SIGTERM something else."""
    heard, is_term = turn.state.launch.loops.signals, seen.number == SIGTERM
    if is_term not in heard:
        turn.change_loops(signals=heard | {is_term})
        stops.hear(turn, seen.number, seen.is_warning, Cause.TASK_TERMINATED)


def stats(turn: Turn, told: calls.Stats) -> None:
    state, stage, trained = turn.state, told.stage, turn.state.run.attempts[-1].training
    if not stages.owns(state, stage, told.claim):
        return
    if told.first_step is not None and stage not in trained and len(trained) < stages.MAX_STAGES:
        turn.write(records.Training(turn.time, stage, told.first_step, end_is_noted=True))
    if told.unrecorded_save is not None:
        seconds = timing.awake(state, turn.now, told.unrecorded_save)
        turn.change_saves(slowest_unrecorded=max(state.launch.saves.slowest_unrecorded or 0.0, seconds))
    if told.best and told.best != state.run.stage(stage).best:
        turn.write(records.Best(turn.time, stage, told.best))
    if told.last_step:
        status.change(turn, told.claim, last_step=told.last_step)
    known = state.launch.waits
    if new := {*told.waits} - {0.0, *known.longest} - known.suspended:
        awake = {wait: timing.awake(state, turn.now, wait) for wait in new}
        suspended = known.suspended | {wait for wait in new if awake[wait] != wait}
        turn.change_launch(waits=Waits(timing.longest(filter(None, [*known.longest, *awake.values()])), suspended))


def batch_digest(turn: Turn, batch: calls.BatchDigest) -> None:
    newest = turn.state.run.newest(batch.stage)
    if newest and not newest.next_batch and stages.owns(turn.state, batch.stage, batch.claim):
        turn.write(records.Batch(turn.time, batch.stage, batch.digest))


def saved(turn: Turn, call: calls.Saved) -> None:
    _note_the_client(turn)
    new, old = dataclasses.replace(call.checkpoint, time=turn.time), turn.state.run.attempts[-1].checkpoint
    # Only within the attempt: in a later one the same path may hold new work, which shows only where there is a step.
    telling = ("stage", "path", "step", "final", "fingerprint")
    is_new = old is None or any(getattr(old, name) != getattr(new, name) for name in telling)
    if is_new and not _is_overtaken(turn, new):
        before = turn.state.run.newest(new.stage)
        _record(turn, new)
        if new.diverged and not (before and before.diverged):
            fallback.diverged(turn, new.stage)
    commands.saved(turn, new)
    turn.do(calls.Recorded(goes_back=new.path in turn.state.run.stage(new.stage).abandoned))


def save_failed(turn: Turn, call: calls.SaveFailed) -> None:
    """Its owner hears of the first in a row, while there may still be time to make room."""
    is_first = not turn.state.run.save_error()
    if not turn.state.run.attempts[-1].save_error:
        turn.write(records.Unsaved(turn.time, call.stage, call.why))
    if is_first:
        alerts.send(turn, alerts.Kind.CANNOT_SAVE, call.why)


def requeue_request(turn: Turn, request: calls.RequeueRequest) -> None:
    _note_the_client(turn)
    loops.close(turn, request.claim)
    before, suspicion = turn.state.launch.asked, turn.state.suspicion
    if before is Asked.NO:
        turn.write(records.Request(turn.time, request.stage, request.step))
        turn.change_launch(asked=Asked.REFUSED)
    if turn.state.cause is None and (suspicion is None or suspicion.cause is Cause.CLOCK):
        stops.stop(turn, Cause.REQUEST)
    state = turn.state
    plan = policy.decide(state._replace(cause=state.cause or (suspicion.cause if suspicion else None)))
    reply = RequeueReply(plan.why, plan.outcome if isinstance(plan, Conclusion) else None)
    if isinstance(plan, FollowUp) and state.setup.follow_up_problem:
        reply = RequeueReply(state.setup.follow_up_problem, Outcome.NOT_CONTINUED)
    turn.change_launch(asked=Asked.REFUSED if reply.refusal else Asked.ACCEPTED)
    if turn.state.launch.asked is not before:
        turn.say(f"request refused: {reply.message}" if reply.refusal else "request accepted")
    turn.do(reply)


def _note_the_client(turn: Turn, is_loop: bool = False, only_looks: bool = False) -> None:
    if turn.state.run.attempts[-1].client is None:
        turn.write(records.Client(turn.time, is_loop))
    if not only_looks:
        unprotected.called(turn)


def _is_overtaken(turn: Turn, new: records.Checkpoint) -> bool:
    """A background save's record comes late, and must not take the place of a later step's."""
    stage = turn.state.run.stage(new.stage)
    if new.stall_seconds is None or stage.newest is None or stage.saved_in < len(turn.state.run.attempts):
        return False
    return (stage.newest.step or 0, stage.newest.final) > (new.step or 0, False)


def _record(turn: Turn, new: records.Checkpoint) -> None:
    seconds, told_at = new.save_seconds, turn.state.launch.loops.told_at
    if seconds is None and told_at is not None and (new.fingerprint or OWN).startswith(OWN):
        seconds = turn.now - told_at
    seconds = seconds and timing.awake(turn.state, turn.now, seconds)
    stall = new.stall_seconds and min(new.stall_seconds, seconds or 0.0)
    turn.write(new := dataclasses.replace(new, save_seconds=seconds, stall_seconds=stall))
    turn.change_saves(unsaved_since=turn.now - new.background_seconds)
    periodic.saved(turn, new)
    status.saved(turn, new)
    if stall is not None:
        # The loop has gone on since, and may be in another save by now.
        return
    if told_at is None:
        # Once a stop is due, the save that answers it follows.
        loops.not_saving(turn, turn.state.launch.claims.by_stage.get(new.stage))
    if told_at is not None or new.final:
        step = "" if new.step is None else f" at step {new.step}"
        took = "" if new.save_seconds is None else f", saved in {format_duration(new.save_seconds)}"
        turn.say(f"{'final ' if new.final else ''}checkpoint{step}{took}: {new.path}")
