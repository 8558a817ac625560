"""Submitting a new job like this one, where a requeue is off or not wanted."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from host_agent.core.job import Job
from host_agent.scheduler import FOLLOWS, Refused, SchedulerError, retry
from host_agent.scheduler.slurm import Slurm

# The fields of a job's record that are given to sbatch as they are.
_OPTIONS = {
    "Name": "--job-name",
    "WorkDir": "--chdir",
    "Partition": "--partition",
    "Account": "--account",
    "QOS": "--qos",
    "TimeLimit": "--time",
    "NumNodes": "--nodes",
    "Feature": "--constraint",
    "Reservation": "--reservation",
    "Licenses": "--licenses",
    "ReqNodes": "--nodelist",
    "ExcNodes": "--exclude",
    "Comment": "--comment",
    "MinTmpDisk": "--tmp",
    "Nice": "--nice",
    "NTPerNode": "--ntasks-per-node",
    "tres-per-node": "--gres",
}
# The record cannot tell these from Slurm's defaults, but the job's environment can.
_VARIABLES = {
    "SLURM_NTASKS": "--ntasks",
    "SLURM_CPUS_PER_TASK": "--cpus-per-task",
    "SLURM_MEM_PER_NODE": "--mem",
    "SLURM_MEM_PER_CPU": "--mem-per-cpu",
    "SLURM_MEM_PER_GPU": "--mem-per-gpu",
    "SLURM_GPUS": "--gpus",
    "SLURM_GPUS_PER_TASK": "--gpus-per-task",
    "SLURM_CPUS_PER_GPU": "--cpus-per-gpu",
}
_COMPARED = (
    *_OPTIONS,
    *("NumTasks", "cpus-per-task", "MinMemory", "OverSubscribe", "Contiguous", "CoreSpec", "NTPerCore", "NTPerSocket"),
    *("tres-per-job", "tres-per-task", "tres-per-socket", "cpus-per-tres", "mem-per-tres"),
)
_UNSET = ("", "(null)", "N/A", "0")
# These describe this allocation. A stale SLURM_MEM_PER_CPU, for one, would kill the follow-up's srun.
_STALE = re.compile(
    "(SLURM_(?!CONF|EXPORT_ENV|DISTRIBUTION|HINT|TIME_FORMAT).*|SLURMD_.*|SRUN_CPUS_PER_TASK|.*_VISIBLE_DEVICES"
    "|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|TMPDIR|HOSTNAME|ENVIRONMENT)"
)
_USES_ARGUMENTS = re.compile(r"^[^#\n]*(\$\{?[1-9@*#]|\bgetopts\b)", re.MULTILINE)


class FollowUpJobs:
    """A follow-up is submitted held, compared with this job, and only then released."""

    def __init__(self, slurm: Slurm, job: Job, run_id: str, command: Sequence[str], private: Path) -> None:
        self._slurm = slurm
        self._job = job
        self._dependency = ""
        # Slurm records this path, which is how the follow-up is found after a time-out.
        self._script = private / "follow-up.sh"
        scripts = [at for at, word in enumerate(command) if word.endswith("/slurm_script")]
        self._arguments = command[scripts[0] + 1 :] if scripts else None
        self._environ = {name: value for name, value in os.environ.items() if not _STALE.fullmatch(name)}
        self._environ[FOLLOWS] = f"{run_id} {job.target}"

    def try_out(self, deadline: float) -> None:
        """Raises now what would go wrong hours later."""
        self.discard(self.submit("afterok", deadline, "--mail-type=NONE"), deadline)

    def submit(self, dependency: str, deadline: float, *options: str) -> str:
        """Returns the id of a held job."""
        self._dependency = dependency
        own = retry(deadline, lambda: self._record(self._job.target))
        # The record counts only the nodes that the job still holds.
        own.update(NumNodes=str(self._job.nodes), NumTasks=str(self._job.tasks))
        retry(deadline, self._write_script)
        arguments = [*self._options(own), f"--dependency={dependency}:{self._job.target}", *options, str(self._script)]
        submit_dir = os.environ.get("SLURM_SUBMIT_DIR", "")

        def submit_once() -> str:
            if not self._held():
                cwd = submit_dir if os.path.isdir(submit_dir) else self._job.work_dir
                self._slurm.submit_held([*arguments, *(self._arguments or [])], self._environ, cwd)
            if not (held := self._held()):
                raise SchedulerError("the follow-up job does not show in the queue")
            return held[0]

        target = retry(deadline, submit_once)
        new = retry(deadline, lambda: self._record(target))
        if lost := [f"{name}={own[name]}" for name in _COMPARED if _plain(name, own[name]) != _plain(name, new[name])]:
            self.discard(target, deadline)
            raise Refused(f"it would not get {', '.join(lost)}; write those options as #SBATCH lines in the script")
        return target

    def release(self, target: str, dependency: str, deadline: float) -> None:
        if dependency != self._dependency:
            retry(deadline, lambda: self._slurm.set_dependency(target, f"{dependency}:{self._job.target}"))
        retry(deadline, lambda: self._slurm.release(target))
        # An sbatch that timed out may have got through after all.
        for other in retry(deadline, self._held):
            if other != target:
                self.discard(other, deadline)

    def discard(self, target: str, deadline: float) -> None:
        retry(deadline, lambda: self._slurm.cancel_pending(target))

    def _write_script(self) -> None:
        if len(self._job.ids) > 1:
            raise Refused("a heterogeneous job cannot be rebuilt; allow requeue, or chain jobs with --run-id")
        script = self._slurm.batch_script()
        if self._arguments is None and _USES_ARGUMENTS.search(script):
            raise Refused(
                "the script's arguments are unknown; make its first line `#!/usr/bin/env -S bridge-agent run -- bash`"
            )
        self._script.write_bytes(os.fsencode(script))

    def _record(self, target: str) -> dict[str, str]:
        rows = self._slurm.records((*_COMPARED, "STDOUT", "STDERR"), f"--jobs={target}")
        if not rows:
            raise Refused(f"Slurm has no job {target}")
        return rows[0]

    def _options(self, own: Mapping[str, str]) -> list[str]:
        options = [f"{flag}={_plain(name, own[name])}" for name, flag in _OPTIONS.items() if own[name] not in _UNSET]
        options += [f"{flag}={os.environ[name]}" for name, flag in _VARIABLES.items() if name in os.environ]
        # Slurm spells out the default log, which must get the new job's id.
        default = re.compile(rf".*/slurm-({self._job.ids[0]}|{self._job.target})\.out")
        for name, flag in (("STDOUT", "--output"), ("STDERR", "--error")):
            if own[name] not in _UNSET and not default.fullmatch(own[name]):
                options.append(f"{flag}={own[name]}")
        options += {"NO": ["--exclusive"], "YES": ["--oversubscribe"]}.get(own["OverSubscribe"], [])
        if self._job.array_index:
            options.append(f"--array={self._job.array_index}")
        requeue = "--requeue" if self._job.requeueable else "--no-requeue"
        return [*options, requeue, "--export=ALL", "--open-mode=append", "--begin=now", "--kill-on-invalid-dep=yes"]

    def _held(self) -> list[str]:
        rows = self._slurm.records(["JobArrayID", "State", "Command"], f"--user={self._job.uid}")
        ours = [row for row in rows if row["State"] == "PENDING" and row["Command"].startswith(str(self._script))]
        return sorted(row["JobArrayID"] for row in ours)


def _plain(name: str, value: str) -> str:
    """One spelling for a running job's field and a pending job's."""
    if name == "NumNodes":
        return value.partition("-")[0]
    return re.sub(r"\bgres[:/]", "", value) if name.startswith("tres-") else value
