"""The phases after the launch: the decision, and then the requeue or the follow-up job."""

from __future__ import annotations

import dataclasses
import math

from host_agent import errors
from host_agent.core import (
    alerts,
    blame,
    fallback,
    hangs,
    own_saves,
    policy,
    records,
    recovery,
    stops,
    timing,
    unprotected,
)
from host_agent.core import events as e
from host_agent.core.job import ENDED_BY_SLURM, GPU_CHECK_SECONDS, PAST_REQUEUE, Cause, slurm_cause
from host_agent.core.records import Outcome
from host_agent.core.state import (
    Asked,
    Conclusion,
    FollowUp,
    GiveUp,
    Held,
    Launch,
    LoopState,
    Phase,
    Recovery,
    Relaunch,
    Requeue,
    State,
    Turn,
)
from host_agent.settings import format_duration

# Slurm is tried until the job's end, within these bounds.
_LEAST_RETRY_SECONDS, _UNLIMITED_RETRY_SECONDS = 10.0, 3600.0
# And for this much longer while it fails: a controller that is away ends no job.
OVERTIME_SECONDS = 86400.0
_PLACING_SECONDS = 20.0
_SILENCE_SECONDS = 5.0
_REPORT_IT = "if the failures go on, tell your administrators"


def may_be_a_nodes_fault(state: State) -> bool:
    """The other ranks fail at once when a node dies, or wait for it, and Slurm notices minutes later."""
    plan, launch = policy.decide(state), state.launch
    blamed = isinstance(plan, GiveUp) and plan.outcome in policy.BLAMING
    return (
        blamed
        and bool(launch.status or launch.deaths.unhandled or launch.failure)
        and state.cause is not Cause.TERMINATED
    )


def decide(turn: Turn, answer: e.Answer) -> None:
    stops.answered(turn, answer)
    stops.settle(turn)
    turn.change(poll_at=math.inf)
    own_saves.settle(turn)
    launch = turn.state.launch
    if (launch.shrunk_at < math.inf or launch.nodes_alive is False) and may_be_a_nodes_fault(turn.state):
        stops.stop(turn, Cause.NODE_LOST)
    _note_the_failure(turn)
    state, plan = turn.state, recovery.decide(turn.state, turn.now)
    may_ask = answer.job and state.can_start_steps and timing.can_wait(state, turn.now + _PLACING_SECONDS)
    if may_ask and recovery.wants_gpus_checked(state) and timing.can_wait(state, turn.now + GPU_CHECK_SECONDS):
        turn.change_launch(complaints=())
        return turn.enter(Phase.INSPECTING, e.CheckGpus())
    if may_ask and launch.excluded is None and (node := recovery.suspect_node(state, plan)):
        turn.change_launch(excluded="")
        return turn.enter(Phase.PLACING, e.Place(node))
    if isinstance(plan, Relaunch) and (pause := recovery.pause(state) or _SILENCE_SECONDS * (answer.job is None)):
        # Only Slurm can say that the job was not cancelled.
        turn.change_launch(has_paused=True)
        turn.change(retry_at=turn.now + pause)
        return turn.enter(Phase.PAUSING)
    _warn_of_lost_work(turn, plan)
    if getattr(plan, "outcome", None) not in (Outcome.FINISHED, Outcome.CANCELLED):
        own_saves.warn_of_lost_work(turn)
    turn.write(_decision(turn, plan))
    if isinstance(plan, Relaunch):
        return _relaunch(turn)
    if plan == policy.STOPPED:
        return keep_its_place(turn)
    if isinstance(plan, Conclusion):
        # Then Slurm may have requeued the job, or may yet for its node, and that attempt must carry on.
        unsure = answer.job is None or state.launch.nodes_alive is None
        return finish(turn, plan, final=not (unsure and plan.outcome in policy.BLAMING))
    requeues, stalled = state.run.earlier_counts()
    turn.say(
        f"continuing: {plan.why}; requeue {requeues + 1} of {state.setup.settings.max_requeues}"
        + (f"; attempt {stalled + 1} in a row without progress" if plan.stalled else "")
    )
    _go_on(turn, plan)


