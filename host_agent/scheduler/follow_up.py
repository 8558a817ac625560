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
from host_agent.scheduler import FOLLOWS, Refused, SchedulerError, dependents, retry
from host_agent.scheduler.slurm import Slurm
from host_agent.settings import parse_duration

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
    "SLURM_GPUS_PER_NODE": "--gpus-per-node",
    "SLURM_GPUS_PER_TASK": "--gpus-per-task",
    "SLURM_CPUS_PER_GPU": "--cpus-per-gpu",
}
_COMPARED = (
    *_OPTIONS,
    *("NumTasks", "cpus-per-task", "MinMemory", "OverSubscribe", "Contiguous", "CoreSpec", "NTPerCore", "NTPerSocket"),
    *("tres-per-job", "tres-per-task", "tres-per-socket", "cpus-per-tres", "mem-per-tres"),
)
_LOGS = {"STDOUT": "--output", "STDERR": "--error"}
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
        # Those that the follow-up may have been given.
        self._dependencies: set[str] = set()
        self._in_doubt = False
        # Slurm records this path, which is how the follow-up is found after a time-out.
        self._script = private / "follow-up.sh"
        scripts = [at for at, word in enumerate(command) if word.endswith("/slurm_script")]
        self._arguments = command[scripts[0] + 1 :] if scripts else None
        self._environ = {name: value for name, value in os.environ.items() if not _STALE.fullmatch(name)}
        self._environ[FOLLOWS] = f"{run_id} {job.target}"

    def try_out(self, deadline: float) -> None:
        """Raises now what would go wrong hours later."""
        self.discard(self.submit("afterok", deadline, "--mail-type=NONE"), deadline)

    def without(self, node: str) -> str:
        """The job's excluded nodes with this one added; empty where the job could then not be placed."""
        own = self._own()
        excluded = {node, *filter(None, own["ExcNodes"].split(","))}
        left = self._slurm.nodes_in_service(own["Partition"]) - excluded
        if len(self._job.ids) > 1 or len(left) < self._job.nodes or node in self._slurm.names_in(own["ReqNodes"]):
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
        target, new = self._submit([*self._options(own), *options], dependency, deadline)
        if _seconds(new["TimeLimit"]) < _seconds(limit) and self._job.has_time_min:
            self.discard(target, deadline)
            target, new = self._submit([*self._options(own), *options, f"--time={limit}"], dependency, deadline)
        compared = [name for name in own if name not in _LOGS and not (name == "TimeLimit" and self._job.has_time_min)]
        if lost := [f"{name}={own[name]}" for name in compared if _plain(name, own[name]) != _plain(name, new[name])]:
            self.discard(target, deadline)
            raise Refused(f"it would not get {', '.join(lost)}; write those options as #SBATCH lines in the script")
        return target

    def _submit(self, options: Sequence[str], dependency: str, deadline: float) -> tuple[str, dict[str, str]]:
        submit_dir = os.environ.get("SLURM_SUBMIT_DIR", "")

        def submit_once() -> str:
            if not self._held():
                cwd = submit_dir if os.path.isdir(submit_dir) else self._job.work_dir
                self._dependencies.add(dependency)
                self._slurm.submit_held([*options, str(self._script), *(self._arguments or [])], self._environ, cwd)
            if not (held := self._held()):
                raise SchedulerError("the follow-up job does not show in the queue")
            return held[0]

        self._in_doubt = True
        target = retry(deadline, submit_once)
        record = retry(deadline, lambda: self._record(target))
        self._in_doubt = False
        return target, record

    def release(self, target: str, dependency: str, deadline: float) -> None:
        if self._dependencies != {dependency}:
            self._dependencies.add(dependency)
            retry(deadline, lambda: self._slurm.set_dependency(target, f"{dependency}:{self._job.target}"))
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

    def _write_script(self) -> None:
        if len(self._job.ids) > 1:
            raise Refused("a heterogeneous job cannot be rebuilt; allow requeue, or chain jobs with --run-id")
        script = self._slurm.batch_script()
        if self._arguments is None and _USES_ARGUMENTS.search(script):
            raise Refused(
                "the script's arguments are unknown; make its first line `#!/usr/bin/env -S bridge-agent run -- bash`"
            )
        self._script.write_bytes(os.fsencode(script))

    def _own(self) -> dict[str, str]:
        # The record counts only the nodes that the job still holds.
        return {**self._record(self._job.target), "NumNodes": str(self._job.nodes), "NumTasks": str(self._job.tasks)}

    def _record(self, target: str) -> dict[str, str]:
        newer = ("Exclusive",) if self._slurm.version >= (26, 5) else ()
        rows = self._slurm.records((*_COMPARED, *newer, *_LOGS), f"--jobs={target}")
        if not rows:
            raise Refused(f"Slurm has no job {target}")
        return {**rows[0], "ExcNodes": ",".join(self._slurm.names_in(self._slurm.excluded_nodes(target)))}

    def _options(self, own: Mapping[str, str]) -> list[str]:
        values = {name: _plain(name, own[name]) for name in _OPTIONS}
        if "SLURM_GPUS_PER_NODE" in os.environ:
            # The record shows those among the --gres, and newer versions refuse both options together.
            others = (one for one in values["tres-per-node"].split(",") if not re.match(r"gpu\b", one))
            values["tres-per-node"] = ",".join(others)
        options = [f"{flag}={values[name]}" for name, flag in _OPTIONS.items() if values[name] not in _UNSET]
        options += [f"{flag}={os.environ[name]}" for name, flag in _VARIABLES.items() if name in os.environ]
        # Slurm spells out the default log, which must get the new job's id.
        default = re.compile(rf".*/slurm-({self._job.ids[0]}|{self._job.target})\.out")
        for name, flag in _LOGS.items():
            if own[name] not in _UNSET and not default.fullmatch(own[name]):
                options.append(f"{flag}={own[name]}")
        options += _sharing(own)
        if self._job.array_index:
            options.append(f"--array={self._job.array_index}")
        requeue = "--requeue" if self._job.requeueable else "--no-requeue"
        return [*options, requeue, "--export=ALL", "--open-mode=append", "--begin=now", "--kill-on-invalid-dep=yes"]

    def _held(self) -> list[str]:
        rows = self._slurm.records(["JobArrayID", "State", "Command"], f"--user={self._job.uid}")
        ours = [row for row in rows if row["State"] == "PENDING" and row["Command"].startswith(str(self._script))]
        return sorted(row["JobArrayID"] for row in ours)


def _sharing(own: Mapping[str, str]) -> list[str]:
    """Until `Exclusive` had a field of its own, OverSubscribe=NO meant whole nodes."""
    exclusive = own.get("Exclusive") or own["OverSubscribe"].replace("NO", "NODE")
    flags = {"NODE": "--exclusive", **{kind: f"--exclusive={kind.lower()}" for kind in ("USER", "MCS", "TOPO")}}
    return [flags[exclusive]] if exclusive in flags else ["--oversubscribe"] * (own["OverSubscribe"] == "YES")


def _seconds(limit: str) -> float:
    return parse_duration(limit) if ":" in limit else math.inf


def _plain(name: str, value: str) -> str:
    """One spelling for a running job's field and a pending job's."""
    if name == "NumNodes":
        return value.partition("-")[0]
    return ",".join(sorted(re.sub(r"\bgres[:/]", "", value).split(","))) if name.startswith("tres-") else value
