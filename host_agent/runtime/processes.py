"""The workload's processes on this node: starting, signalling and ending them."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from host_agent import errors, log
from host_agent.errors import AgentError

_PR_SET_CHILD_SUBREAPER = 36
_TERM_SECONDS = 2.0
_KILL_SECONDS = 1.5


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    session: int
    threads: int

    @property
    def is_dead(self) -> bool:
        """A process shows as defunct once its first thread has gone. Any other still holds its files, and its GPU."""
        return self.state in "ZX" and self.threads <= 1


class Workload:
    def start(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        if sys.platform == "linux":
            # Whatever the workload leaves behind becomes our child, and so can be found.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            # Its own session tells its processes from our Slurm commands. Open files pass through.
            self._child = subprocess.Popen(command, env=environ, start_new_session=True, close_fds=False)
        except OSError as error:
            # One unreadable folder on PATH turns "no such file" into "permission denied".
            if os.sep not in command[0] and not shutil.which(command[0], os.F_OK, environ.get("PATH")):
                raise AgentError(
                    f"cannot run {command[0]}: not found; check its name and PATH", errors.NOT_FOUND
                ) from None
            status = errors.NOT_FOUND if error.errno == errno.ENOENT else errors.CANNOT_EXECUTE
            raise AgentError(
                f"cannot run {command[0]}: {error.strerror}; check its name, mode and PATH", status
            ) from None

    def wait(self) -> int:
        """The command's status, as a shell gives it."""
        status = self._child.wait()
        return status if status >= 0 else 128 - status

    def living(self) -> list[Process]:
        """The command and all that descends from it. Reaps the orphans among them that have died."""
        children = defaultdict(list)
        for process in _all_processes():
            children[process.parent].append(process)
        found = [process for process in children[os.getpid()] if process.session != os.getsid(0)]
        for process in found:
            found.extend(children[process.pid])
            if process.is_dead and process.parent == os.getpid() and process.pid != self._child.pid:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(process.pid, os.WNOHANG)
        return [process for process in found if not process.is_dead]

    def has_steps(self) -> bool:
        return any(process.name == "srun" for process in self.living())

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, number)

    def signal_listeners(self, number: int) -> int:
        """Signal the processes that handle the signal, and count them. The shells around them would die of it."""
        listeners = [process for process in self.living() if process.name != "srun" and _handles(process, number)]
        _send(listeners, number)
        return len(listeners)

    def terminate(self) -> None:
        """Ask all that is left to end. srun answers by killing its tasks, and stays until its step is over."""
        self._signal_all(signal.SIGTERM, _TERM_SECONDS)

    def kill(self, job_ids: Sequence[str]) -> None:
        """End all that is left, before Slurm's clock for unkillable steps starts."""
        if self._signal_all(signal.SIGKILL, _KILL_SECONDS):
            for process in {*self.living(), *_stuck_in_job(job_ids)}:
                log.say(
                    f"warning: process {process.pid} ({process.name}) outlives SIGKILL in state {process.state}, "
                    f"waiting in {_read(process.pid, 'wchan') or '?'}; "
                    "if it outlasts UnkillableStepTimeout, Slurm drains this node"
                )

    def _signal_all(self, number: int, patience: float) -> bool:
        """Returns whether there was anything to signal."""
        deadline = time.monotonic() + patience
        signalled: set[int] = set()
        if sys.platform != "linux":
            self.signal_group(number)
        while (left := self.living()) and time.monotonic() < deadline:
            _send([process for process in left if process.pid not in signalled], number)
            signalled.update(process.pid for process in left)
            time.sleep(0.02)
        return bool(signalled)


def _read(pid: int | str, name: str) -> str:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
    except OSError:
        return ""


def _process(pid: int | str) -> Process | None:
    if not (stat := _read(pid, "stat")):
        return None
    name, _, rest = stat.partition("(")[2].rpartition(") ")
    fields = rest.split()
    return Process(int(pid), name, fields[0], int(fields[1]), int(fields[3]), int(fields[17]))


def is_alive(pid: int) -> bool:
    return (process := _process(pid)) is not None and not process.is_dead


def _all_processes() -> list[Process]:
    pids = filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else [])
    return [process for pid in pids if (process := _process(pid))]


def _stuck_in_job(job_ids: Sequence[str]) -> list[Process]:
    """A step's tasks descend from Slurm's daemon, not from us."""
    stuck = [process for process in _all_processes() if process.state in "DZ" and not process.is_dead]
    return [process for process in stuck if any(f"/job_{one}/" in _read(process.pid, "cgroup") for one in job_ids)]


def _handles(process: Process, number: int) -> bool:
    masks = dict(line.split(":\t", 1) for line in _read(process.pid, "status").split("\n") if line.startswith("Sig"))
    heard = int(masks.get("SigCgt", "0"), 16) | int(masks.get("SigBlk", "0"), 16)
    # With an EXIT trap bash catches every fatal signal, only to run that trap and die.
    catches_all = process.name in ("bash", "sh") and heard >> (signal.SIGVTALRM - 1) & 1
    return bool(heard >> (number - 1) & 1) and not catches_all


def _send(processes: list[Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, number)
