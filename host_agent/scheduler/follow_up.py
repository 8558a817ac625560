"""Submitting a new job like this one, where a requeue is off or not wanted."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from host_agent import log
from host_agent.core.job import Job
from host_agent.scheduler import FOLLOWS, Refused, SchedulerError, dependents, retry, submission
from host_agent.scheduler.slurm import Slurm
from host_agent.settings import parse_duration

_USES_ARGUMENTS = re.compile(r"^[^#\n]*(\$\{?[1-9@*#]|\bgetopts\b)", re.MULTILINE)
_GPUS_AS_TRES = re.compile(r"^#SBATCH[^#\n]*--tres-per-task[= ]+\S*gpu", re.MULTILINE)


class FollowUpJobs:
    """A follow-up is submitted held, compared with this job, and only then released."""

    def __init__(self, slurm: Slurm, job: Job, run_id: str, command: Sequence[str], private: Path) -> None:
        self._slurm = slurm
        self._job = job
        # Those that the follow-up may have been given.
        self._dependencies: set[str] = set()
        self._in_doubt = False
        # Slurm records this path, which is how the follow-up is found after a time-out.
        self._script = private / "follow-up.sh"
        scripts = [at for at, word in enumerate(command) if word.endswith("/slurm_script")]
        self._arguments = command[scripts[0] + 1 :] if scripts else None
        self._environ = {**submission.lasting_environ(), FOLLOWS: f"{run_id} {job.target}"}

    def try_out(self, deadline: float) -> None:
        """Raises now what would go wrong hours later."""
        self.discard(self.submit("afterok", deadline, "--mail-type=NONE"), deadline)

    def as_submitted(self) -> submission.Submission:
        try:
            script = self._batch_script()
        except Refused as error:
            return submission.Submission(problem=str(error))
        own, more = self._own(), []
        if self._job.has_time_min:
            own["TimeLimit"], more = self._slurm.time_asked or own["TimeLimit"], [f"--time-min={self._slurm.time_min}"]
        words = list(self._arguments or []), [*self._options(own), *more]
        place = submission.lasting_environ(), self._directory
        return submission.Submission(script, *words, *place, self._promised(own), throttle=self._slurm.throttle)

    def without(self, nodes: set[str]) -> str:
        """The job's excluded nodes with these added; empty where the job could then not be placed."""
        own = self._own()
        excluded = {*nodes, *filter(None, own["ExcNodes"].split(","))}
        left = self._slurm.nodes_in_service(own["Partition"]) - excluded
        if len(self._job.ids) > 1 or len(left) < self._job.nodes or nodes & {*self._slurm.names_in(own["ReqNodes"])}:
            return ""
        own["ExcNodes"] = ",".join(sorted(excluded))
        # Only Slurm knows which of the others have the GPUs, memory and features that the job asks for.
        self._script.write_bytes(os.fsencode(self._slurm.batch_script()))
        self._slurm.submit_in_vain([*self._options(own), str(self._script)], self._environ, self._job.work_dir)
        return own["ExcNodes"]

    def submit(self, dependency: str, deadline: float, *options: str, excluded: str = "") -> str:
        """Returns the id of a held job."""
        own = retry(deadline, self._own)
        own["ExcNodes"] = excluded or own["ExcNodes"]
        retry(deadline, self._write_script)
        limit, options = own["TimeLimit"], (f"--dependency={dependency}:{self._job.target}", *options)
        if self._job.has_time_min:
            # The record has only what Slurm has cut the limit to. With none given, the script's own counts.
            own["TimeLimit"], options = self._slurm.time_asked, (*options, f"--time-min={self._slurm.time_min}")
        words = [*retry(deadline, lambda: self._options(own)), *options]
        target, new = self._submit(words, dependency, deadline)
        is_cut = _seconds(new["TimeLimit"]) < _seconds(limit) and self._job.has_time_min
        if more := [f"--time={limit}"] * is_cut + submission.amends(own, new):
            self.discard(target, deadline)
            target, new = self._submit([*words, *more], dependency, deadline)
        try:
            submission.require_same(self._promised(own), new)
        except Refused:
            self.discard(target, deadline)
            raise
        return target

    def _submit(self, options: Sequence[str], dependency: str, deadline: float) -> tuple[str, dict[str, str]]:
        def submit_once() -> str:
            if not self._held():
                self._dependencies.add(dependency)
                words = [*options, str(self._script), *(self._arguments or [])]
                self._slurm.submit_held(words, self._environ, self._directory)
            if not (held := self._held()):
                raise SchedulerError("the follow-up job does not show in the queue")
            return held[0]

        self._in_doubt = True
        target = retry(deadline, submit_once)
        record = retry(deadline, lambda: submission.record(self._slurm, target))
        self._in_doubt = False
        return target, record

    def release(self, target: str, dependency: str, deadline: float, stays_held: bool) -> None:
        if self._dependencies != {dependency}:
            self._dependencies.add(dependency)
            retry(deadline, lambda: self._slurm.set_dependency(f"{dependency}:{self._job.target}", target))
        if not stays_held:
            retry(deadline, lambda: self._slurm.release(target))
        try:
            retry(deadline, lambda: dependents.hand_over(self._slurm, self._job, target))
            # An sbatch that timed out may have got through after all.
            for other in retry(deadline, self._held):
                if other != target:
                    self.discard(other, deadline)
        except SchedulerError as error:
            log.say(f"warning: jobs that depend on this one may start before the run has ended ({error}); hold them")

    def discard_strays(self) -> None:
        """After a submission that was given up, and may have got through."""
        with contextlib.suppress(SchedulerError):
            for target in self._held() if self._in_doubt else []:
                self._slurm.cancel_pending(target)

    def discard(self, target: str, deadline: float) -> None:
        retry(deadline, lambda: self._slurm.cancel_pending(target))

    @property
    def _directory(self) -> str:
        submit_dir = os.environ.get("SLURM_SUBMIT_DIR", "")
        return submit_dir if os.path.isdir(submit_dir) else self._job.work_dir

    def _options(self, own: Mapping[str, str]) -> list[str]:
        options = submission.options(own, self._job, self._slurm.details(self._job.target))
        per_task = [one for one in options if one.startswith("--gpus-per-task=")]
        # The record shows the two alike, and sbatch refuses them together.
        has_its_own = per_task and _GPUS_AS_TRES.search(self._slurm.batch_script())
        return [one for one in options if not (has_its_own and one in per_task)]

    def _promised(self, own: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in own.items() if not (name == "TimeLimit" and self._job.has_time_min)}

    def _write_script(self) -> None:
        self._script.write_bytes(os.fsencode(self._batch_script()))

    def _batch_script(self) -> str:
        if len(self._job.ids) > 1:
            raise Refused("a heterogeneous job cannot be rebuilt; allow requeue, or chain jobs with --run-id")
        script = self._slurm.batch_script()
        if self._arguments is None and _USES_ARGUMENTS.search(script):
            raise Refused(
                "the script's arguments are unknown; make its first line `#!/usr/bin/env -S bridge-agent run -- bash`"
            )
        if self._arguments is None and self._job.array_index and (shape := submission.ARRAY_SHAPE.search(script)):
            raise Refused(
                f"the script would read another {shape[0]} before the agent starts; "
                "make its first line `#!/usr/bin/env -S bridge-agent run -- bash`"
            )
        return script

    def _own(self) -> dict[str, str]:
        # The record counts only the nodes that the job still holds.
        return {
            **submission.record(self._slurm, self._job.target),
            "NumNodes": str(self._job.nodes),
            "NumTasks": str(self._job.tasks),
        }

    def _held(self) -> list[str]:
        rows = self._slurm.records(["JobArrayID", "State", "Command"], f"--user={self._job.uid}")
        ours = [row for row in rows if row["State"] == "PENDING" and row["Command"].startswith(str(self._script))]
        return sorted(row["JobArrayID"] for row in ours)


def _seconds(limit: str) -> float:
    return parse_duration(limit) if ":" in limit else math.inf