def keep_its_place(turn: Turn) -> None:
    """A stopped run goes back into the queue as any other does, but held. So what waits for it goes on waiting."""
    if turn.state.setup.site.can_hold:
        _go_on(turn, policy.way_on(turn.state, policy.STOPPED.why))
    else:
        finish(turn, policy.STOPPED)


def _go_on(turn: Turn, plan: Recovery) -> None:
    state = turn.state
    turn.do(e.Do.SYNC)
    end = state.job.end or turn.now + _UNLIMITED_RETRY_SECONDS
    if state.cause not in ENDED_BY_SLURM:
        # A requeue at the last moment has not got through, or not for sure.
        turn.change(slurm_kills_at=math.inf)
    turn.change(plan=plan, retry_until=max(end, turn.now + _LEAST_RETRY_SECONDS))
    if isinstance(plan, Requeue):
        turn.do(e.Do.KEEP_LOGS)
    turn.enter(Phase.CHECKING, e.Look(turn.now))


def inspected(turn: Turn, answer: e.Answer) -> None:
    turn.change_launch(complaints=answer.complaints)
    if answer.error:
        turn.say(f"the GPUs could not be checked: {answer.error}")
    for one in answer.complaints:
        if one in blame.upheld(turn.state):
            turn.say(f"warning: on {one.node}, {one.text}; tell your administrators")
        else:
            turn.say(f"on {one.node}, {one.text}; that was so before this launch, and does not explain its failure")
    ask_slurm(turn)


def placed(turn: Turn, answer: e.Answer) -> None:
    assert isinstance(answer.task, e.Place)
    if not answer.excluded:
        why = answer.error or "too few other nodes are left"
        turn.say(f"warning: node {answer.task.node} seems to be at fault, but is not excluded: {why}; {_REPORT_IT}")
    turn.change_launch(excluded=answer.excluded)
    ask_slurm(turn)


def ask_slurm(turn: Turn) -> None:
    turn.change(retry_at=math.inf, poll_at=math.inf)
    turn.enter(Phase.DECIDING, e.Look(turn.now))


def _note_the_failure(turn: Turn) -> None:
    state, launch = turn.state, turn.state.launch
    if state.run.attempts[-1].failures or (failure := recovery.to_blame(state)) is None:
        return
    step = launch.watchdog.step if failure.step is None else failure.step
    failure = dataclasses.replace(failure, time=turn.time, step=step, stage="".join([*launch.claims.by_stage][-1:]))
    turn.change_launch(failure=failure)
    turn.write(failure)
    has_trained = step is not None or bool(state.run.own_saves)
    could = failure.fault is not records.Fault.EXIT and not state.setup.settings.recover and has_trained
    turn.say(f"first error: {failure}" + "; --recover would go on after it" * could)


def _relaunch(turn: Turn) -> None:
    state, last = turn.state, turn.state.run.last_checkpoint()
    whence = f", from {fallback.offered(state.run, last.stage)[0].path}" if last else ", with no checkpoint"
    # Only the launch's own look at the files says which of the program's saves is whole.
    whence *= not isinstance(last, records.OwnSave)
    turn.say(f"recovering: launch {state.run.attempts[-1].launch} of this attempt{whence}")
    turn.change(launches=(*state.launches, Launch(suspensions=state.launch.suspensions)), cause=None)
    turn.enter(Phase.LAUNCHING, e.StartLaunch())


