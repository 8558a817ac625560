"""Reads from the reports of a launch that stands still whether it hangs, who fell behind, and the log's lines."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from bridge_client._protocol.files import Sample, Stance
from host_agent.runtime.reports import Report

_MOST_GROUPS, _INNERMOST = 16, 8
# Before so many, a loop may still be setting things up.
_REGULAR_BEATS = 5
_LIBRARY = re.compile(r"/(site-packages|dist-packages|bridge_client)/")
# The innermost frame of a rank that waits for another.
_WAITS = re.compile(r"/torch/(distributed/|autograd/|nn/parallel/|cuda/)|/bridge_client/")


def is_fresh(report: Report, now: float, stood: float) -> bool:
    """One that is not has a frozen process, or native code that holds the GIL."""
    return now - report.sample.taken_at <= 2.5 + stood / 8


def lines(reports: Sequence[Report]) -> Iterator[str]:
    groups = _groups(reports)
    for frames, group in groups[:_MOST_GROUPS]:
        nodes = sorted({report.record.node for report in group})
        where = ", ".join(nodes[:8]) + f" and {len(nodes) - 8} more" * (len(nodes) > 8)
        who = f"rank{'s' * (len(group) > 1)} {_ranges(report.record.rank for report in group)} on {where}"
        yield (
            f"stack of {who}, innermost call first:"
            if frames
            else f"no stack of {who}: stopped, or stuck in the kernel"
        )
        yield from frames[:_INNERMOST]
        for is_library, run in itertools.groupby(frames[_INNERMOST:], lambda frame: bool(_LIBRARY.search(frame))):
            calls = list(run)
            yield from [f"  ({len(calls)} calls in libraries)"] if is_library and calls[1:] else calls
    if rest := [report.record.rank for _, group in groups[_MOST_GROUPS:] for report in group]:
        yield f"ranks {_ranges(rest)} have yet other stacks"


def evidence(samples: Sequence[Sample], dormant: int, hung_from: Stance) -> str:
    """What shows that no rank will ever get on, if anything does. `dormant` ranks give no sample, and do nothing."""
    size = len(samples) + dormant
    if size < 2 or not samples or any(one.ranks != size or one.moving or one.beats < _REGULAR_BEATS for one in samples):
        return ""
    least = min(one.collectives for one in samples)
    # Where PyTorch has no flight recorder, a rank that sleeps in a collective seems stuck, but has begun one more.
    rest = [
        one.stance for one in samples if one.stance != Stance.WAITS and not (one.stance and one.collectives > least)
    ]
    rest += [Stance.STUCK] * dormant
    if not rest:
        # One that has not begun the collective of the others may have left an earlier one open, and be computing.
        is_mutual = hung_from <= Stance.STUCK and all(one.collectives == least for one in samples)
        return "every rank waits in a collective" * is_mutual
    if len(rest) == size or min(rest) < hung_from:
        return ""
    return f"ranks wait in a collective for one that is {Stance(min(rest)).name.lower()}"


def behind(reports: Sequence[Report], silent: Sequence[Report]) -> Report | None:
    """Each clue counts only where it sets some ranks apart from the others."""
    least = min(((one.sample.beats, one.sample.collectives) for one in reports), default=None)
    fewest = min((one.sample.collectives for one in reports if one.sample.taken_at), default=0)
    quiet = {(one.record.node, one.record.pid) for one in silent}
    clues = (
        [one for one in reports if one.sample.stance >= Stance.STUCK and one.sample.collectives == fewest],
        [one for one in reports if (one.record.node, one.record.pid) in quiet],
        [one for one in reports if one.sample.stance != Stance.WAITS],
        [one for one in reports if (one.sample.beats, one.sample.collectives) == least],
        [one for one in reports if not _WAITS.search("".join(_frames(one)[:1]))],
    )
    left = list(reports)
    for clue in clues:
        chosen = set(map(id, clue))
        left = [one for one in left if id(one) in chosen] or left
    return left[0] if len(left) < len(reports) or len(left) == 1 else None


def _groups(reports: Sequence[Report]) -> list[tuple[tuple[str, ...], list[Report]]]:
    """The smallest first."""
    groups = defaultdict(list)
    for report in reports:
        groups[_frames(report)].append(report)
    return sorted(groups.items(), key=lambda group: len(group[1]))


def _frames(report: Report) -> tuple[str, ...]:
    """Of the main thread, which `faulthandler` writes last."""
    thread = re.split(r"(?m)^(?:Current thread|Thread) 0x.*$", report.stacks)[-1]
    return tuple(line for line in thread.splitlines() if line.startswith("  File "))


def _ranges(ranks: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    return ",".join("-".join(map(str, run)) for run in runs)
