"""Has the jobs that wait for a run's job wait for the one that has the run now."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Callable, NamedTuple

from host_agent import log
from host_agent.core.job import Job
from host_agent.scheduler import SchedulerError, arrays
from host_agent.scheduler.cluster import Cluster

_ROUNDS = 4
# Slurm shows these after a condition, and takes them back in an update. Without, a forgotten job could count as met.
_FAILED, _OPEN = "(failed)", "(unfulfilled)"


class Move(NamedTuple):
    """Runs have gone from some jobs to others."""

    # From each job that a run has had to its present one, which may be the same.
    successors: Mapping[str, str]
    # The name of those jobs, for `singleton`.
    name: str | None = None
    # Once a task has failed, so has its array, for good. Given the array, and whether Slurm has said so already,
    # this names the jobs to wait for in its place; None leaves the condition as it is.
    in_place_of: Callable[[str, bool], Sequence[str] | None] = lambda array, has_failed: None


def hand_over(slurm: Cluster, job: Job, successor: str) -> bool:
    """Returns whether any job was waiting."""
    for done in range(_ROUNDS):
        if not (changed := carry_over(slurm, Move({job.target: successor}, job.name))) or not job.array_index:
            return changed or done > 0
        # Another task of this array may be changing the same job, and undo this.
        time.sleep(1)
    return True


def carry_over(slurm: Cluster, move: Move) -> bool:
    """Returns whether any job needed a change. Only the user's own can be changed."""
    changes: defaultdict[str, list[str]] = defaultdict(list)
    killed: list[str] = []
    present = {*move.successors.values()}
    for row in slurm.records(["JobArrayID", "State", "Name", "Dependency"], f"--user={os.getuid()}"):
        target, shown = row["JobArrayID"], row["Dependency"]
        is_killed = row["State"] == "CANCELLED" and _FAILED in shown
        if (row["State"] != "PENDING" and not is_killed) or target in present:
            continue
        if (changed := repointed(shown, target, row["Name"], move)) is not None:
            (killed if is_killed else changes[changed]).append(target)
    for dependency, targets in changes.items():
        for name, tasks in arrays.folded(targets).items():
            try:
                slurm.set_dependency(dependency, *tasks)
                log.say(f"job {name} now waits for {_awaited(dependency, present)}")
            except SchedulerError as error:
                remedy = f"hold it, or have it wait for {_awaited(dependency, present)} with `scontrol update`"
                log.say(f"warning: job {name} may start before the run has ended, or never ({error}); {remedy}")
    for name in arrays.folded(killed):
        log.say(f"warning: job {name} was cancelled after what it waited for had failed; submit it again")
    return bool(changes)


def repointed(shown: str, waiter: str, name: str, move: Move) -> str | None:
    """The dependency that Slurm shows for the job `waiter`, for runs and not for jobs; None if it needs no change."""
    joint = "?" if "?" in shown else ","
    before = shown.replace(_OPEN, "").split(joint)
    after = [new for part in before for new in _conditions(part, waiter, name, move, may_add=joint == ",")]
    if {*after} == {*before}:
        return None
    # Slurm gives a condition the next state that it finds, and drops all conditions in between.
    mark = _OPEN * any(part.endswith(_FAILED) for part in after)
    return joint.join(part if part.endswith(_FAILED) else part + mark for part in dict.fromkeys(after))


def _conditions(part: str, waiter: str, name: str, move: Move, may_add: bool) -> list[str]:
    """What stands for one condition."""
    kind, _, target = part.removesuffix(_FAILED).partition(":")
    if kind == "singleton" and may_add and name == move.name:
        # It waits only for the jobs of its name that are running, or are older.
        return [part, *(f"afterany:{new}" for new in move.successors.values())]
    if target in move.successors and kind != "after":
        return [f"{kind}:{move.successors[target]}"]
    if not target.endswith("_*") or kind not in ("afterok", "afterany", "aftercorr"):
        return [part]
    array, has_failed = arrays.array_of(target), part.endswith(_FAILED)
    if kind == "aftercorr" and arrays.array_of(waiter):
        old = f"{array}_{arrays.index_of(waiter)}"
        new = move.successors.get(old)
        return [f"afterok:{new}"] if new and (has_failed or new != old) else [part]
    kind = kind.replace("corr", "ok")
    if kind == "afterok" and (others := move.in_place_of(array, has_failed)) is not None:
        if may_add or len(others) == 1:
            return [f"{kind}:{other}" for other in others]
        log.say(f"warning: array {array} has failed for job {waiter}, whose `?` cannot name each task; submit it again")
    if not may_add:
        return [part]
    moved = (new for old, new in move.successors.items() if arrays.array_of(old) == array != arrays.array_of(new))
    return [part, *(f"{kind}:{new}" for new in moved)]


def _awaited(dependency: str, present: Collection[str]) -> str:
    named = (part.partition(":")[2] for part in dependency.replace(_OPEN, "").replace("?", ",").split(","))
    names = arrays.folded(target for target in named if target in present)
    return f"job {', '.join(names)}" if names else "what is left of its dependency"
