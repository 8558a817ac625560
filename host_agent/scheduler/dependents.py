"""Has the jobs that wait for this one wait for its follow-up, and so for the run."""

from __future__ import annotations

import re
import time

from host_agent import log
from host_agent.core.job import Job
from host_agent.scheduler import SchedulerError
from host_agent.scheduler.slurm import Slurm

_ROUNDS = 4


def hand_over(slurm: Slurm, job: Job, follow_up: str) -> None:
    """Only the user's own jobs can be changed."""
    for _ in range(_ROUNDS):
        rows = slurm.records(["ArrayJobID", "JobArrayID", "State", "Name", "Dependency"], f"--user={job.uid}")
        # The tasks of a waiting array are changed as one.
        changes = {
            row["ArrayJobID"]: changed
            for row in rows
            if row["State"] == "PENDING" and row["JobArrayID"] != follow_up
            if (changed := repointed(row["Dependency"], job, follow_up, row["Name"] == job.name))
        }
        for target, dependency in changes.items():
            try:
                slurm.set_dependency(target, dependency)
                log.say(f"job {target} now waits for job {follow_up}")
            except SchedulerError as error:
                log.say(f"warning: job {target} may start before the run has ended ({error}); hold it")
        if not (changes and job.array_index):
            return
        # Another task of this array may be changing the same job, and undo this.
        time.sleep(1)


def repointed(shown: str, job: Job, follow_up: str, same_name: bool) -> str | None:
    """The dependency that Slurm shows as `shown`, for the run and not for the job; None if it needs no change."""
    joint = "?" if "?" in shown else ","
    before = re.sub(r"\((unfulfilled|null)\)", "", shown).split(joint)
    array, after = f"{job.target.partition('_')[0]}_*", []
    for part in before:
        kind, _, target = part.partition(":")
        after.append(f"{kind}:{follow_up}" if target == job.target and kind != "after" else part)
        if joint == "," and target == array and kind in ("afterok", "afterany", "aftercorr"):
            after.append(f"{kind.replace('corr', 'ok')}:{follow_up}")
        if joint == "," and kind == "singleton" and same_name:
            # It waits only for the jobs of its name that are running, or are older.
            after.append(f"afterany:{follow_up}")
    return joint.join(dict.fromkeys(after)) if {*after} != {*before} and "(failed)" not in shown else None