def _warn_of_lost_work(turn: Turn, plan: Conclusion | Recovery) -> None:
    launch, loops = turn.state.launch, turn.state.launch.loops
    lost = timing.awake(turn.state, launch.ended_at, launch.ended_at - launch.saves.unsaved_since)
    stages = [name for name, claim in launch.claims.by_stage.items() if claim in loops.open]
    stages += [*launch.claims.by_stage][-1:] if loops.state is LoopState.BROKEN else []
    unsaved = launch.asked is Asked.NO and not all(map(turn.state.run.is_finished, stages))
    if unsaved and lost > 0 and getattr(plan, "outcome", None) not in (Outcome.FINISHED, Outcome.CANCELLED):
        remedy = turn.state.run.trouble() if turn.state.run.save_error() else "a shorter --save-every would lose less"
        turn.say(f"warning: a loop ended without a save, so up to {format_duration(lost)} of work was lost; {remedy}")
    for name in turn.state.run.left_waiting() if getattr(plan, "outcome", None) is Outcome.FINISHED else ():
        if name not in launch.claims.by_stage:
            turn.say(
                f"warning: stage {name or 'main'} was stopped and never finished; later work has taken its place. "
                "If you need its result, have the script run that fit again"
            )


def _decision(turn: Turn, plan: Conclusion | Recovery) -> records.Decision:
    launch = turn.state.launch
    # A save that was cut off takes longer than it got, and the next margin must know. One that hung shows nothing.
    ran_out = launch.status is None and not (launch.failure or launch.watchdog.is_hang)
    spans = [launch.ended_at - since for since in launch.saves.under_way.values() if ran_out]
    saves = [1.5 * timing.awake(turn.state, launch.ended_at, seconds) for seconds in spans]
    kind, goes_on = (
        (records.Relaunch, Outcome.RELAUNCHED) if isinstance(plan, Relaunch) else (records.Decision, Outcome.REQUEUEING)
    )
    return kind(
        turn.time,
        plan.outcome if isinstance(plan, Conclusion) else goes_on,
        plan.why,
        stalled=isinstance(plan, Recovery) and plan.stalled,
        save_seconds=max([0.0, *saves, launch.saves.slowest_unrecorded or 0.0]) or None,
        wait_seconds=timing.recurring(launch.waits.longest),
        exit_seconds=None if launch.grace_from is None else launch.ended_at - launch.grace_from,
        waits=list(launch.waits.longest),
        paces=hangs.learned(turn.state),
        cut_off=_broken_stage(turn.state) if isinstance(plan, Recovery) else None,
    )


def _broken_stage(state: State) -> str | None:
    """A loop that raises counts as ended, since the script may catch that. Here it has not."""
    launch, loops = state.launch, state.launch.loops
    crashed = state.run.attempts[-1].failures or (state.cause is Cause.NODE_LOST and launch.asked is Asked.NO)
    broken = loops.open - {""} or loops.state is LoopState.BROKEN
    return next(reversed([*launch.claims.by_stage]), None) if crashed and broken else None


