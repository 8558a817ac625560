"""What `--recover` makes of a launch that has failed. Where the policy would give up, the first error decides."""

from __future__ import annotations

import re

from host_agent import errors
from host_agent.core import blame, hangs, own_pace, policy, records, timing, unprotected
from host_agent.core.blame import Blame
from host_agent.core.job import Cause
from host_agent.core.records import Failure, Fault, Outcome
from host_agent.core.state import Conclusion, GiveUp, LoopState, Recovery, Relaunch, State

_TRIES = 3
_MOST_WITHOUT_PROGRESS = 10
# A checkpoint without a step may hold nothing new.
_MOST_WITHOUT_STEPS = 20
# Failures "keep starting" on a node that has had three of the last five, within a day.
_RECENT, _RECENT_SECONDS = 5, 86400.0
_PORT = re.compile("EADDRINUSE|address already in use", re.IGNORECASE)
_PORT_PAUSES = (3.0, 6.0, 12.0, 24.0, 48.0)
_START_PAUSE_SECONDS = 5.0
# A program that saves by itself shows nothing until its first save. One that has run for this long did get going.
_UNDER_WAY_SECONDS = 300.0
# Where one task exits with a status of its own, srun or a pipe gives one of these.
_SECOND_HAND = (None, 0, 1, 137, 143)
# A hang that a collective's timeout has ended shows as either.
_KILLS, _ERRORS = (Fault.SIGNAL, Fault.HANG), (Fault.EXCEPTION, Fault.HANG)


def to_blame(state: State) -> Failure | None:
    """The launch's first error, unless something else explains its end."""
    failure, plan = state.launch.failure, policy.decide(state)
    if failure is None or not isinstance(plan, Conclusion) or state.cause is Cause.TERMINATED:
        return None
    if (death := state.launch.deaths.unhandled) and death.left_running:
        return None
    if failure.fault in _KILLS and _has_got_over_a_kill(state):
        return None
    hidden = plan.outcome is Outcome.FINISHED and _is_hidden(state, failure)
    return failure if plan.outcome in policy.BLAMING or hidden else None


def _has_got_over_a_kill(state: State) -> bool:
    """The log still shows it, after the script has trained again and to the end."""
    launch, status = state.launch, state.launch.status
    has_handled_it = launch.deaths.was_outlived and launch.loops.state is LoopState.DONE and not launch.deaths.unhandled
    return has_handled_it and status is not None and status < 128


def _is_hidden(state: State, failure: Failure) -> bool:
    """Behind a status of 0. The policy knows only of the first node's processes, and of kills only in a loop."""
    script, launch = state.setup.script, state.launch
    killed = failure.fault in _KILLS and bool(script.pipes_away and launch.step_error and launch.watchdog.work)
    return state.setup.settings.recover and (killed or (script.drops_statuses and failure.fault in _ERRORS))


def decide(state: State, now: float) -> Conclusion | Recovery:
    launch, plan = state.launch, policy.decide(state)
    if not state.setup.settings.recover or (failure := to_blame(state)) is None:
        return plan
    if failure.fault is Fault.EXIT:
        status = failure.status if launch.status in _SECOND_HAND else launch.status
        return GiveUp(Outcome.FAILED, status, f"{failure}; that is deliberate, and not tried again") if status else plan
    if state.cause is Cause.CANCELLED:
        return policy.CANCELLED
    if state.is_stopped:
        return policy.STOPPED
    if (why := _hopeless(state, failure)) and not _has_hope_elsewhere(state, failure):
        status = launch.status or (errors.UNFINISHED if failure.fault is Fault.HANG else errors.HIDDEN_FAILURE)
        remedy = "" if _has_trained(state, failure) else unprotected.remedy(state)
        return GiveUp(Outcome.FAILED, status, f"{why}: {failure}" + f"; {remedy}" * bool(remedy))
    if why := _needs_an_attempt(state, failure, now):
        return policy.within_limits(state, f"{failure}; {why}", answered=False)
    return Relaunch(str(failure), stalled=False)


def wants_gpus_checked(state: State) -> bool:
    """Where the answer could change what comes next."""
    setup, failure = state.setup, to_blame(state)
    is_open = state.cause in (None, Cause.TASK_TERMINATED) and not state.is_stopped and state.launch.complaints is None
    return setup.settings.recover and setup.has_gpus and is_open and bool(failure and failure.fault is not Fault.EXIT)


def suspect_node(state: State, plan: Conclusion | Recovery) -> str:
    """Those that the job had better do without, with commas between them."""
    failure = state.launch.failure
    if not (state.setup.settings.recover and isinstance(plan, Recovery)):
        return ""
    if state.cause is Cause.NODE_LOST:
        return state.launch.dead_node
    if failure is None or not to_blame(state) or not _can_move(state):
        return ""
    if unfit := blame.unfit_nodes(state):
        return unfit
    if _PORT.search(failure.text) or (whose := blame.of(failure)) is Blame.SCRIPT:
        return ""
    recent = [
        one
        for one in _earlier(state)[1 - _RECENT :]
        if records.seconds(failure.time) - records.seconds(one.time) < _RECENT_SECONDS
    ]
    there = [one for one in recent if one.node == failure.node and blame.of(one) is not Blame.SCRIPT]
    # A GPU may get over one error, and a launch costs far less than the queue.
    is_broken = whose is Blame.NODE and (Blame.NODE in map(blame.of, there) or bool(_hopeless(state, failure)))
    # The third try is the last, so one that may be the node's fault gets it elsewhere.
    last_try = any(one in there for one in _repeats(state, failure)) and whose is not Blame.UNKNOWN
    return failure.node if len(there) + 1 >= _TRIES or last_try or is_broken else ""


