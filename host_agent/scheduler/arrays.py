"""The ids of an array's tasks, such as `12_3`, and Slurm's short form for many of them."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable


def array_of(target: str) -> str:
    """Empty for a job that is no task."""
    return target.rpartition("_")[0]


def index_of(target: str) -> int:
    return int(target.rpartition("_")[2])


def ranges(indices: Iterable[int]) -> str:
    """Such as `0-3,7`."""
    spans = itertools.groupby(enumerate(sorted(set(indices))), key=lambda pair: pair[1] - pair[0])
    rows = ([index for _, index in span] for _, span in spans)
    return ",".join(f"{row[0]}-{row[-1]}" if row[1:] else str(row[0]) for row in rows)


def folded(targets: Iterable[str]) -> dict[str, list[str]]:
    """The jobs by names such as `12_[0-3,7]`. A task is never named by its array's id, which means them all."""
    groups = defaultdict(list)
    for target in targets:
        groups[array_of(target), "" if array_of(target) else target].append(target)
    return {
        f"{array}_[{ranges(map(index_of, tasks))}]" if array and tasks[1:] else tasks[0]: tasks
        for (array, _), tasks in groups.items()
    }


def own_shape() -> list[int] | None:
    """Of the array that this process is a task of: the count, the first and the last index, and the step."""
    values = [os.environ.get(f"SLURM_ARRAY_TASK_{name}", "") for name in ("COUNT", "MIN", "MAX", "STEP")]
    return list(map(int, values)) if all(map(str.isdecimal, values)) else None
