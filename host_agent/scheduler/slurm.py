"""Slurm's commands for the job that the agent runs in."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from host_agent import log
from host_agent.core.job import TIMEOUT_SECONDS, Job
from host_agent.errors import AgentError
from host_agent.scheduler import Refused, SchedulerError, arrays, dependents
from host_agent.scheduler.cluster import JOB_FIELDS, Cluster, job_of, signals_blocked

# These would start our own step in a container.
_PYXIS = "PYXIS_|_?SLURM_SPANK_.*pyxis"
# srun takes most variables of these families as options, which are meant for the user's steps. It sets the rest anew.
_STEP_OPTIONS = re.compile(f"{_PYXIS}|SRUN_|SLURM_(?!JOB_ID$|JOB_NUM_NODES|CONF|JWT$|CLUSTER_NAME$|EXPORT_ENV$|SPANK_)")
_OWN_STEP = (
    *("--job-name=bridge-agent", "--ntasks-per-node=1", "--cpus-per-task=1", "--chdir=/", "--input=none", "--quiet"),
    # It runs beside the user's steps, whatever they hold.
    *("--overlap", "--mem=0", f"--immediate={TIMEOUT_SECONDS:.0f}"),
    # A site's defaults would otherwise end the slower nodes' tasks, or set up MPI.
    *("--kill-on-bad-exit=0", "--wait=0", "--mpi=none"),
)


class Slurm(Cluster):
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._id = environ.get("SLURM_JOB_ID", "")
        if not self._id.isdecimal():
            raise AgentError(
                "this is not a Slurm job; submit the script with sbatch, or try it here with `bridge-agent rehearse`"
            )
        for tool in ("scontrol", "squeue"):
            if not shutil.which(tool):
                raise AgentError(_no_slurm(tool, environ))
        self._target = self._id
        super().__init__(environ)

    def job(self) -> Job:
        rows = self.records(JOB_FIELDS, f"--jobs={self._target}")
        row = next((row for row in rows if row["JobID"] == self._id), None)
        if row is None:
            raise Refused(f"Slurm has no job {self._id}")
        job = job_of([row, *(other for other in rows if other is not row and other["HetJobID"] == self._id)])
        self._target = job.target
        return dataclasses.replace(job, has_time_min=bool(self.time_min))

    @functools.cached_property
    def _shown(self) -> str:
        with contextlib.suppress(SchedulerError):
            return self.details(self._target)
        return ""

    @property
    def time_min(self) -> str:
        return "".join(re.findall(r"^ +RunTime=\S+ TimeLimit=\S+ TimeMin=([\d:-]+)", self._shown, re.MULTILINE)[:1])

    @property
    def time_asked(self) -> str:
        """`--time` on sbatch's command line, which newer versions keep."""
        return "".join(re.findall(r"^ +SubmitLine=.*? (?:--time[= ]|-t ?)([\d:-]+) ", self._shown, re.MULTILINE)[:1])

    @property
    def throttle(self) -> int:
        """How many tasks of its array may run at once; 0 for any number."""
        found = re.match(r"JobId=\d+ ArrayJobId=\d+ ArrayTaskId=\S+ ArrayTaskThrottle=(\d+)", self._shown)
        return int(found[1]) if found else 0

    def requeue(self, *, past_limit: bool = False, held: bool = False) -> None:
        """Success proves nothing: only the restart count does.

        Without `Incomplete`, this would revive a job that its user has just cancelled. A job that is
        already ending for its time limit cannot be cancelled, and `Incomplete` would pass it over.
        """
        self._run(
            "scontrol", "requeuehold" if held else "requeue", *([] if past_limit else ["Incomplete"]), self._target
        )

    def start_in(self, seconds: float) -> None:
        self.start_after(math.ceil(seconds), self._target)

    def take_over(self, target: str, work_dir: str) -> None:
        """From a job that a stop has left held. This one gets what waits for it, and it is cancelled."""
        own = self.job()
        for job in self.jobs(f"--user={own.uid}"):
            if job.waits_held and (job.target, job.work_dir) == (target, work_dir):
                waits = dependents.hand_over(self, job, own.target)
                self.cancel_pending(target)
                log.say(f"this job takes the place of job {target}, which was stopped, and is now cancelled")
                if waits and (array := arrays.array_of(target)):
                    log.say(
                        f"warning: to Slurm, array {array} has failed by that, so a job that waits for its success "
                        f"needs `bridge-agent resume {array}` once the array has ended"
                    )

    def signal_steps(self, number: int) -> None:
        self._run("scancel", f"--signal={int(number)}", self._target)

    def start_on_nodes(self, argv: Sequence[str], job: Job, everywhere: bool) -> subprocess.Popen[bytes]:
        """Start a command once on each of the job's nodes, or only on this one. Its output goes to no log."""
        return _start(*_own_step(argv, job), is_step=True) if everywhere else _start(argv, os.environ, is_step=False)

    def start_with_gres(self, argv: Sequence[str], job: Job, nodes: str, gres: str) -> subprocess.Popen[bytes]:
        """The same on those of the job's nodes, in sight of `gres`, such as `gpu:4`."""
        if job.nodes == 1:
            return self.start_on_nodes(argv, job, everywhere=False)
        count, (kind, _, each) = len(self.names_in(nodes)), gres.partition(":")
        # In a job that has asked for a total, 22.05 refuses a step that asks for more than a node's even share.
        needs_total = kind == "gpu" and "SLURM_GPUS" in os.environ and self.version < (23,)
        wanted = f"--gpus={count * int(each)}" if needs_total else f"--gres={gres}"
        place = f"--nodelist={nodes}", f"--nodes={count}", wanted, "--gpu-bind=none"
        return _start(*_own_step(argv, job, place), is_step=True)

    def run_on_nodes(self, argv: Sequence[str], job: Job) -> str:
        """A short command, once on each of the job's nodes. Returns its output."""
        argv, environ = _own_step(argv, job) if job.nodes > 1 else (argv, self._environ)
        return self._run(*argv, environ=environ)

    def exclude(self, nodes: str) -> None:
        """Only for a job that is pending. It replaces the job's list."""
        self._update([self._target], f"ExcNodeList={nodes}")

    def batch_script(self) -> str:
        return self._run("scontrol", "write", "batch_script", self._id, "-")


