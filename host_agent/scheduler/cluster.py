"""Slurm's commands that need no job of one's own, and so also serve on a login node."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import secrets
import signal
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence

from host_agent.core.job import TIMEOUT_SECONDS, Job, Site
from host_agent.scheduler import Refused, SchedulerError, arrays

# Slurm gives a job without a limit an end one year away.
_UNLIMITED_SECONDS = 364 * 86400
_FINAL_ERRORS = re.compile(
    "presently disabled|permission denied|Only batch jobs|Invalid job id|Invalid \\w+ (name )?specifi"
    "|not available|violates accounting|unrecognized option|mutually exclusive",
    re.IGNORECASE,
)
# Slurm words this as it does a limit that the job can never meet.
_QUEUE_IS_FULL = re.compile("(Max|Grp)Submit")
JOB_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "UserID", "State", "Reason", "Requeue", "BatchFlag"),
    *("RestartCnt", "StartTime", "EndTime", "PreemptTime", "WorkDir", "Name", "Command", "NumNodes", "NumTasks"),
    *("SubmitTime", "PriorityLong"),
)


class Cluster:
    def __init__(self, environ: Mapping[str, str]) -> None:
        # A user's defaults for these commands would filter or redirect them.
        self._environ = {
            name: value
            for name, value in environ.items()
            if not re.match("SQUEUE_|SINFO_|SCONTROL_|SCANCEL_|SLURM_CLUSTERS", name)
        }
        self._environ["SLURM_TIME_FORMAT"] = "%s"
        self._details: dict[str, str] = {}

    def jobs(self, which: str) -> list[Job]:
        """`which` is a filter of squeue's."""
        return [job_of([row]) for row in self.records(JOB_FIELDS, which)]

    @functools.cached_property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self._run("squeue", "--version"))[:2]))

    def details(self, target: str) -> str:
        """For what squeue has no field for, as it was when first asked. Nothing in it is escaped."""
        if target not in self._details:
            self._details[target] = self._run("scontrol", "--details", "show", "job", target)
        return self._details[target]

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
            cluster=config.get("ClusterName", ""),
        )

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

    def submit_held(self, arguments: Sequence[str], environ: Mapping[str, str], cwd: str) -> str:
        """Returns sbatch's output."""
        return self._run("sbatch", "--hold", *arguments, environ=environ, cwd=cwd)

    def submit_in_vain(self, arguments: Sequence[str], environ: Mapping[str, str], cwd: str) -> None:
        """Raises where no nodes could ever run such a job."""
        self._run("sbatch", "--test-only", *arguments, environ=environ, cwd=cwd)

    # Each of these takes one call for all the tasks of an array.

    def set_dependency(self, dependency: str, *targets: str) -> None:
        self._update(targets, f"Dependency={dependency}")

    def start_after(self, seconds: int, *targets: str) -> None:
        self._update(targets, "StartTime=now" + f"+{seconds}" * bool(seconds))

    def hold(self, *targets: str) -> None:
        for name, tasks in arrays.folded(targets).items():
            count = self._task_count(tasks[0])
            self._run("scontrol", "uhold", name)
            if count:
                self._update(tasks)

    def release(self, *targets: str) -> None:
        for name, tasks in arrays.folded(targets).items():
            # A release cannot name the count of tasks, so the job must not start before that has been put back.
            if loses_tasks := self._task_count(tasks[0]) and " JobState=PENDING " in self.details(tasks[0]):
                self.start_after(600, *tasks)
            self._run("scontrol", "release", name)
            if loses_tasks:
                self.start_after(0, *tasks)

    def bring_back_held(self, *targets: str) -> None:
        """Jobs that have ended."""
        for name in arrays.folded(targets):
            self._run("scontrol", "requeuehold", name)

    def cancel_pending(self, *targets: str) -> None:
        for name in arrays.folded(targets):
            self._run("scancel", "--state=PENDING", name)

    def _update(self, targets: Iterable[str], *changes: str) -> None:
        for name, tasks in arrays.folded(targets).items():
            self._run("scontrol", "update", f"JobId={name}", *changes, *self._task_count(tasks[0]))

    def _task_count(self, target: str) -> list[str]:
        """At any change to a job with --ntasks-per-gpu, 24.11 counts its tasks anew, as if each node had one GPU."""
        shown = self.details(target) if (23,) <= self.version < (26, 5) else ""
        if not re.search(r"^ +NtasksPerTRES=[1-9]", shown, re.MULTILINE):
            return []
        return re.findall(r"^ +NumNodes=\S+ NumCPUs=\S+ (NumTasks=\d+)", shown, re.MULTILINE)[:1]

    def _run(self, *argv: str, environ: Mapping[str, str] | None = None, cwd: str = "/") -> str:
        try:
            # A requeue sends SIGTERM to the whole job before the command returns.
            with signals_blocked():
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


def job_of(parts: Sequence[Mapping[str, str]]) -> Job:
    """From the `JOB_FIELDS` of a job, or of all parts of a heterogeneous one."""
    row = parts[0]
    start, end = _time(row["StartTime"]) or 0.0, _time(row["EndTime"])
    return Job(
        target=f"{row['ArrayJobID']}_{row['ArrayTaskID']}" if row["ArrayTaskID"].isdecimal() else row["JobID"],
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
        is_held=row["PriorityLong"] == "0",
    )


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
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
