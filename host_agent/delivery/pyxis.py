"""Sees to it that pyxis leaves none of this job's temporary containers behind.

pyxis names such a container after the job and the step, and a requeued job has the same numbers again: so what is
left of one fails a later attempt on that node. pyxis saves and removes it when the node's last task has exited, in a
child of Slurm's daemon, which under proctrack/linuxproc gets every signal that is meant for the step.

After scancel, or a preemption without grace, Slurm starts no step, so only the first node is cleaned. A container on a
node that the job does not come back to stays, and harms no other job.
"""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import time
from typing import Callable

from host_agent import log
from host_agent.core.job import Job
from host_agent.scheduler.slurm import Slurm

# A removal that hangs on a dead disk must not use up a long job.
_LONGEST_SECONDS = 600.0
# How often to look at a step whose container pyxis has not touched: between a save and the removal, and after a kill.
_LOOKS_BETWEEN, _LOOKS_AFTER_KILL = 2, 20
# pyxis finds enroot on the PATH of Slurm's daemon, not on the job's.
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# In bash, which enroot needs too: the agent's Python may not run on every node of a heterogeneous job.
_HEAD = r"""
PATH=$1 pattern=$2
trap '' USR1 USR2 $3
# pyxis hides these from enroot, so its containers are not where they point.
unset LD_LIBRARY_PATH LD_PRELOAD ENROOT_{LIBRARY,SYSCONF,RUNTIME,CACHE,DATA,TEMP}_PATH
command -v enroot >/dev/null || exit 0
list() { all=$(enroot list) || exit; names=$(grep -xE "$pattern" <<<"$all"); }
"""
_WAIT = r"""
for ((looks = 0; ; looks++)); do
    running=$(ps -ww -U "0,$UID" -o args=) || exit
    if grep -qE "enroot (remove|export) (.* )?($pattern)\$" <<<"$running"; then
        ((said++)) || echo busy
        looks=0
    else
        list
        live=
        for name in $names; do
            step=${name##*_}
            # Our own step may have the number of one in an earlier attempt.
            [[ ${step#*.} != "$SLURM_STEP_ID" && $running == *"slurmstepd: [$step"[!0-9]* ]] && live+=" $name"
        done
        [[ $live ]] && ((looks < $4)) || break
    fi
    sleep 0.25
done
for name in $names; do echo "found $name"; done
for name in $live; do echo "live $name"; done
"""
_REMOVE = r"""
list
for name in $names; do enroot remove -f "$name" && echo "removed $name"; done
# Where nodes share enroot's data, another may have been quicker.
[[ $names ]] && list
[[ -z $names ]]
"""


class Pyxis:
    """Does nothing where enroot is not installed. No failure here is more than a warning."""

    def __init__(self, slurm: Slurm | None, job: Job, warning: int) -> None:
        self._job = job
        self._path = os.pathsep.join(filter(None, [_SYSTEM_PATH, os.environ.get("PATH")]))
        self._slurm = slurm if shutil.which("enroot", path=self._path) else None
        # SIGTERM must still end our step, also where it is the warning.
        self._warning = signal.Signals(warning).name.replace("SIGTERM", "")
        # The second form is that of container_scope=job. Any other name is one that the user chose.
        self._pattern = "|".join(rf"pyxis_({one}_)?{one}\.[0-9]+" for one in self._job.ids)

    def before_start(self) -> None:
        """Remove what earlier attempts left."""
        if self._job.restarts:
            deadline = time.time() + (self._job.deadline - time.time()) / 2
            self._remove(self._pattern, lambda: time.time() < deadline, everywhere=True)

    def wait(self, in_time: Callable[[], bool], everywhere: bool) -> bool:
        """Let pyxis finish what it is removing or saving. Returns whether there was anything."""
        return "busy" in self._run(_WAIT, self._pattern, in_time, everywhere, _LOOKS_BETWEEN)

    def after_stop(self, in_time: Callable[[], bool], everywhere: bool) -> None:
        """Let pyxis deal with the steps that have just been ended, and finish what it was not allowed to."""
        lines = self._run(_WAIT, self._pattern, in_time, everywhere, _LOOKS_AFTER_KILL)
        # Only once all nodes have answered: where they share enroot's data, each finds the others' containers.
        if "failed" not in lines and (left := _names(lines, "found") - _names(lines, "live")):
            self._remove("|".join(map(re.escape, left)), in_time, everywhere)

    def _remove(self, pattern: str, in_time: Callable[[], bool], everywhere: bool) -> None:
        if removed := _names(self._run(_REMOVE, pattern, in_time, everywhere), "removed"):
            log.say(f"removed what pyxis left of this job's containers: {', '.join(sorted(removed))}")

    def _run(self, body: str, pattern: str, in_time: Callable[[], bool], everywhere: bool, looks: int = 0) -> list[str]:
        """The script's lines, and "failed" if it did not end well on all the nodes."""
        if self._slurm is None or not in_time():
            return []
        # With -p, bash takes no functions, options or start-up file from the user's environment.
        argv = ["/bin/bash", "-pc", _HEAD + body, "bridge-agent", self._path, pattern, self._warning, str(looks)]
        deadline, output = time.monotonic() + _LONGEST_SECONDS, b""
        try:
            child = self._slurm.start_on_nodes(argv, self._job, everywhere)
            output, problem = _follow(child, lambda: time.monotonic() < deadline and in_time())
        except OSError as error:
            problem = str(error)
        if problem:
            log.say(
                f"warning: pyxis may leave a container of this job behind ({problem}); "
                'if a step fails with "File already exists", `enroot remove` the container on that node'
            )
        return os.fsdecode(output).splitlines() + ["failed"] * bool(problem)


def _follow(child: subprocess.Popen[bytes], in_time: Callable[[], bool]) -> tuple[bytes, str]:
    """Its output, and what went wrong."""
    output, said = b"", False
    with child:
        while in_time():
            try:
                output, errors = child.communicate(timeout=0.1)
            except subprocess.TimeoutExpired as partial:
                output = partial.output or b""
                if not said and (said := b"busy" in output.splitlines()):
                    log.say("waiting for pyxis, which is removing or saving this job's container")
            else:
                detail = " ".join(os.fsdecode(errors).split())[:500] or f"status {child.returncode}"
                return output, detail if child.returncode else ""
        # An srun that is killed takes its step with it.
        child.kill()
    return output, "there is no more time to wait"


def _names(lines: list[str], word: str) -> set[str]:
    return {line.removeprefix(f"{word} ") for line in lines if line.startswith(f"{word} ")}
