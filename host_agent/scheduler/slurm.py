"""Runs Slurm's commands. No other module does."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import secrets
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from host_agent.core.job import Job, Site
from host_agent.errors import AgentError
from host_agent.scheduler import Refused, SchedulerError

# Under rate limiting a command would retry for ever.
TIMEOUT_SECONDS = 15.0
# Slurm gives a job without a limit an end one year away.
_UNLIMITED_SECONDS = 364 * 86400
_FINAL_ERRORS = re.compile(
    "presently disabled|permission denied|Only batch jobs|Invalid job id|Invalid \\w+ (name )?specifi"
    "|not available|violates accounting|unrecognized option|mutually exclusive",
    re.IGNORECASE,
)
# Slurm words this as it does a limit that the job can never meet.
_QUEUE_IS_FULL = re.compile("(Max|Grp)Submit")
_JOB_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "UserID", "State", "Reason", "Requeue", "BatchFlag"),
    *("RestartCnt", "StartTime", "EndTime", "PreemptTime", "WorkDir", "Name", "Command", "NumNodes", "NumTasks"),
    "SubmitTime",
)
# These would start our own step in a container.
_PYXIS = "PYXIS_|_?SLURM_SPANK_.*pyxis"
# srun takes most variables of these families as options, which are meant for the user's steps. It sets the rest anew.
_STEP_OPTIONS = re.compile(f"{_PYXIS}|SRUN_|SLURM_(?!JOB_ID$|JOB_NUM_NODES|CONF|JWT$|CLUSTER_NAME$|EXPORT_ENV$|SPANK_)")
_OWN_STEP = (
    *("--job-name=bridge-agent", "--ntasks-per-node=1", "--cpus-per-task=1", "--chdir=/", "--input=none", "--quiet"),
    # It runs beside the user's steps, whatever they hold.
    *("--overlap", "--mem=0", "--gres=none", f"--immediate={TIMEOUT_SECONDS:.0f}"),
    # A site's defaults would otherwise end the slower nodes' tasks, or set up MPI.
    *("--kill-on-bad-exit=0", "--wait=0", "--mpi=none"),
)


class Slurm:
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
        # A user's defaults for these commands would filter or redirect them.
        self._environ = {
            name: value
            for name, value in environ.items()
            if not re.match("SQUEUE_|SINFO_|SCONTROL_|SCANCEL_|SLURM_CLUSTERS", name)
        }
        self._environ["SLURM_TIME_FORMAT"] = "%s"

    def job(self) -> Job:
        rows = self.records(_JOB_FIELDS, f"--jobs={self._target}")
        row = next((row for row in rows if row["JobID"] == self._id), None)
        if row is None:
            raise Refused(f"Slurm has no job {self._id}")
        if row["ArrayTaskID"].isdecimal():
            self._target = f"{row['ArrayJobID']}_{row['ArrayTaskID']}"
        parts = [row, *(other for other in rows if other is not row and other["HetJobID"] == self._id)]
        start, end = _time(row["StartTime"]) or 0.0, _time(row["EndTime"])
        return Job(
            target=self._target,
            ids=tuple(part["JobID"] for part in parts),
            uid=int(row["UserID"]),
            work_dir=row["WorkDir"],
            start=start,
            end=end if end is not None and end - start < _UNLIMITED_SECONDS else None,
            state=row["State"],
            reason=row["Reason"],
            restarts=int(row["RestartCnt"]),
            preempted_at=_time(row["PreemptTime"]),
            requeueable=row["Requeue"] == "1",
            batch=row["BatchFlag"] != "0",
            name=row["Name"],
            command=row["Command"],
            nodes=sum(_count(part["NumNodes"]) for part in parts),
            tasks=sum(_count(part["NumTasks"]) for part in parts),
            queued_at=_time(row["SubmitTime"]) or 0.0,
            has_time_min=bool(self.time_min),
        )

    @functools.cached_property
    def _shown(self) -> str:
        """For what squeue has no field for. Nothing in it is escaped."""
        with contextlib.suppress(SchedulerError):
            return self._run("scontrol", "show", "job", self._target)
        return ""

    @property
    def time_min(self) -> str:
        return "".join(re.findall(r"^ +RunTime=\S+ TimeLimit=\S+ TimeMin=([\d:-]+)", self._shown, re.MULTILINE)[:1])

    @property
    def time_asked(self) -> str:
        """`--time` on sbatch's command line, which newer versions keep."""
        return "".join(re.findall(r"^ +SubmitLine=.*? (?:--time[= ]|-t ?)([\d:-]+) ", self._shown, re.MULTILINE)[:1])

    @functools.cached_property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self._run("squeue", "--version"))[:2]))

    def excluded_nodes(self, target: str) -> str:
        """Before 24.05, `-O ExcNodes` does not show them."""
        return self._run("squeue", "-h", "-a", "-t", "all", f"--jobs={target}", "-o", "%x").partition("\n")[0]

    def state_of(self, target: str) -> str | None:
        """None for a job that Slurm has forgotten."""
        try:
            rows = self.records(["State"], f"--jobs={target}")
        except Refused:
            return None
        return rows[0]["State"] if rows else None

    def site(self) -> Site:
        config = dict(re.findall(r"^(\w+) *= (.*)$", self._run("scontrol", "show", "config"), re.MULTILINE))
        expiry = re.search(r"cred_expire=(\d+)", config.get("AuthInfo", ""))
        delay = re.search(r"requeue_delay=(\d+)", config.get("SchedulerParameters", "").lower())
        return Site(
            kill_wait=float(config.get("KillWait", "30").split()[0]),
            requeue_wait=(int(wait[1]) if (wait := delay or expiry) else 120) + 1,
            sets_requeue_delay=bool(delay),
            appends_logs=config.get("JobFileAppend", "").lower() in ("1", "yes"),
            restarts_after_grace=config.get("SLURM_VERSION", "") >= "23",
        )

    def requeue(self, *, past_limit: bool = False) -> None:
        """Success proves nothing: only the restart count does.

        Without `Incomplete`, this would revive a job that its user has just cancelled. A job that is
        already ending for its time limit cannot be cancelled, and `Incomplete` would pass it over.
        """
        self._run("scontrol", "requeue", *([] if past_limit else ["Incomplete"]), self._target)

    def start_in(self, seconds: float) -> None:
        self._run("scontrol", "update", f"JobId={self._target}", f"StartTime=now+{math.ceil(seconds)}")

    def signal_steps(self, number: int) -> None:
        self._run("scancel", f"--signal={int(number)}", self._target)

    def start_on_nodes(self, argv: Sequence[str], job: Job, everywhere: bool) -> subprocess.Popen[bytes]:
        """Start a command once on each of the job's nodes, or only on this one. Its output goes to no log."""
        argv, environ = _own_step(argv, job) if everywhere else (argv, dict(os.environ))
        pipe = subprocess.PIPE
        # srun hears blocked signals all the same, once it is ready to pass them on.
        with _signals_blocked() if everywhere else contextlib.nullcontext():
            return subprocess.Popen(argv, env=environ, cwd="/", stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)

    def run_on_nodes(self, argv: Sequence[str], job: Job) -> str:
        """A short command, once on each of the job's nodes. Returns its output."""
        argv, environ = _own_step(argv, job) if job.nodes > 1 else (argv, self._environ)
        return self._run(*argv, environ=environ)

    def exclude(self, nodes: str) -> None:
        """Only for a job that is pending. It replaces the job's list."""
        self._run("scontrol", "update", f"JobId={self._target}", f"ExcNodeList={nodes}")

    def names_in(self, nodes: str) -> list[str]:
        """Of a list such as `gpu[1-4]`."""
        return [] if nodes in ("", "(null)") else sorted(self._run("scontrol", "show", "hostnames", nodes).split())

    def nodes_in_service(self, partition: str) -> set[str]:
        lines = self._run("sinfo", "-h", "-N", f"--partition={partition}", "-o", "%N %T").splitlines()
        return {line.split()[0] for line in lines if not re.search(r" (down|drain|fail|inval|future)|\*$", line)}

    def records(self, fields: Sequence[str], *filters: str) -> list[dict[str, str]]:
        # squeue escapes nothing, so the separator is one that no job's name can hold.
        mark = f"@{secrets.token_hex(8)}@"
        layout = ",".join(f"{field}:{mark}" for field in fields)
        values = self._run("squeue", "-h", "-a", "-r", "-t", "all", *filters, "-O", layout).split(mark)[:-1]
        rows = [values[at : at + len(fields)] for at in range(0, len(values), len(fields))]
        return [dict(zip(fields, [row[0].lstrip("\n"), *row[1:]])) for row in rows]

    def batch_script(self) -> str:
        return self._run("scontrol", "write", "batch_script", self._id, "-")

    def submit_held(self, arguments: Sequence[str], environ: Mapping[str, str], cwd: str) -> None:
        self._run("sbatch", "--hold", *arguments, environ=environ, cwd=cwd)

    def submit_in_vain(self, arguments: Sequence[str], environ: Mapping[str, str], cwd: str) -> None:
        """Raises where no nodes could ever run such a job."""
        self._run("sbatch", "--test-only", *arguments, environ=environ, cwd=cwd)

    def set_dependency(self, target: str, dependency: str) -> None:
        self._run("scontrol", "update", f"JobId={target}", f"Dependency={dependency}")

    def release(self, target: str) -> None:
        self._run("scontrol", "release", target)

    def cancel_pending(self, target: str) -> None:
        self._run("scancel", "--state=PENDING", target)

    def _run(self, *argv: str, environ: Mapping[str, str] | None = None, cwd: str = "/") -> str:
        try:
            # A requeue sends SIGTERM to the whole job before the command returns.
            with _signals_blocked():
                done = subprocess.run(
                    argv,
                    env=environ or self._environ,
                    cwd=cwd,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=TIMEOUT_SECONDS,
                )
        except subprocess.TimeoutExpired:
            raise SchedulerError(f"{argv[0]} gave no answer in {TIMEOUT_SECONDS:.0f}s") from None
        except OSError as error:
            raise SchedulerError(f"{argv[0]} did not start: {error}") from None
        if done.returncode:
            detail = " ".join(os.fsdecode(done.stderr or done.stdout).split())
            final = _FINAL_ERRORS.search(detail) and not _QUEUE_IS_FULL.search(detail)
            raise (Refused if final else SchedulerError)(f"{argv[0]}: {detail}")
        return os.fsdecode(done.stdout)


