"""How a stop falls due: from signals, the clock, and what Slurm says of the job."""

from __future__ import annotations

import dataclasses
import math

from host_agent.core import events as e
from host_agent.core import hangs, records, timing
from host_agent.core.job import ENDED_BY_SLURM, Cause, outranks, slurm_cause
from host_agent.core.state import Asked, Phase, Suspicion, Turn
from host_agent.settings import format_duration

# A grace time is announced to the tasks alone, and once they have been told to stop, none passes that on.
_POLL_SECONDS = {
    Phase.STOPPING: 10.0,
    **dict.fromkeys((Phase.EXITING, Phase.AWAITING_PYXIS, Phase.TEARING_DOWN, Phase.CLEARING, Phase.PAUSING), 5.0),
}
_SUSPENSIONS = 64
_GOES_ON = "; the job goes on, and if this keeps coming, ask your administrators about Slurm's controller"


def signalled(turn: Turn, event: e.Signal) -> None:
    is_warning = event.number == turn.state.setup.settings.warning_signal
    if is_warning or event.number == e.SIGTERM:
        hear(turn, event.number, is_warning, Cause.TERMINATED)
    else:
        stop(turn, Cause.TERMINATED)


def suspended(turn: Turn, event: e.Suspended) -> None:
    """That time was no save and no step, and Slurm has added it to the job."""
    state, launch = turn.state, turn.state.launch
    turn.change_launch(
        suspensions=(*launch.suspensions[-_SUSPENSIONS:], (turn.now, event.seconds)),
        grace_from=launch.grace_from and launch.grace_from + event.seconds,
    )
    turn.change(
        client_by=state.client_by + event.seconds, client_awaited_since=state.client_awaited_since + event.seconds
    )
    hangs.suspended(turn, event.seconds)
    if state.cause and state.job.end:
        # Until Slurm says so itself: by the old end, a save under way would be cut off at once.
        turn.change(job=dataclasses.replace(state.job, end=state.job.end + event.seconds))
    poll(turn)


def hear(turn: Turn, number: int, is_warning: bool, otherwise: Cause) -> None:
    if number == e.SIGTERM:
        suspect(turn, Cause.WARNING if is_warning else otherwise)
    elif turn.state.cause is None:
        stop(turn, Cause.WARNING)
        # A site may announce preemption with the user's signal.
        poll(turn)


def suspect(turn: Turn, cause: Cause) -> None:
    """SIGTERM carries no cause, so Slurm is asked before anything is decided."""
    earlier = turn.state.suspicion
    if earlier is None or earlier.cause is Cause.CLOCK or outranks(cause, earlier.cause, False):
        turn.change(suspicion=Suspicion(cause, turn.now))
        poll(turn)


def poll(turn: Turn) -> None:
    if turn.state.phase is Phase.DECIDING:
        # An answer to an earlier question says nothing about what has just happened.
        return turn.enter(Phase.DECIDING, e.Look(turn.now))
    turn.change(poll_at=turn.now + turn.state.setup.poll_seconds)
    turn.do(e.Look(turn.now))


def poll_in_time(turn: Turn) -> None:
    """A stop may be long in coming, and a job that Slurm requeues is not lost if its grace runs out unheard."""
    state = turn.state
    if state.phase in _POLL_SECONDS and not (state.phase is Phase.STOPPING and state.setup.job.requeueable):
        turn.change(poll_at=min(state.poll_at, turn.now + _POLL_SECONDS[state.phase]))


def answered(turn: Turn, answer: e.Answer) -> None:
    state, job, task = turn.state, answer.job, answer.task
    if answer.error:
        turn.say("warning: " + "cannot read the job's record: " * isinstance(task, e.Look) + answer.error + _GOES_ON)
    if job is not None:
        cause = slurm_cause(state.setup.job, job, state.cause)
        if cause in (None, Cause.PREEMPTED) and job.end != state.job.end:
            turn.change(job=job)
            turn.say(f"the job's end has moved: {timing.plan(turn.state, turn.now)}")
        # Under --no-kill, Slurm takes a dead node out of the job and lets the rest run.
        if job.state == "RUNNING" and job.nodes < state.setup.job.nodes:
            turn.change_launch(shrunk_at=min(state.launch.shrunk_at, turn.now))
        if cause is not None:
            stop(turn, cause, has_steps=answer.busy)
    if isinstance(task, e.Look) and state.suspicion and task.asked_at >= state.suspicion.since:
        settle(turn)


def settle(turn: Turn) -> None:
    """Slurm has shown nothing else, or has not answered."""
    suspicion = turn.state.suspicion
    turn.change(suspicion=None)
    if suspicion and (suspicion.cause is not Cause.CLOCK or turn.now >= timing.stop_time(turn.state)):
        stop(turn, suspicion.cause)


def stop(turn: Turn, cause: Cause, has_steps: bool = False) -> None:
    state, launch, site = turn.state, turn.state.launch, turn.state.setup.site
    if not outranks(cause, state.cause, requested=launch.asked is not Asked.NO):
        return
    first, left = state.cause is None, state.job.deadline - turn.now
    turn.change(cause=cause)
    # A grace time is announced to the steps alone, and leaves no trace once Slurm has requeued the job.
    unheard = cause is Cause.REQUEUED and not (first and launch.loops.open and has_steps)
    turn.write(records.Stop(turn.time, cause.value, maybe_grace=cause is Cause.PREEMPTED or unheard))
    counted = left < math.inf and cause not in ENDED_BY_SLURM
    # After a hang, that signal was our own.
    if not (cause is Cause.TASK_TERMINATED and launch.failure):
        turn.say(f"stop due: {cause.value}" + (f"; {format_duration(max(0, left))} left" if counted else ""))
    if cause is Cause.WARNING and turn.now - launch.deaths.last_at <= 2 * timing.ANSWER_SECONDS:
        # A loop's death may be noticed before the warning that caused it.
        turn.change_loops(cut_short=True)
    if cause in ENDED_BY_SLURM:
        signalled = state.suspicion.since if state.suspicion else turn.now
        turn.change(slurm_kills_at=min(state.slurm_kills_at, signalled + site.kill_wait))
    if cause is Cause.REQUEUED:
        turn.do(e.Do.KEEP_LOGS)
    if launch.ended_at < math.inf:
        return
    if first and (number := state.setup.settings.notify_signal) and cause not in (Cause.CANCELLED, Cause.REQUEST):
        turn.change_launch(notified=True)
        turn.effects += [e.SignalSteps(number), e.Do.NOTIFY]
    elif cause in (Cause.TERMINATED, *ENDED_BY_SLURM) and not launch.loops.open:
        # srun would turn SIGTERM into SIGKILL for its tasks, so those get it from Slurm.
        turn.do(e.Do.TERMINATE)
        if cause is Cause.TERMINATED:
            turn.do(e.SignalSteps(e.SIGTERM))
    nobody_saves = not (launch.loops.open or turn.state.launch.notified)
    if cause is Cause.CANCELLED or (cause is Cause.TERMINATED and nobody_saves):
        turn.change_launch(grace_from=launch.grace_from or turn.now)
