"""A program that saves and resumes by itself, under `--checkpoints`: its progress, its stop, and its resume."""

from __future__ import annotations

import dataclasses
import math
import re

from host_agent.core import commands, fallback, hangs, own_pace, timing, unprotected
from host_agent.core import events as e
from host_agent.core.job import Cause
from host_agent.core.records import OWN_STAGE, Failure, Fault, OwnSave, seconds
from host_agent.core.run import Run
from host_agent.core.state import Phase, State, Turn
from host_agent.core.wholeness import Hope, family
from host_agent.settings import format_duration

# A stop waits for a save for so many intervals.
_PATIENCE = 3
# Nothing has been sent to the program but our own `--notify-signal`.
_GENTLE = (None, Cause.CLOCK, Cause.WARNING, Cause.OWNER)
# Less than this is what it takes to be sure of a save.
_WORTH_A_WARNING_SECONDS = 5.0


def looked(turn: Turn, look: e.Watched) -> None:
    state, own, launch = turn.state, turn.state.launch.own, turn.state.launch
    turn.change_own(is_writing=look.is_writing, doubt=look.doubt, has_written=own.has_written or look.has_changed)
    if look.has_changed and not launch.loops.open:
        hangs.progress(turn)
    if look.saved_at > own.saved_at:
        interval = timing.awake(state, turn.now, look.interval or 0.0)
        turn.change_own(saved_at=look.saved_at, interval=interval, start_up=own.start_up or _age(state, look.saved_at))
    stop = state.run.attempts[-1].stop
    if stop and own.answered_at is None and look.saved_at > seconds(stop.time):
        turn.change_own(answered_at=turn.now)
    if state.phase is Phase.STOPPING and stop and own_pace.is_in_charge(turn.state):
        turn.change_own(end_for=_reason_to_end(turn.state, turn.now, seconds(stop.time)))


def _reason_to_end(state: State, now: float, due_at: float) -> str:
    """Asked only just after a look, so that no write can have begun unseen."""
    own, settings, cause = state.launch.own, state.setup.settings, state.cause
    if cause not in (*_GENTLE, Cause.PREEMPTED):
        return ""
    interval, is_notified = own_pace.interval(state), state.launch.notified
    # Before the first save nothing says how long that takes, and only its owner would rather not wait.
    patience = _PATIENCE * max(interval, own_pace.start_up(state) or 0.0) if interval else 0.0
    is_patient = is_notified or cause is Cause.PREEMPTED or (not interval and cause is not Cause.OWNER)
    is_overdue = not is_patient and now - due_at > max(patience, settings.exit_grace)
    if own.is_writing:
        has_saved = any(seconds(one.time) > due_at for one in state.run.own_saves[-1:])
        return "it has saved, and never rests between its saves" * (is_overdue and has_saved)
    if own.answered_at is not None and not (is_notified and now < own.answered_at + settings.exit_grace):
        return "it has saved"
    if now >= own_pace.last_start(state) or (cause is Cause.CLOCK and not is_notified):
        return "no further save would fit"
    return f"it has not saved in {format_duration(now - due_at)}" * is_overdue


def found(turn: Turn, event: e.Found) -> None:
    if event.hope is not None:
        return turn.change_own(unproved=event)
    state, launch, save = turn.state, turn.state.launch, event.save
    ended, known = seconds(save.time), state.run.own_saves
    is_beside = own_pace.has_a_client(state) or launch.loops.closed_at > ended
    save = dataclasses.replace(
        save,
        interval=save.interval and round(timing.awake(state, turn.now, save.interval), 3),
        since_launch=round(_age(state, ended), 3) if save.interval is None else None,
        save_seconds=save.save_seconds and round(timing.awake(state, turn.now, save.save_seconds), 3),
        is_beside_a_loop=is_beside,
    )
    turn.write(save)
    turn.change_own(kept_at=ended)
    if is_beside:
        return
    unprotected.protected(turn, "a checkpoint has come")
    if not launch.own.kept_at or family(save.path) not in [family(one.path) for one in known]:
        turn.say(f"checkpoint: {save.path}")
    if not launch.own.kept_at and (sign := starts_over(known, save)):
        turn.say(f"warning: the program seems to have started over: {sign}; have it load $REQUEUE_BRIDGE_CHECKPOINT")
    if ended >= launch.own.asked_at:
        commands.saved(turn, save)