def _own_step(argv: Sequence[str], job: Job) -> tuple[list[str], dict[str, str]]:
    """All other variables stay, as does the choice of what srun passes on: enroot.conf may build paths from any."""
    environ = {name: value for name, value in os.environ.items() if not _STEP_OPTIONS.match(name)}
    if exported := environ.get("SLURM_EXPORT_ENV"):
        environ["SLURM_EXPORT_ENV"] = (
            ",".join(one for one in exported.split(",") if not re.match(_PYXIS, one)) or "NONE"
        )
    groups = [f"--het-group=0-{len(job.ids) - 1}"] if len(job.ids) > 1 else []
    return ["srun", *_OWN_STEP, *groups, *argv], environ


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """A command that is started meanwhile inherits the mask."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _count(value: str) -> int:
    """A pending job may show a range, or nothing."""
    return int(value) if value.isdecimal() else 1


def _time(value: str) -> float | None:
    return float(value) if value.isdecimal() else None


def _no_slurm(tool: str, environ: Mapping[str, str]) -> str:
    if any(name.endswith(("pyxis_container_image", "pyxis_container_name")) for name in environ):
        return (
            "`#SBATCH --container-image` runs the whole script in the container, which has no Slurm; "
            "move the --container-* options to the srun line"
        )
    return f"{tool} is not on this node's PATH; add Slurm's folder to PATH, and run the agent outside any container"