def pause(state: State) -> float:
    """Before the next launch. What keeps one from starting, such as a port in use, is seldom gone at once."""
    failure = state.launch.failure
    if failure is None or state.launch.has_paused:
        return 0.0
    if _PORT.search(failure.text):
        return _PORT_PAUSES[_ports_in_a_row(state)]
    got_going = failure.step is not None or state.launch.watchdog.step is not None or state.launch.own.has_written
    return 0.0 if got_going else _START_PAUSE_SECONDS


def _can_move(state: State) -> bool:
    """Otherwise to leave a node would be to end the run."""
    has_a_way = policy.by_requeue(state) or not state.setup.follow_up_problem
    return has_a_way and isinstance(policy.within_limits(state, "", answered=False), Recovery)


def _has_hope_elsewhere(state: State, failure: Failure) -> bool:
    """The tries that bad nodes have used up say nothing of the script. --max-stalled-attempts ends the search."""
    is_the_nodes = failure.node and blame.of(failure) is Blame.NODE and _has_trained(state, failure)
    return bool(is_the_nodes or blame.unfit_nodes(state)) and state.launch.excluded != "" and _can_move(state)


def _hopeless(state: State, failure: Failure) -> str:
    is_passing = failure.fault is Fault.HANG or blame.of(failure) is Blame.NODE or _PORT.search(failure.text)
    if not is_passing and not _has_trained(state, failure):
        is_blind = bool(unprotected.remedy(state))
        return (
            "it failed, and nothing shows that it had trained"
            if is_blind
            else "it failed before the run had ever trained"
        )
    if not _PORT.search(failure.text) and len(_repeats(state, failure)) + 1 >= _TRIES:
        return f"the same error has come {_TRIES} times at the same step"
    times = 1 + sum(_is_the_same(one, failure) for one in _earlier(state))
    if times >= _MOST_WITHOUT_STEPS and not state.run.has_steps:
        return f"the same error has come {_MOST_WITHOUT_STEPS} times, and no checkpoint has a step to show progress"
    without_progress = 0
    for one in reversed(state.run.since_restart()):
        if one.progressed:
            break
        # The wait for a port has its own end.
        own = [failure] if one is state.run.attempts[-1] else one.failures
        without_progress += any(not _PORT.search(each.text) for each in own)
    return f"{without_progress} launches in a row have failed with no new checkpoint" * (
        without_progress >= _MOST_WITHOUT_PROGRESS
    )


def _needs_an_attempt(state: State, failure: Failure, now: float) -> str:
    launch, start_up = state.launch, hangs.learned(state).get(hangs.START_UP, 0.0)
    if launch.excluded and (unfit := blame.unfit_nodes(state)):
        return f"the GPUs of {unfit} are not fit for use"
    if launch.excluded:
        return f"failures keep starting on {failure.node}"
    if launch.leftovers or launch.nodes_alive is None:
        return "the nodes could not all be cleared"
    if _PORT.search(failure.text) and _ports_in_a_row(state) >= len(_PORT_PAUSES):
        return "that port stays in use"
    if state.cause and state.cause is not Cause.TASK_TERMINATED:
        return str(state.cause.value)
    if own_pace.is_in_charge(state):
        first_save_at = now + pause(state) + (own_pace.start_up(state) or 0.0)
        return "too little time is left for a save" * (first_save_at >= own_pace.last_start(state))
    # A launch is worth it if it trains for as long as it takes to start.
    return "too little time is left for a launch" * (now + pause(state) + 2 * start_up >= timing.stop_time(state))


def _has_trained(state: State, failure: Failure) -> bool:
    run, watchdog = state.run, state.launch.watchdog
    if run.last_checkpoint() or watchdog.step is not None or failure.step is not None:
        return True
    launch = state.launch
    has_lasted = launch.ended_at - launch.began_at > _UNDER_WAY_SECONDS
    if own_pace.is_in_charge(state) and (launch.own.has_written or has_lasted):
        return True
    # A client without a heartbeat file shows no steps, and a shell script has no loop to announce.
    shown = run.attempts[:-1] if watchdog.work else run.attempts
    earlier = hangs.START_UP in hangs.learned(state)
    return earlier or any(one.training or (one.client and not one.client.loop) for one in shown)


def _earlier(state: State) -> list[Failure]:
    failures = (failure for one in state.run.since_restart()[:-1] for failure in one.failures)
    return [failure for failure in failures if not _PORT.search(failure.text)]


def _repeats(state: State, failure: Failure) -> list[Failure]:
    launches = state.run.since_restart()
    # Where no step shows, a new checkpoint says that the run has got past the place.
    is_blind = failure.step is None or not state.run.has_steps
    # Not a final one, which a script may record again in every launch.
    got_on = (at for at, one in enumerate(launches) if one.progressed and not (one.checkpoint and one.checkpoint.final))
    since = max(got_on, default=0) if is_blind else 0
    return [one for launch in launches[since:-1] for one in launch.failures if _is_the_same(one, failure)]


def _ports_in_a_row(state: State) -> int:
    earlier = reversed(state.run.attempts[-state.run.attempts[-1].launch : -1])
    others = (at for at, one in enumerate(earlier) if not any(_PORT.search(each.text) for each in one.failures))
    return next(others, state.run.attempts[-1].launch - 1)


def _is_the_same(one: Failure, other: Failure) -> bool:
    """Sizes, addresses and process ids differ from one time to the next."""
    plain = [re.sub(r"0x[0-9a-f]+|[\d.]+\w*", "", each.text) for each in (one, other)]
    return (one.fault, one.stage, one.step, plain[0]) == (other.fault, other.stage, other.step, plain[1])
