"""What it takes to submit a job again, and how to tell that the new one has all that the old one had."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from host_agent.core.job import Job
from host_agent.scheduler import FOLLOWS, KEPT, RESUMES, Refused, arrays
from host_agent.scheduler.cluster import Cluster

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
# These are given only where the new job's record lacks them: sbatch refuses some beside a line of the script that says
# the same in other words, such as --tres-bind beside --gpu-bind.
_AMENDED = {
    "tres-bind": "--tres-bind",
    "tres-freq": "--gpu-freq",
    "tres-per-socket": "--gpus-per-socket",
    "NTPerCore": "--ntasks-per-core",
    "NTPerSocket": "--ntasks-per-socket",
    "Sockets": "--sockets-per-node",
    "Cores": "--cores-per-socket",
    "Threads": "--threads-per-core",
    "MinCpus": "--mincpus",
    "Network": "--network",
    "Prefer": "--prefer",
    "WCKey": "--wckey",
    "ReqSwitch": "--switches",
    "Profile": "--profile",
}
# squeue has no field for these words of `scontrol show job`.
_SHOWN = {
    r"NtasksPerTRES=([1-9]\d*)": r"--ntasks-per-gpu=\1",
    "OOMKillStep=1": "--oom-kill-step=1",
    "SpreadJob=Yes": "--spread-job",
}
_GRES_FLAGS = {
    "GresEnforceBind=Yes": "enforce-binding",
    "GresEnforceBind=No": "disable-binding",
    "GresAllowTaskSharing=Yes": "allow-task-sharing",
    "GresOneTaskPerSharing=Yes": "one-task-per-sharing",
    "GresOneTaskPerSharing=No": "multiple-tasks-per-sharing",
}
_COMPARED = (
    *_OPTIONS,
    *("NumTasks", "cpus-per-task", "MinMemory", "OverSubscribe", "Contiguous", "CoreSpec", "NTPerCore", "NTPerSocket"),
    *("tres-per-job", "tres-per-task", "tres-per-socket", "cpus-per-tres", "mem-per-tres", "tres-bind"),
)
_LOGS = {"STDOUT": "--output", "STDERR": "--error"}
_UNSET = ("", "(null)", "N/A", "0", "*")
# These only tell srun how to run its tasks, whether sbatch has set them or the user.
_FOR_SRUN = (
    "EXPORT_ENV|DISTRIBUTION|DIST_PLANESIZE|HINT|MPI_TYPE|MEM_BIND(_VERBOSE)?$|CPU_FREQ_REQ|ACCTG_FREQ|GPU_BIND|GRES_FLAGS"
    "|KILL_BAD_EXIT|LABELIO|UNBUFFEREDIO|OVERLAP|EXACT|WAIT$"
)
# These describe this allocation. A stale SLURM_MEM_PER_CPU, for one, would kill the follow-up's srun.
_STALE = re.compile(
    f"(SLURM_(?!CONF|TIME_FORMAT|{_FOR_SRUN}).*|SLURMD_.*|SRUN_CPUS_PER_TASK"
    "|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|TMPDIR|HOSTNAME|ENVIRONMENT)"
)
# One task that is submitted again would take itself for the whole array, and a script may split its data by that.
ARRAY_SHAPE = re.compile("SLURM_ARRAY_TASK_(COUNT|MIN|MAX|STEP)")
# These belong to a node or a login, so those of the shell that resumes count.
_OF_THE_SESSION = re.compile("SLURM_(CONF.*|JWT)|KRB5CCNAME|SSH_AUTH_SOCK")


@dataclass(frozen=True)
class Submission:
    """Kept for `bridge-agent resume`. Add a field only with a default."""

    script: str = ""
    arguments: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    environ: dict[str, str] = field(default_factory=dict)
    directory: str = ""
    # What the new job's record must show.
    record: dict[str, str] = field(default_factory=dict)
    # Why there is none of that.
    problem: str = ""
    # Of its array.
    throttle: int = 0

    @property
    def likeness(self) -> str:
        """Tasks for which this is the same can be submitted as one array."""
        # Slurm gives a year to a job without a limit, but only where backfill has started it.
        options = [one.replace("--time=365-00:00:00", "--time=UNLIMITED") for one in self._common_options]
        return repr((self.script, self.arguments, options, sorted(self.environ.items()), self.directory))

    @property
    def _common_options(self) -> list[str]:
        return [one for one in self.options if not one.startswith("--array=")]

    @property
    def serves_other_tasks(self) -> bool:
        """A script that starts the agent itself may have set variables for its own task by then."""
        return bool(re.match(r"#!.*\bbridge-agent\s+run\b", self.script))

    def submit_held(self, slurm: Cluster, run_folder: Path, script: Path, indices: Sequence[int]) -> list[str]:
        """Returns the job, or a task for each of `indices`. `script` is written first."""
        script.write_bytes(os.fsencode(self.script))
        environ = {name: value for name, value in self.environ.items() if not _OF_THE_SESSION.fullmatch(name)}
        environ.update({name: value for name, value in os.environ.items() if _OF_THE_SESSION.fullmatch(name)})
        array = [f"--array={arrays.ranges(indices)}" + f"%{self.throttle}" * bool(self.throttle)] * bool(indices)
        # What the first job waited for is long over, and Slurm refuses to wait for a job that it has forgotten.
        given = ["--parsable", "--dependency=", *self._common_options, *array]

        with contextlib.ExitStack() as on_error:

            def submit(*more: str) -> tuple[list[str], dict[str, str]]:
                words = [*given, *more, str(script), *self.arguments]
                answer = slurm.submit_held(words, {**environ, RESUMES: str(run_folder)}, self.directory)
                on_error.callback(slurm.cancel_pending, job := answer.split()[-1].partition(";")[0])
                targets = [f"{job}_{index}" for index in indices] or [job]
                return targets, record(slurm, targets[0])

            targets, new = submit()
            if more := amends(self.record, new):
                on_error.close()
                targets, new = submit(*more)
            require_same(self.record, new)
            on_error.pop_all()
        return targets


def lasting_environ() -> dict[str, str]:
    shape = {KEPT + name: value for name, value in os.environ.items() if ARRAY_SHAPE.fullmatch(name)}
    lasting = (name for name in os.environ if not (_STALE.fullmatch(name) or name in (FOLLOWS, RESUMES)))
    return {**shape, **{name: os.environ[name] for name in lasting}}


def record(slurm: Cluster, target: str) -> dict[str, str]:
    newer = ("Exclusive",) if slurm.version >= (26, 5) else ()
    rows = slurm.records([*dict.fromkeys((*_COMPARED, *_AMENDED, "Wait4Switch", *newer, *_LOGS))], f"--jobs={target}")
    if not rows:
        raise Refused(f"Slurm has no job {target}")
    return {**rows[0], "ExcNodes": ",".join(slurm.names_in(slurm.excluded_nodes(target)))}


def options(own: Mapping[str, str], job: Job, shown: str) -> list[str]:
    """For sbatch, from the record of the job that this process runs in, and from what scontrol has `shown` of it."""
    values = {name: _plain(name, own[name]) for name in _OPTIONS}
    if "SLURM_GPUS_PER_NODE" in os.environ:
        # The record shows those among the --gres, and newer versions refuse both options together.
        others = (one for one in values["tres-per-node"].split(",") if not re.match(r"gpu\b", one))
        values["tres-per-node"] = ",".join(others)
    options = [f"{flag}={values[name]}" for name, flag in _OPTIONS.items() if values[name] not in _UNSET]
    options += [f"{flag}={os.environ[name]}" for name, flag in _VARIABLES.items() if name in os.environ]
    if "SLURM_GPUS_PER_TASK" not in os.environ:
        # Newer versions no longer set it.
        gpus = re.findall(r"\bgpu[:=]([^,]+)", own["tres-per-task"])
        options += [f"--gpus-per-task={one.replace('=', ':')}" for one in gpus[:1]]
    # Slurm spells out the default log, which must get the new job's id.
    default = re.compile(rf".*/slurm-({job.ids[0]}|{job.target})\.out")
    for name, flag in _LOGS.items():
        if own[name] not in _UNSET and not default.fullmatch(own[name]):
            options.append(f"{flag}={own[name]}")
    options += _sharing(own) + _only_shown(shown) + ["--overcommit"] * ("SLURM_OVERCOMMIT" in os.environ)
    if job.array_index:
        options.append(f"--array={job.array_index}")
    requeue = "--requeue" if job.requeueable else "--no-requeue"
    return [*options, requeue, "--export=ALL", "--open-mode=append", "--begin=now", "--kill-on-invalid-dep=yes"]


def amends(own: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Options whose need shows only in the new job's record."""
    lost = [name for name in _AMENDED if own.get(name, "") not in (*_UNSET, new[name])]
    # All of a node's memory reads like none asked for.
    has_all_memory = own["MinMemory"] == "0" != new["MinMemory"] and own["mem-per-tres"] in _UNSET
    # Beside --nodes, sbatch would make a task of each socket, core or thread.
    recount = own["NumTasks"] != new["NumTasks"] or bool({"Sockets", "Cores", "Threads"} & {*lost})
    more = ["--mem=0"] * has_all_memory + [f"--ntasks={own['NumTasks']}"] * recount
    return [*(_amend(name, own) for name in lost), *more]