def checked(turn: Turn, answer: e.Answer) -> None:
    """Looking first makes a second try harmless where the first got through."""
    state, held = turn.state, turn.state.run.attempts[-1].follow_up
    if answer.job is None:
        return _failed(turn, answer.error, answer.refused)
    cause = slurm_cause(state.setup.job, answer.job, state.cause)
    # With afterok, Slurm itself drops the follow-up of a cancelled job. But a job that is preempted, timed out or
    # short of a node never counts as ok; its follow-up checks for a cancel when it starts.
    overdue = turn.now + timing.ANSWER_SECONDS > answer.job.deadline
    dependency = "afterany" if cause or overdue or state.cause is Cause.NODE_LOST else "afterok"
    if cause is Cause.CANCELLED:
        _conclude(turn, policy.CANCELLED, e.Discard() if held else None)
    elif held and state.is_stopped:
        # One task that fails would fail its array for good, and the jobs that wait for that.
        status = 0 if state.job.array_index else errors.UNFINISHED
        _conclude(turn, Held(Outcome.STOPPED, status, policy.STOPPED.why), e.Release("afterany", stays_held=True))
    elif held:
        _conclude(turn, Conclusion(Outcome.FOLLOWED, 0, f"job {held} continues the run"), e.Release(dependency))
    elif cause is Cause.REQUEUED and state.is_stopped:
        turn.do(e.Do.KEEP_LOGS)
        _conclude(turn, Held(**vars(policy.STOPPED)), None if answer.job.is_held else e.Hold())
    elif cause is Cause.REQUEUED:
        turn.do(e.Do.KEEP_LOGS)
        # The nodes first, while Slurm's own wait keeps the job from starting.
        task = e.Exclude(state.launch.excluded) if state.launch.excluded else _wait(state)
        _conclude(turn, _requeued(state, "when the scheduler allows"), task)
    elif isinstance(state.plan, FollowUp):
        if state.setup.settings.via == "requeue":
            return _failed(turn, "Slurm does not requeue this job; use --via auto", refused=True)
        turn.enter(Phase.SUBMITTING, e.Submit(dependency, state.launch.excluded or ""))
    elif cause in PAST_REQUEUE:
        _failed(turn, f"the job is ending: {cause.value}", refused=True)
    elif state.phase is Phase.CONFIRMING:
        _failed(turn, "scontrol reported success, but the restart count has not risen", refused=False, overtime=0)
    else:
        turn.enter(Phase.REQUEUEING, e.RequeueJob(past_limit=cause is Cause.TIMED_OUT, held=state.is_stopped))


def requeue_sent(turn: Turn, answer: e.Answer) -> None:
    if answer.error:
        return _failed(turn, answer.error, answer.refused)
    turn.enter(Phase.CONFIRMING, e.Look(turn.now))


def submitted(turn: Turn, answer: e.Answer) -> None:
    if answer.error:
        return _failed(turn, answer.error, answer.refused)
    turn.write(records.Successor(turn.time, answer.follow_up))
    if turn.state.launch.excluded:
        turn.say(f"excluded from now on: {turn.state.launch.excluded}")
    turn.do(e.Do.SYNC)
    turn.enter(Phase.CHECKING, e.Look(turn.now))


def settled(turn: Turn, answer: e.Answer) -> None:
    state, plan = turn.state, turn.state.plan
    assert isinstance(plan, Conclusion)
    if isinstance(answer.task, e.Exclude):
        nodes = answer.task.nodes
        problem = f"warning: cannot exclude {nodes}, so the job may start there again: {answer.error}; {_REPORT_IT}"
        turn.say(problem if answer.error else f"excluded from now on: {nodes}")
        return _conclude(turn, plan, _wait(state))
    if isinstance(answer.task, e.SetWait) and not answer.error:
        usual = format_duration(state.setup.site.requeue_wait)
        plan = _requeued(
            state, f"in {format_duration(answer.task.seconds)}, or {usual} after a clean-up that takes longer"
        )
    if isinstance(answer.task, (e.Release, e.Hold)) and answer.error:
        return _failed(turn, answer.error, answer.refused)
    if isinstance(answer.task, e.Discard) and answer.error:
        turn.say(f"warning: job {state.run.attempts[-1].follow_up} stays held ({answer.error}); cancel it")
    _conclude(turn, plan, None)


def try_again(turn: Turn, _: e.Timer) -> None:
    if turn.state.phase is Phase.PAUSING:
        return ask_slurm(turn)
    turn.change(retry_at=math.inf)
    turn.enter(Phase.CHECKING, e.Look(turn.now))


def signalled(turn: Turn, event: e.Signal) -> None:
    """A controller that is back may begin by ending the job, and then only KillWait is left."""
    state = turn.state
    if event.number == e.SIGTERM and state.slurm_kills_at == math.inf:
        kills_at = turn.now + state.setup.site.kill_wait
        turn.change(slurm_kills_at=kills_at, retry_until=kills_at - timing.ANSWER_SECONDS, pause=0.0)
        turn.change(retry_at=turn.now if state.retry_at < math.inf else math.inf)


