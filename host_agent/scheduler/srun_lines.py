"""What srun's lines in the job's log tell, and its exit status does not."""

from __future__ import annotations

import re
import signal
from typing import NamedTuple

from host_agent.core.job import BatchScript

OUT_OF_MEMORY = -1
_NOT_STARTED = (
    r"srun: (?:unrecognized option|fatal:).*"
    r"|srun: error: (?:Unable to create|Unable to allocate|Task launch|Invalid |Application launch).*"
    # These begin differently in each version.
    r"|.{0,80}\berror: (?:execve|pyxis: |spank: ).*|.*\bsrun: command not found"
)


class Ended(NamedTuple):
    """A process, as its launcher tells it. The status is as a shell gives it."""

    status: int
    rank: int | None = None
    node: str = ""


def first_failure(job_id: str, output: str) -> int | None:
    """The status of the task whose end made srun end the job's last step.

    Only srun's output tells: its exit status is the highest of all tasks', and Slurm ends the others with SIGTERM.
    """
    before = re.split(rf"Terminating StepId={job_id}\b", output)[:-1]
    return _status("".join(re.findall(r"srun: error: .*: tasks? .*: (.*)", before[-1])[-1:])) if before else None


def ended_tasks(output: str) -> list[Ended]:
    """Those that had ended when srun ended the last step; the rest are its own doing."""
    parts = re.split(r"Terminating StepId=", output)
    found = []
    for node, task, how in re.findall(r"srun: error: ([\w.-]+): tasks? (\d+)\S*: (.*)", parts[-2:][0]):
        status = OUT_OF_MEMORY if how.startswith("Out Of Memory") else _status(how)
        found += [Ended(status, int(task), node)] if status else []
    # Before those lie the last words of the step before.
    return found[-1:] if parts[2:] else found


def was_cancelled(output: str) -> bool:
    """`scancel JOB.STEP` kills the tasks. When srun ends a step after an error, it says so first."""
    return bool(re.search(r"\*\*\* STEP \S+ ON \S+ CANCELLED", output)) and "Terminating StepId=" not in output


def _status(how: str) -> int | None:
    if exited := re.fullmatch(r"Exited with exit code (\d+)", how):
        return int(exited[1])
    how = how.removesuffix(" (core dumped)")
    return next((128 + number for number in signal.Signals if signal.strsignal(number) == how), None)


def dead_node(output: str) -> str:
    found = re.search(r"(?:Task launch for \S+ failed on node|Node failure on) ([\w.-]+)", output)
    return found[1] if found else ""


def dropped_error(script: BatchScript, output: str) -> str:
    """srun's last complaint, where the script is one that would not notice.

    A script without `set -e` may mean to go on after a step that failed, but hardly after one that never began.
    """
    pattern = rf"{_NOT_STARTED}|srun: error: .*" if script.pipes_away else _NOT_STARTED
    found = re.findall(rf"^(?:{pattern})$", output, re.MULTILINE) if script.drops_statuses else []
    return "".join(found[-1:])[:200]
