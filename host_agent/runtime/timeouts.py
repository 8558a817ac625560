"""Finds the hang behind a collective that has timed out. Its error is that of a rank which waited, and is healthy."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bridge_client._protocol.files import Stance
from host_agent.core.records import Failure, Fault
from host_agent.runtime import stacks
from host_agent.runtime.reports import Report

# NCCL's, gloo's, and that of `monitored_barrier`.
_TIMED_OUT = re.compile(
    r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (send|recv)"
    r"|failed to pass monitoredBarrier"
)
# How a rank ends once it, or a peer, has timed out.
_FOLLOWS = re.compile(r"SIGABRT$|without a word$|/gloo/|communicator was aborted|remote process exited")
_RANK = re.compile(r"\[rank ?(\d+)\]", re.IGNORECASE)


def hang_behind(first: Failure | None, reports: Sequence[Report], output: str) -> Failure | None:
    """The failure to put in the place of the first error, if that only followed from a hang."""
    if first is None:
        return None
    lines = [line for line in output.splitlines() if _TIMED_OUT.search(line)]
    # The first in a line is PyTorch's prefix. NCCL's own is the rank within a group.
    victims = {int(found[1]) for line in lines if (found := _RANK.search(line))}
    victims |= {one.record.rank for one in reports if _TIMED_OUT.search(one.record.error)}
    # The watchdog's line may go to a log of the task's own.
    waited = any(one.record.rank == first.rank and one.sample.stance == Stance.WAITS for one in reports)
    is_victim = _TIMED_OUT.search(first.text) or (first.text.endswith("SIGABRT") and (lines or waited))
    if not (is_victim or ((lines or victims) and _FOLLOWS.search(first.text))):
        return None
    victims |= {first.rank} if is_victim and first.rank is not None else set()
    # Not the processes of an earlier loop. One that has an error was most likely waiting too.
    others = [one for one in reports if one.record.rank not in victims]
    running = [one for one in others if not (one.record.has_exited or one.record.error)]
    others = running or [one for one in others if one.record.error]
    last = stacks.behind(others, [one for one in others if not one.sample.taken_at])
    rank, node = (last.record.rank, last.record.node) if last and last.sample.stance != Stance.WAITS else (None, "")
    return Failure("", Fault.HANG, "it hung until a collective timed out", rank, node)
