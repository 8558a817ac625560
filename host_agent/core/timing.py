"""How long a stop takes, and so when each timer falls due."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from host_agent.core import hangs, own_pace
from host_agent.core.events import Timer
from host_agent.core.job import KILLING_SECONDS, PAST_REQUEUE, RESERVE_SECONDS, TIMEOUT_SECONDS, Cause
from host_agent.core.records import GOING_ON
from host_agent.core.state import LAUNCHED, Phase, State
from host_agent.settings import Settings, format_duration

# How long a decision waits for Slurm's answer.
ANSWER_SECONDS = 3.0
# From a stop falling due until all ranks know of it.
_HEARING_SECONDS = 2.0
# A slower exit is cut short, which loses nothing: the checkpoint is safe by then.
_LONGEST_EXIT_SECONDS = 5.0
_UNMEASURED_MARGIN_SECONDS = 600.0
# The most that a wait counts for which has come only twice, since two hangs are not rare in a week.
DOUBTED_WAIT_SECONDS = 300.0
_RECENT_ATTEMPTS = 4
# However quick the saves have been, a busy file system can stall the next.
_LEAST_MARGIN_SECONDS, _LEAST_MARGIN_SHARE = 120.0, 1 / 20
# Slurm counts in whole seconds, and the agent has yet to exit.
_CLEANUP_SLACK_SECONDS = 3.0


@dataclass(frozen=True)
class Measured:
    """Seconds: the slowest of the last saves, the longest wait between safe points that recurs, the time to exit,
    the slowest save of the last attempts, and the background write that a stop may have to wait for."""

    save: float | None = None
    wait: float = 0.0
    exit: float = 0.0
    slowest_save: float = 0.0
    write: float = 0.0


def longest(waits: Iterable[float]) -> tuple[float, ...]:
    """Clients repeat what they have said, and no two waits are equally long."""
    return tuple(sorted(set(waits), reverse=True)[:3])


def recurring(waits: Iterable[float]) -> float:
    """A wait that stands out alone was a hang. Until three are known there is nothing to stand out from."""
    top = longest(waits) or (0.0,)
    return max(top[-1], min(top[:2][-1], DOUBTED_WAIT_SECONDS))


def measured(state: State) -> Measured:
    launch, recent = state.launch, state.run.attempts[-_RECENT_ATTEMPTS:]
    decisions = [one.decision for one in recent if one.decision]
    waits = list(launch.waits.longest)
    for decision in decisions:
        waits += [min(decision.wait_seconds or 0, DOUBTED_WAIT_SECONDS)] if decision.waits is None else decision.waits
    saves = [seconds for seconds in (*state.run.saves, launch.saves.slowest_unrecorded) if seconds is not None]
    slowest_exit = max((decision.exit_seconds or 0.0 for decision in decisions), default=0.0)
    slowest_save = max((one.slowest_save for one in recent), default=0.0)
    write = max((one.write for one in recent), default=0.0)
    return Measured(max(saves, default=None), recurring(filter(None, waits)), slowest_exit, slowest_save, write)


def awake(state: State, now: float, seconds: float) -> float:
    """Of something that has just ended and took `seconds`, the part in which the job was not suspended."""
    slack = _HEARING_SECONDS + 1
    within = (
        long for end, long in state.launch.suspensions if end >= now - seconds - slack and long <= seconds + slack
    )
    return max(0.0, seconds - sum(within))


def least_margin(measured: Measured) -> float:
    """What one stop takes if nothing is slower than before."""
    return (measured.save or 0.0) + measured.wait + _HEARING_SECONDS + RESERVE_SECONDS


def margin(measured: Measured, limit: float, floor: float) -> float:
    """How long before the job's end a stop falls due."""
    least = least_margin(measured)
    saving = 3 * max(measured.save or 0.0, measured.slowest_save) + measured.write
    rest = 1.5 * measured.wait + min(measured.exit, _LONGEST_EXIT_SECONDS) + least_margin(Measured())
    wanted = max(saving + rest, min(_LEAST_MARGIN_SECONDS, limit * _LEAST_MARGIN_SHARE))
    if measured.save is None:
        wanted = max(wanted, min(_UNMEASURED_MARGIN_SECONDS, limit / 4))
    # Under a short limit, some of it must stay for training.
    return max(floor, least, min(wanted, max((limit + least) / 2, limit * 3 / 4)))


def too_short(measured: Measured, limit: float, floor: float) -> str | None:
    """Why no progress is possible under this time limit, if none is."""
    if floor >= limit:
        given, allowed = format_duration(floor), format_duration(limit)
        return f"--min-margin {given} leaves nothing of the time limit of {allowed}; lower it, or raise --time"
    if least_margin(measured) >= limit:
        return (
            f"the time limit of {format_duration(limit)} is too short to make progress: "
            f"a save takes {format_duration(measured.save or 0)}, "
            f"and safe points are up to {format_duration(measured.wait)} apart; raise --time"
        )
    return None


