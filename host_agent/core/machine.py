"""The agent as a pure function: `step`. Here are the phases of a launch; `teardown` and `ending` have the rest."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Callable

from host_agent import errors
from host_agent.core import (
    alerts,
    calls,
    clients,
    commands,
    ending,
    hangs,
    loops,
    once,
    own_saves,
    policy,
    records,
    status,
    stops,
    teardown,
    timing,
    unprotected,
)
from host_agent.core import events as e
from host_agent.core.job import Cause, Job
from host_agent.core.records import Outcome
from host_agent.core.run import Attempt, Run
from host_agent.core.state import LAUNCHED, Asked, GiveUp, Phase, Requeue, State, Turn
from host_agent.settings import format_duration

# For srun and its script to exit, once pyxis has let the step go.
_AFTER_PYXIS_SECONDS = 3.0
_AFTER_RELAUNCH_SECONDS = 5.0


def step(state: State, event: e.Event, now: float) -> tuple[State, list[e.Effect]]:
    """`now` is in seconds since 1970. An event that the phase has no use for changes nothing."""
    turn = Turn(state, now)
    if isinstance(event, e.Answer) and event.task == state.awaited:
        _ANSWERS[state.phase](turn, event)
    else:
        handler, phases = _EVENTS[event if isinstance(event, e.Timer) else type(event)]
        if state.phase in phases:
            handler(turn, event)
    if turn.state.phase in LAUNCHED:
        _move_on(turn)
    elif turn.state.phase is state.phase in _WAITING and (turn.state.suspicion or turn.state.cause is not state.cause):
        ending.ask_slurm(turn)
    stops.poll_in_time(turn)
    return turn.state, turn.effects


def _begin(turn: Turn, event: e.Begun) -> None:
    run, job, settings = turn.state.run, turn.state.job, turn.state.setup.settings
    number = run.next_number
    turn.change(run=run.after([Attempt(number)]))
    facts = job.target, job.name, job.restarts, event.logs, event.version, turn.state.setup.script.digest
    place = job.queued_at or None, turn.state.setup.site.cluster, job.work_dir, event.state_dir, event.array
    turn.write(records.Start(turn.time, run.id, number, *facts, _cleanup_seconds(run, job), *place))
    if event.is_stopped:
        turn.change(setup=turn.state.setup._replace(can_resume=True), is_stopped=True)
        ending.keep_its_place(turn)
    elif problem := timing.too_short(timing.measured(turn.state), job.deadline - job.start, settings.min_margin):
        ending.finish(turn, GiveUp(Outcome.NOT_STARTED, errors.UNFINISHED, problem))
    elif settings.via == "requeue" and not job.requeueable:
        problem = "requeue is off for this job; add `#SBATCH --requeue`, or use --via auto"
        ending.finish(turn, GiveUp(Outcome.NOT_STARTED, errors.OWN_FAILURE, problem))
    else:
        turn.enter(Phase.PREPARING, e.Prepare(try_follow_up=not policy.by_requeue(turn.state)))


def _cleanup_seconds(run: Run, job: Job) -> float | None:
    before = run.last
    if not (before.end and before.outcome is Outcome.REQUEUED and before.job == job.target and job.queued_at):
        return None
    return max(0.0, round(job.queued_at - records.seconds(before.end.time), 1))


def _prepared(turn: Turn, answer: e.Answer) -> None:
    """Says at the start how the run will go on, or that it cannot."""
    turn.change(setup=turn.state.setup._replace(can_resume=answer.can_resume))
    state, setup, run = turn.state, turn.state.setup, turn.state.run
    way = "requeue" if policy.by_requeue(state) else "follow-up job"
    if answer.refused:
        way, problem = "nothing: it will save and stop", f"a follow-up job cannot be submitted: {answer.error}"
        if setup.settings.via == "follow-up":
            return ending.finish(turn, GiveUp(Outcome.NOT_STARTED, errors.OWN_FAILURE, problem))
        turn.change(setup=setup._replace(follow_up_problem=problem))
        turn.say(f"warning: requeue is off, and {problem}; or add `#SBATCH --requeue`")
    elif answer.error:
        turn.say(
            f"warning: could not try out a follow-up job: {answer.error}; it is tried again at the stop, "
            "and `#SBATCH --requeue` would need none"
        )
    turn.say(f"run {run.id}, attempt {run.attempts[-1].number}, job {state.job.target}; continues by {way}")
    if any(earlier.outcome is Outcome.FINISHED for earlier in run.attempts[-2:]):
        turn.say(f"run {run.id} had finished; it goes on only where the script has more to train")
    for warning in _warnings(state):
        turn.say(f"warning: {warning}")
    turn.say(timing.plan(state, turn.now))
    turn.enter(Phase.LAUNCHING, e.StartLaunch())


def _warnings(state: State) -> Iterator[str]:
    script, attempts = state.setup.script, state.run.attempts
    before = attempts[-2].start if attempts[1:] else None
    # Within one job and its follow-ups, a command line differs only by times and ids.
    resubmitted = before and state.job.target not in (before.job, attempts[-2].follow_up)
    if before and resubmitted and before.script not in ("", script.digest) and state.run.last_checkpoint():
        yield (
            f"run {state.run.id} was last run by another script or command line, as job {before.job} ({before.name}), "
            "and this one may load its checkpoints; if it is other work, cancel it and choose a new --run-id"
        )
    if state.job.has_time_min and policy.by_requeue(state):
        yield "a limit that Slurm has cut for --time-min stays cut in a requeue; --via follow-up asks for it anew"
    yield from script.warnings


def _launched(turn: Turn, answer: e.Answer) -> None:
    if answer.error:
        return ending.finish(turn, GiveUp(Outcome.NOT_STARTED, answer.status or errors.OWN_FAILURE, answer.error))
    unprotected.wait_anew(turn)
    # A grace time that began between two launches was announced to no task.
    poll_in = _AFTER_RELAUNCH_SECONDS if turn.state.launches[1:] else turn.state.setup.poll_seconds
    turn.change(poll_at=turn.now + poll_in)
    turn.change_launch(began_at=turn.now)
    turn.change_watchdog(since=turn.now)
    turn.enter(Phase.RUNNING)
    alerts.launched(turn)


def _move_on(turn: Turn) -> None:
    """The moves that follow from what is known, whichever event made it known."""
    commands.refuse_hopeless_saves(turn)
    state, launch = turn.state, turn.state.launch
    if launch.status is not None:
        # A signal to the whole job kills the script, while the loop that it started is still saving.
        return turn.enter(Phase.ORPHANED) if launch.status > 128 and launch.loops.open else teardown.begin(turn)
    if launch.failure:
        return teardown.begin(turn, launch.failure.text)
    if launch.own.end_for or launch.is_given_up:
        return teardown.begin(turn, launch.own.end_for or "nothing protects it")
    if state.cause and state.phase is Phase.RUNNING:
        turn.enter(Phase.STOPPING)
    # Another process's request must not cut short a fit() that has yet to save.
    saved = launch.asked is not Asked.NO and not launch.loops.open - {""}
    in_vain = state.is_stopped and commands.nobody_will_save(state)
    if state.phase is not Phase.EXITING and (saved or in_vain or launch.grace_from):
        turn.change_launch(grace_from=launch.grace_from or turn.now)
        turn.enter(Phase.EXITING)


def _exited(turn: Turn, event: e.Exited) -> None:
    if event.launch == len(turn.state.launches):
        turn.change_launch(status=event.status, ended_at=turn.now)


def _beat(turn: Turn, event: e.Beat) -> None:
    hangs.beat(turn, event)
    status.beat(turn, event)


def _grace_over(turn: Turn, _: e.Timer) -> None:
    if turn.state.phase is Phase.ORPHANED:
        teardown.begin(turn)
    elif turn.state.launch.grace_until is None:
        # Only once, or a script that starts step after step would never be ended.
        turn.enter(Phase.AWAITING_PYXIS, e.AwaitPyxis())
    else:
        teardown.begin(
            turn, f"it has outstayed --exit-grace of {format_duration(turn.state.setup.settings.exit_grace)}"
        )


def _pyxis_done(turn: Turn, answer: e.Answer) -> None:
    more = _AFTER_PYXIS_SECONDS if answer.busy and timing.can_wait(turn.state, turn.now) else 0.0
    turn.change_launch(grace_until=turn.now + more)
    turn.enter(Phase.EXITING)


def _last_moment(turn: Turn, _: e.Timer) -> None:
    state, kill_wait = turn.state, turn.state.setup.site.kill_wait
    # A loop's own periodic save may not show, and a job that is preempted has no quick restart to lose.
    may_be_saving = state.launch.saves.under_way or (state.cause is Cause.PREEMPTED and state.launch.loops.open)
    if state.slurm_kills_at < math.inf:
        teardown.begin(turn, "Slurm is about to kill the job")
    elif may_be_saving and isinstance(policy.decide(state.with_launch(status=None)), Requeue):
        # A save is about to be cut off. A requeue now keeps the job, and gives the save KillWait more seconds.
        turn.say(f"requeueing now, which gives a save under way up to {format_duration(kill_wait)} more")
        turn.change(slurm_kills_at=turn.now + kill_wait)
        turn.do(e.RequeueJob())
    else:
        teardown.begin(turn, f"{format_duration(max(0, state.job.deadline - turn.now))} are left")


def _answered(turn: Turn, answer: e.Answer) -> None:
    (hangs.examined if isinstance(answer.task, e.Examine) else stops.answered)(turn, answer)


def _signalled(turn: Turn, event: e.Signal) -> None:
    (stops if turn.state.phase in _UNDECIDED else ending).signalled(turn, event)


# What becomes of the command and its loops once we end them means nothing.
_UNENDED = (*LAUNCHED, Phase.AWAITING_PYXIS)
# Until the decision, calls are answered and what Slurm says counts.
_WAITING = (Phase.INSPECTING, Phase.PLACING, Phase.PAUSING)
_UNDECIDED = (*_UNENDED, Phase.TEARING_DOWN, Phase.CLEARING, Phase.DECIDING, *_WAITING)
_DECIDED = (Phase.CHECKING, Phase.REQUEUEING, Phase.CONFIRMING, Phase.SUBMITTING, Phase.SETTLING)
_EVENTS: dict[object, tuple[Callable[[Turn, Any], None], tuple[Phase, ...]]] = {
    e.Begun: (_begin, (Phase.PREPARING,)),
    e.Signal: (_signalled, (*_UNDECIDED, *_DECIDED)),
    e.Suspended: (stops.suspended, LAUNCHED),
    e.Answer: (_answered, _UNDECIDED),
    e.Exited: (_exited, _UNENDED),
    e.LoopGone: (loops.gone, _UNENDED),
    e.Beat: (_beat, _UNENDED),
    e.Watched: (own_saves.looked, _UNENDED),
    e.Found: (own_saves.found, _UNDECIDED),
    e.Left: (own_saves.left, _UNDECIDED),
    e.StopCommand: (commands.stop, _UNDECIDED),
    e.SaveCommand: (commands.save, _UNDECIDED),
    e.Died: (loops.died, _UNENDED),
    **dict.fromkeys(
        (calls.Poll, calls.Hello, calls.Heartbeat, calls.Saving, calls.Goodbye), (clients.poll, _UNDECIDED)
    ),
    calls.Once: (once.called, _UNDECIDED),
    calls.SignalSeen: (clients.signal_seen, _UNDECIDED),
    calls.Stats: (clients.stats, _UNDECIDED),
    calls.BatchDigest: (clients.batch_digest, _UNDECIDED),
    calls.Saved: (clients.saved, _UNDECIDED),
    calls.SaveFailed: (clients.save_failed, _UNDECIDED),
    calls.RequeueRequest: (clients.requeue_request, _UNDECIDED),
    e.Timer.POLL: (lambda turn, _: stops.poll(turn), _UNDECIDED),
    e.Timer.ANSWER: (lambda turn, _: stops.settle(turn), _UNDECIDED),
    # The limit may have been raised since the last look.
    e.Timer.MARGIN: (lambda turn, _: stops.suspect(turn, Cause.CLOCK), LAUNCHED),
    e.Timer.NO_CLIENT: (unprotected.look, LAUNCHED),
    e.Timer.GRACE: (_grace_over, LAUNCHED),
    e.Timer.LAST_MOMENT: (_last_moment, LAUNCHED),
    e.Timer.RETRY: (ending.try_again, (Phase.CHECKING, Phase.PAUSING)),
    e.Timer.HANG: (lambda turn, _: hangs.look(turn, timing.can_reach_nodes(turn.state, turn.now)), LAUNCHED),
}
# What ends each phase that waits for a task.
_ANSWERS: dict[Phase, Callable[[Turn, e.Answer], None]] = {
    Phase.PREPARING: _prepared,
    Phase.LAUNCHING: _launched,
    Phase.AWAITING_PYXIS: _pyxis_done,
    Phase.TEARING_DOWN: teardown.launch_ended,
    Phase.CLEARING: teardown.nodes_reached,
    Phase.DECIDING: ending.decide,
    Phase.INSPECTING: ending.inspected,
    Phase.PLACING: ending.placed,
    Phase.CHECKING: ending.checked,
    Phase.REQUEUEING: ending.requeue_sent,
    Phase.CONFIRMING: ending.checked,
    Phase.SUBMITTING: ending.submitted,
    Phase.SETTLING: ending.settled,
}