def starts_over(known: list[OwnSave], first: OwnSave) -> str:
    """What shows that of a launch's first save."""
    if not known[1:] or first.path != known[0].path or known[0].interval is not None:
        return ""
    if first.repeats(known[0]) and not first.repeats(known[-1]):
        return f"{first.path} holds the same as the run's first save"
    paths = [one.path for one in known]
    counts_up = len({*paths}) == len(paths) and len({*map(family, paths)}) == 1
    numbers = [[*map(int, re.findall(r"\d{1,18}", path))] for path in paths]
    return f"after {paths[-1]} it has written {first.path} again" * (counts_up and numbers == sorted(numbers))


def settle(turn: Turn) -> None:
    """The launch's last save, once Slurm has said what befell the job: on SIGTERM, a 0 may come in mid-write."""
    state, launch, own = turn.state, turn.state.launch, turn.state.launch.own
    if own.unproved is None:
        return
    turn.change_own(unproved=None)
    is_listed = bool({launch.status, launch.first_status} & state.setup.settings.requeue_on_exit)
    is_orderly = (is_listed or launch.status == 0) and not (launch.step_error or _has_crashed(state))
    is_undisturbed = is_listed or launch.notified or state.cause in _GENTLE
    hope = own.unproved.hope
    if (hope is Hope.AT_REST and own.end_for) or (is_orderly and (is_undisturbed or hope is not Hope.POSSIBLE)):
        found(turn, e.Found(own.unproved.save))
        turn.change_own(doubt="", newest=own.unproved.save.path)


def _has_crashed(state: State) -> bool:
    return state.launch.failure is not None and state.launch.failure.fault is not Fault.EXIT


def left(turn: Turn, event: e.Left) -> None:
    has_written = turn.state.launch.own.has_written or event.has_changed
    turn.change_own(doubt=event.doubt, newest=event.newest, has_written=has_written)


def unexplained(state: State, ended: e.Answer) -> Failure | None:
    """In most languages a crash ends with status 1, and leaves nothing that we could read."""
    has_crashed = own_pace.is_in_charge(state) and state.launch.status and (ended.status or state.launch.status) == 1
    if not has_crashed or 1 in state.setup.settings.requeue_on_exit:
        return None
    return Failure("", Fault.EXCEPTION, "it exited with status 1", *ended.first_task)


def warn_of_lost_work(turn: Turn) -> None:
    state, launch, own = turn.state, turn.state.launch, turn.state.launch.own
    if not own_pace.is_in_charge(state):
        return
    if own.doubt:
        turn.say(f"warning: {own.doubt}, so it does not count as a checkpoint")
    lost = timing.awake(state, launch.ended_at, launch.ended_at - (own.kept_at or launch.began_at))
    if _WORTH_A_WARNING_SECONDS < lost < math.inf and own.answered_at is None:
        turn.say(f"warning: up to {format_duration(lost)} of work was lost; saving more often would lose less")


def offered(run: Run) -> list[OwnSave]:
    """Newest first. One that launches fail from is passed over, as the program may be unable to load it."""
    known = run.own_saves[::-1]
    since = max(run.stage(OWN_STAGE).saved_in, fallback.launches_before_restart(run))
    failed = [one for launch in run.attempts[since:-1] for one in launch.failures if one.fault is Fault.EXCEPTION]
    return known[1:] + known[:1] if sum(not one.stage for one in failed) >= fallback.FAILED_STARTS else known


def _age(state: State, then: float) -> float:
    return max(0.001, then - state.launch.began_at)