def finish(turn: Turn, end: Conclusion, final: bool = True) -> None:
    state, run = turn.state, turn.state.run
    turn.write(records.End(turn.time, end.outcome, end.status, end.why, final, held=isinstance(end, Held)))
    line = f"{end.outcome.value}: {end.why}"
    if isinstance(end, GiveUp):
        line += f"; {run.trouble()}" * (run.trouble() not in line)
        if checkpoint := run.last_checkpoint():
            whole = state.launch.own.newest if isinstance(checkpoint, records.OwnSave) else ""
            line += f"; the last checkpoint is {whole or checkpoint.path}"
        line += f"; to go on, submit the script again with REQUEUE_BRIDGE_RUN_ID={run.id}"
        line += f" or run `bridge-agent resume {run.id}`" * state.setup.can_resume
    if isinstance(end, Held):
        job = turn.state.run.last_job
        line += f"; job {job} is held in the queue; `bridge-agent resume {job}` goes on, and `scancel {job}` ends it"
    if end.outcome is Outcome.FINISHED:
        unprotected.finished(turn)
    turn.say(line)
    stays_queued = isinstance(end, Held) and not run.last.follow_up
    if stays_queued or (run.restarts_unasked(state.setup.job, state.setup.site) and end != policy.CANCELLED):
        turn.effects += [e.Do.KEEP_LOGS, e.Do.POINT_TO_LOGS]
    elif isinstance(end, GiveUp):
        turn.do(e.Do.COPY_LOGS)
    turn.do(e.Do.SYNC)
    alerts.ended(turn, end)
    turn.change(plan=end)
    turn.enter(Phase.DONE)


def _wait(state: State) -> e.SetWait | None:
    return e.SetWait(delay) if (delay := timing.restart_delay(state)) else None


def _requeued(state: State, when: str) -> Conclusion:
    return Conclusion(Outcome.REQUEUED, errors.REQUEUED, f"job {state.job.target} may start again {when}")


def _conclude(turn: Turn, end: Conclusion, last_task: e.Task | None) -> None:
    if isinstance(turn.state.plan, Requeue) and isinstance(end, GiveUp):
        turn.do(e.Do.RESTORE_LOGS)
    if last_task is None:
        return finish(turn, end, final=end.outcome in (Outcome.CANCELLED, Outcome.STOPPED))
    turn.change(plan=end)
    turn.enter(Phase.SETTLING, last_task)


def _failed(turn: Turn, error: str, refused: bool, overtime: float = OVERTIME_SECONDS) -> None:
    state, plan = turn.state, turn.state.plan
    left = state.retry_until + (overtime if state.slurm_kills_at == math.inf else 0.0) - turn.now
    if refused and isinstance(plan, Requeue) and state.setup.settings.via != "requeue":
        turn.say(f"Slurm refuses the requeue ({error}); trying a follow-up job")
        turn.do(e.Do.RESTORE_LOGS)
        turn.change(plan=FollowUp(plan.why, plan.stalled))
        turn.enter(Phase.CHECKING, e.Look(turn.now))
    elif (refused or left <= 0) and state.is_stopped:
        turn.say(f"warning: the job cannot keep its place in the queue ({error}); hold any job that waits for it")
        _conclude(turn, policy.STOPPED, None)
    elif refused or left <= 0:
        why = f"the job could NOT be continued: {error}"
        _conclude(turn, GiveUp(Outcome.NOT_CONTINUED, errors.OWN_FAILURE, why), None)
    else:
        turn.say(f"{error}; trying again for up to {format_duration(left)}")
        # From about half a second to 20, and different for each task of an array.
        pause = min(2 * state.pause, state.setup.poll_seconds / 4) or state.setup.poll_seconds / 160
        turn.change(pause=pause, retry_at=turn.now + min(left, pause))
        turn.enter(Phase.CHECKING)