def require_same(own: Mapping[str, str], new: Mapping[str, str]) -> None:
    # Of a job that waits, 22.05 only estimates the nodes, and shows a default beside --mem-per-gpu.
    unsure = ["NumNodes", *["MinMemory"] * (own["mem-per-tres"] not in _UNSET)]
    compared = [name for name in own if name in (*_COMPARED, "Exclusive") and name in new and name not in unsure]
    if lost := [f"{name}={own[name]}" for name in compared if _plain(name, own[name]) != _plain(name, new[name])]:
        raise Refused(f"it would not get {', '.join(lost)}; write those options as #SBATCH lines in the script")


def _amend(name: str, own: Mapping[str, str]) -> str:
    flag, value = _AMENDED[name], own[name]
    of_gpus = re.fullmatch(r"(?:gres[:/])?gpu[:=]([^+;]+)", value) if name.startswith("tres-") else None
    if of_gpus:
        # 22.05 has no --tres-bind.
        return f"{flag.replace('tres', 'gpu')}={of_gpus[1].replace('=', ':') if 'socket' in name else of_gpus[1]}"
    return f"{flag}={value}" + f"@{own['Wait4Switch']}" * (name == "ReqSwitch")


def _only_shown(shown: str) -> list[str]:
    # A line with free text, such as the job's name or sbatch's command line, begins otherwise.
    lines = re.findall(r"^ +((?:Gres|NtasksPerTRES|OOMKill|KillO|Spread)\w*=.*)", shown, re.MULTILINE)
    # 22.05 puts nothing between some of them.
    words = re.findall(r"\w+=(?:Yes|No|\d+)", " ".join(lines))
    found = (match.expand(flag) for how, flag in _SHOWN.items() for word in words if (match := re.fullmatch(how, word)))
    flags = ",".join(flag for word, flag in _GRES_FLAGS.items() if word in words)
    return [*found, *[f"--gres-flags={flags}"] * bool(flags)]


def _sharing(own: Mapping[str, str]) -> list[str]:
    """Until `Exclusive` had a field of its own, OverSubscribe=NO meant whole nodes."""
    exclusive = own.get("Exclusive") or own["OverSubscribe"].replace("NO", "NODE")
    flags = {"NODE": "--exclusive", **{kind: f"--exclusive={kind.lower()}" for kind in ("USER", "MCS", "TOPO")}}
    return [flags[exclusive]] if exclusive in flags else ["--oversubscribe"] * (own["OverSubscribe"] == "YES")


def _plain(name: str, value: str) -> str:
    """One spelling for a running job's field and a pending job's."""
    if name == "NumNodes":
        return value.partition("-")[0]
    if not name.startswith("tres-"):
        return value
    return ",".join(sorted(re.sub(r"\bgres[:/]", "", value).replace("=", ":").split(",")))