def _start(argv: Sequence[str], environ: Mapping[str, str], is_step: bool) -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    # srun hears blocked signals all the same, once it is ready to pass them on.
    with signals_blocked() if is_step else contextlib.nullcontext():
        return subprocess.Popen(argv, env=environ, cwd="/", stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)


def _own_step(
    argv: Sequence[str], job: Job, place: Sequence[str] = ("--gres=none",)
) -> tuple[list[str], dict[str, str]]:
    """All other variables stay, as does the choice of what srun passes on: enroot.conf may build paths from any."""
    environ = {name: value for name, value in os.environ.items() if not _STEP_OPTIONS.match(name)}
    if exported := environ.get("SLURM_EXPORT_ENV"):
        environ["SLURM_EXPORT_ENV"] = (
            ",".join(one for one in exported.split(",") if not re.match(_PYXIS, one)) or "NONE"
        )
    groups = [f"--het-group=0-{len(job.ids) - 1}"] if len(job.ids) > 1 else []
    return ["srun", *_OWN_STEP, *place, *groups, *argv], environ


def _no_slurm(tool: str, environ: Mapping[str, str]) -> str:
    if any(name.endswith(("pyxis_container_image", "pyxis_container_name")) for name in environ):
        return (
            "`#SBATCH --container-image` runs the whole script in the container, which has no Slurm; "
            "move the --container-* options to the srun line"
        )
    return f"{tool} is not on this node's PATH; add Slurm's folder to PATH, and run the agent outside any container"
