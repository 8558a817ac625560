"""Where a night's time went, from what the script has noted and what `squeue` has shown. It knows no system."""

import itertools
import statistics
from typing import NamedTuple

USES = ("queue", "start-up", "hang wait", "stopping", "stalls", "steps done again")


class Break(NamedTuple):
    """The seconds between two steps of different launches."""

    cause: str
    queue: float
    start_up: float
    # Until the launch was gone, with any save at its end. For a hang, that is mostly the wait.
    stopping: float


class Losses(NamedTuple):
    total: float
    kept: float
    stalls: float
    repeated: float
    breaks: list[Break]

    @property
    def lost(self):
        return self.total - self.kept

    def by_use(self):
        queue, start_up = (sum(getattr(one, name) for one in self.breaks) for name in ("queue", "start_up"))
        hung, stopping = (
            sum(one.stopping for one in self.breaks if (one.cause == "hang") is kind) for kind in (True, False)
        )
        return dict(zip(USES, (queue, start_up, hung, stopping, self.stalls, self.repeated)))


def account(notes, queued, faults, began, ended):
    """`notes` are rank 0's, each a time with a step that begins or None for its own start. `queued` are spans of time,
    and `faults` are times with their names. Each second from `began` to `ended` is counted once.
    """
    pairs = [(a, b) for a, b in itertools.pairwise(notes) if a[1] is not None and b[1] is not None]
    step = statistics.median(b[0] - a[0] for a, b in pairs)
    steps = [number for _, number in notes if number is not None]
    breaks, last, started = [], None, None
    for at, number in [*notes, (ended, "end")]:
        if number is None:
            started = at
            continue
        if started is not None or number == "end":
            since = began if last is None else last + step
            start_up = 0.0 if started is None else at - started
            queue = sum(max(0.0, min(until, at - start_up) - max(since, then)) for then, until in queued)
            # A fault is noted at its step or shortly after. With none, the time limit has come.
            causes = [name for then, name in faults if last is not None and last - 5 <= then < at - start_up]
            cause = "start" if last is None else "end" if number == "end" else next(iter(causes), "time limit")
            breaks.append(Break(cause, queue, start_up, at - since - start_up - queue))
        last, started = at, None
    stalls = sum(b[0] - a[0] - step for a, b in pairs)
    return Losses(ended - began, len(set(steps)) * step, stalls, (len(steps) - len(set(steps))) * step, breaks)
