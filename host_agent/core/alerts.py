"""The events that `--alert` hears of."""

from __future__ import annotations

import enum

from host_agent.core import events as e
from host_agent.core.job import Cause
from host_agent.core.records import Outcome
from host_agent.core.run import Attempt, Run
from host_agent.core.state import Conclusion, GiveUp, Turn

_DEAD_NODE = (Cause.NODE_LOST.value, Cause.NODE_FAILED.value)


class Kind(enum.Enum):
    FINISHED = "finished"
    GAVE_UP = "gave_up"
    RECOVERED = "recovered"
    HUNG = "hung"
    DIVERGED = "diverged"
    CANNOT_SAVE = "cannot_save"


def ended(turn: Turn, end: Conclusion) -> None:
    """Whoever has cancelled or stopped a run knows of it."""
    if end.outcome is Outcome.FINISHED:
        send(turn, Kind.FINISHED, end.why)
    elif isinstance(end, GiveUp) and end.outcome not in (Outcome.CANCELLED, Outcome.STOPPED):
        send(turn, Kind.GAVE_UP, end.why)


def launched(turn: Turn) -> None:
    """A recovery is told once it is under way, so that no requeue waits for an alert, or kills it."""
    for before in turn.state.run.since_restart()[-2:-1]:
        if before.failures:
            send(turn, Kind.RECOVERED, str(before.failures[-1]), before)
        elif before.stop and before.stop.reason in _DEAD_NODE:
            send(turn, Kind.RECOVERED, before.stop.reason)
        elif before.start and before.outcome is None:
            send(turn, Kind.RECOVERED, "the attempt before was killed, as by the failure of its first node")


def send(turn: Turn, kind: Kind, why: str, failed: Attempt | None = None) -> None:
    if turn.state.setup.settings.alert:
        turn.do(
            event(kind, why, turn.time, turn.state.job.target, turn.state.run, failed, turn.state.launch.watchdog.step)
        )


def event(
    kind: Kind, why: str, time: str, job: str, run: Run, failed: Attempt | None = None, step: int | None = None
) -> e.Alert:
    last, checkpoint = run.last, run.last_checkpoint()
    failure = next(iter((failed or last).failures), None)
    return e.Alert(
        {
            "event": kind.value,
            "message": f"job {job} {kind.value.replace('_', ' ')}: {why}",
            "why": why,
            "time": time,
            "run": run.id or None,
            "job": job,
            "name": last.start and last.start.name,
            "attempt": last.number or None,
            "step": step if kind is Kind.HUNG else failure.step if failure else checkpoint and checkpoint.step,
            "checkpoint": checkpoint and checkpoint.path,
            "error": failure and failure.text,
            "rank": failure and failure.rank,
            "node": (failure and failure.node) or None,
            "outcome": last.end and last.end.outcome.value,
            "status": last.end and last.end.status,
            "log": next(iter(last.start.logs if last.start else ()), None),
        }
    )
