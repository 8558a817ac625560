"""What srun's lines in the job's log tell, and its exit status does not."""

from __future__ import annotations

import re
import signal

from host_agent.core.job import Script

_NOT_STARTED = (
    r"srun: (?:unrecognized option|fatal:).*"
    r"|srun: error: (?:Unable to create|Unable to allocate|Task launch|Invalid |Application launch).*"
    # These begin differently in each version.
    r"|.{0,80}\berror: (?:execve|pyxis: |spank: ).*|.*\bsrun: command not found"
)


def first_failure(job_id: str, output: str) -> int | None:
    """The status of the task whose end made srun end the job's last step.

    Only srun's output tells: its exit status is the highest of all tasks', and Slurm ends the others with SIGTERM.
    """
    before = re.split(rf"Terminating StepId={job_id}\b", output)[:-1]
    how = "".join(re.findall(r"srun: error: .*: tasks? .*: (.*)", before[-1])[-1:]) if before else ""
    if exited := re.fullmatch(r"Exited with exit code (\d+)", how):
        return int(exited[1])
    how = how.removesuffix(" (core dumped)")
    return next((128 + number for number in signal.Signals if signal.strsignal(number) == how), None)


def dead_node(output: str) -> str:
    found = re.search(r"(?:Task launch for \S+ failed on node|Node failure on) ([\w.-]+)", output)
    return found[1] if found else ""


def dropped_error(script: Script, output: str) -> str:
    """srun's last complaint, where the script is one that would not notice.

    A script without `set -e` may mean to go on after a step that failed, but hardly after one that never began.
    """
    pattern = rf"{_NOT_STARTED}|srun: error: .*" if script.pipes_away else _NOT_STARTED
    found = re.findall(rf"^(?:{pattern})$", output, re.MULTILINE) if script.drops_statuses else []
    return "".join(found[-1:])[:200]