def stop_time(state: State) -> float:
    job, first = state.job, state.setup.job
    if not job.end:
        return math.inf
    if _waits_for_own_saves(state):
        return own_pace.stop_time(state)
    # Slurm adds a suspension to the job's end, which makes the limit no longer.
    added = min(sum(long for _, long in state.launch.suspensions), max(0.0, job.end - (first.end or job.end)))
    return job.end - margin(measured(state), job.end - job.start - added, state.setup.settings.min_margin)


def _waits_for_own_saves(state: State) -> bool:
    """A program that saves on a signal needs a margin, as a loop does."""
    return own_pace.is_in_charge(state) and not state.setup.settings.notify_signal


def plan(state: State, now: float) -> str:
    if state.job.end is None:
        return "no time limit; a stop comes only by signal or preemption"
    save, end = measured(state).save, state.job.end
    basis = "no save timed yet" if save is None else f"a save takes {format_duration(save)}"
    left, before = format_duration(max(0, end - now)), format_duration(end - stop_time(state))
    if _waits_for_own_saves(state):
        interval = own_pace.interval(state)
        basis = "none timed yet" if interval is None else f"they are up to {format_duration(interval)} apart"
        return f"{left} left; a stop falls due after the last of the program's saves that fits ({basis})"
    return f"{left} left; a stop falls due {before} before the end ({basis})"


def restart_delay(state: State) -> float | None:
    """The wait to ask for after a requeue, or None for Slurm's. Slurm drops one that is over before its clean-up."""
    site, wanted = state.setup.site, state.setup.settings.restart_delay
    cleanups = [one.start.cleanup_seconds or 0.0 for one in state.run.attempts[-_RECENT_ATTEMPTS:] if one.start]
    # A longer one had a dead node to wait for.
    cleanup = max((seconds for seconds in cleanups if seconds < site.requeue_wait), default=0.0)
    delay = max(wanted, math.ceil(1.25 * cleanup + _CLEANUP_SLACK_SECONDS))
    shorter = wanted > 0 and delay < site.requeue_wait + cleanup and not site.sets_requeue_delay
    if shorter or wanted > max(site.requeue_wait, Settings.restart_delay):
        return delay
    # Slurm 22.05 forgets its own where the clean-up ends with a node being marked down. If it then starts the job in
    # the second of its requeue, the other nodes refuse it, and it fails.
    return site.requeue_wait if state.cause is Cause.NODE_LOST else None


def can_wait(state: State, now: float) -> bool:
    """For pyxis, or a node. With room to spare: what that leaves can be made good, and a missed requeue cannot."""
    ended_by_slurm = state.slurm_kills_at < math.inf
    return now + RESERVE_SECONDS < (state.slurm_kills_at if ended_by_slurm else state.job.deadline - RESERVE_SECONDS)


def can_reach_nodes(state: State, now: float) -> bool:
    """That takes a step of our own."""
    return state.can_start_steps and can_wait(state, now + TIMEOUT_SECONDS)


def time_for_alerts(state: State, now: float) -> float:
    """At the agent's exit. A job that lingers may run into its limit, or lose its quick restart."""
    end = state.run.attempts[-1].end
    goes_on = end is not None and end.outcome in GOING_ON
    return 1.0 if goes_on else max(1.0, min(state.job.deadline, state.slurm_kills_at) - now - ANSWER_SECONDS)


def next_timer(state: State) -> tuple[float, Timer]:
    """The earliest, which may lie at infinity. They follow from the state, so none is ever set or cancelled."""
    launch, due = state.launch, [(state.retry_at, Timer.RETRY), (state.poll_at, Timer.POLL)]
    if state.suspicion:
        due.append((state.suspicion.since + ANSWER_SECONDS, Timer.ANSWER))
    if state.phase in LAUNCHED:
        due += [(state.client_by, Timer.NO_CLIENT), (hangs.due(state), Timer.HANG)]
        if state.slurm_kills_at < math.inf:
            # Where Slurm does not bring the job back by itself, we need time for that too.
            needed = RESERVE_SECONDS if state.cause in (Cause.TIMED_OUT, *PAST_REQUEUE) else KILLING_SECONDS
            due.append((state.slurm_kills_at - needed, Timer.LAST_MOMENT))
        elif state.cause:
            due.append((state.job.deadline - RESERVE_SECONDS, Timer.LAST_MOMENT))
        elif not state.suspicion:
            due.append((stop_time(state), Timer.MARGIN))
        if launch.grace_from is not None:
            due.append((launch.grace_until or launch.grace_from + state.setup.settings.exit_grace, Timer.GRACE))
        if state.phase is Phase.ORPHANED and not (state.cause or state.suspicion):
            # The script's death may be noticed before the signal that caused it.
            due.append((launch.ended_at + ANSWER_SECONDS, Timer.GRACE))
    return min(due, key=lambda timer: timer[0])
