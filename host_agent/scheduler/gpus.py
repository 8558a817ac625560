"""Asks `nvidia-smi`, on each of the job's nodes, whether the job's own GPUs answer and are free."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Optional

from host_agent.core.events import Complaint
from host_agent.core.job import GPU_CHECK_SECONDS, SMI_SECONDS, Job
from host_agent.scheduler import SchedulerError
from host_agent.scheduler.slurm import Slurm

# By node.
Findings = dict[str, Optional[Complaint]]
# Each line is "NODE KIND TEXT". An nvidia-smi that is stuck in the driver cannot be killed, so nothing waits for it,
# and it holds none of our pipes. Slurm numbers the GPUs in CUDA_VISIBLE_DEVICES as nvidia-smi does; a MIG device has a
# name there that nvidia-smi does not take.
_ASK = r"""
export PATH=$1:/usr/bin:/bin
job=$2 seconds=$3 node=${SLURMD_NODENAME:-$HOSTNAME} SECONDS=0
[[ $CUDA_VISIBLE_DEVICES =~ ^(([0-9]+|GPU-[-0-9a-f]+)(,|$))+$ ]] && type nvidia-smi >/dev/null 2>&1 || exit 0
ask() {
    local line status
    exec 3< <(exec 2>&1; timeout -s KILL $((seconds + 1)) nvidia-smi "${@:2}"; echo "status $?")
    while ((SECONDS < seconds)) && read -r -t $((seconds - SECONDS)) -u 3 line; do
        [[ $line == "status "* ]] && status=${line#* } && break
        [[ $1 == process ]] && grep -qsazxF "SLURM_JOB_ID=$job" "/proc/${line%%,*}/environ" && line="ours, $line"
        echo "$node $1 $line"
    done
    echo "$node $1-status ${status:-none}"
    [[ $status ]] || exit 0
    return $status
}
how=(-i "$CUDA_VISIBLE_DEVICES" --format=csv,noheader,nounits)
if ask gpu --query-gpu=uuid,memory.used,memory.total,compute_mode,mig.mode.current,pstate "${how[@]}"; then
    ask process --query-compute-apps=pid,gpu_uuid,process_name "${how[@]}"
else
    ask list -L
fi
exit 0
"""
# By its manual: a bad argument, no support, no permission, no library, an old library, and a damaged infoROM. And the
# shell's, for a program that cannot be run. None of them says that a GPU is unfit.
_NO_VERDICT = ("2", "3", "4", "12", "13", "14", "126", "127")
# It may say so in place of a value, and exit with 0.
_BROKEN = re.compile("Unable to determine the device handle|GPU is lost|GPU requires reset", re.IGNORECASE)
# The share of a GPU's memory that counts as taken. A display has some too, and is listed as no process.
_TAKEN_BY_A_PROCESS, _TAKEN_BY_NONE = 0.1, 0.5
# The first launch waits no longer for the first look.
_FIRST_LOOK_SECONDS = 5.0
# The driver frees a dead process's memory a little later.
_SETTLING_SECONDS = 2.0


def are_allocated(job: Job) -> bool:
    """Slurm cannot move a part of a heterogeneous job, so its GPUs do not count."""
    return bool(os.environ.get("SLURM_JOB_GPUS")) and len(job.ids) == 1


class Gpus:
    def __init__(self, slurm: Slurm, job: Job) -> None:
        self._slurm, self._job = slurm, job
        # Of the nodes that answered before the present launch.
        self._before: Findings = {}
        self._first_look = threading.Thread(target=self._look_first, daemon=True)

    def take_stock(self) -> None:
        """Before the first launch."""
        self._first_look.start()
        self._first_look.join(_FIRST_LOOK_SECONDS)

    def check(self) -> tuple[Complaint, ...]:
        """After a launch, once nothing is left of it."""
        self._first_look.join(GPU_CHECK_SECONDS)
        began, found = time.monotonic(), self._ask()
        if not all(map(self._is_old, filter(None, found.values()))) and time.monotonic() - began < SMI_SECONDS / 2:
            time.sleep(_SETTLING_SECONDS)
            found = self._ask()
        complaints = tuple(dataclasses.replace(one, is_old=self._is_old(one)) for one in found.values() if one)
        self._before = found
        return complaints

    def _is_old(self, complaint: Complaint) -> bool:
        """Or may be."""
        before = self._before.get(complaint.node, complaint)
        return before is not None and before.is_occupied == complaint.is_occupied

    def _look_first(self) -> None:
        with contextlib.suppress(SchedulerError):
            self._before = self._ask()

    def _ask(self) -> Findings:
        deadline, argv = time.monotonic() + GPU_CHECK_SECONDS, command(self._job.ids[0])
        try:
            steps = {
                gres: self._slurm.start_with_gres(argv, self._job, ",".join(nodes), gres)
                for gres, nodes in allocation(self._slurm.details(self._job.target)).items()
            }
        except OSError as error:
            raise SchedulerError(f"srun did not start: {error}") from None
        found: Findings = {}
        problem = ""
        for gres, step in steps.items():
            output, its_problem = _output(step, deadline)
            found.update(findings(output, are_shared=not gres.startswith("gpu:")))
            problem = problem or its_problem
        if problem and not any(found.values()):
            raise SchedulerError(problem)
        return found


def command(job_id: str, seconds: float = SMI_SECONDS) -> list[str]:
    return ["/bin/bash", "-pc", _ASK, "bridge-agent", os.environ.get("PATH", os.defpath), job_id, f"{seconds:.0f}"]


def allocation(details: str) -> dict[str, list[str]]:
    """The job's nodes, by the `--gres` that gives a step all that the job has there. Left alone, it may get fewer."""
    nodes = defaultdict(list)
    for names, gres in re.findall(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=\d+ GRES=(\S+)", details, re.MULTILINE):
        if parts := re.findall(r"(?:^|,)(gpu|shard|mps)(?::[^:(,]+)?(?::|\(CNT:)(\d+)", gres):
            kind = parts[0][0]
            nodes[f"{kind}:{sum(int(count) for name, count in parts if name == kind)}"].append(names)
    return nodes


def findings(output: str, are_shared: bool = False) -> Findings:
    nodes: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node, kind, text in re.findall(r"^(\S+) (\S+) (.+)$", output, re.MULTILINE):
        nodes[node][kind].append(text)
    return {node: _complaint(node, said, are_shared) for node, said in nodes.items()}


def _complaint(node: str, said: Mapping[str, list[str]], are_shared: bool) -> Complaint | None:
    """An answer that cannot be understood is none."""
    status = "".join(said["gpu-status"])
    if "none" in (status, *said["process-status"]):
        return Complaint(node, "nvidia-smi does not answer")
    # Where Slurm numbers MIG devices, its numbers are not those of GPUs.
    has_failed = status not in ("", "0", *_NO_VERDICT) and not any("MIG" in line for line in said["list"])
    if (broken := [*filter(_BROKEN.search, said["gpu"])]) or has_failed:
        return Complaint(
            node, f"nvidia-smi says: {' '.join(broken or said['gpu'])[:200] or 'nothing'} (status {status})"
        )
    if said["process-status"] != ["0"] or are_shared:
        return None
    taken = (_taken(gpu.split(", "), said["process"]) for gpu in said["gpu"])
    return next((Complaint(node, text, is_occupied=True) for text in taken if text), None)


def _taken(gpu: Sequence[str], processes: Sequence[str]) -> str:
    if len(gpu) != 6 or not (gpu[1].isdecimal() and gpu[2].isdecimal()) or gpu[4] == "Enabled":
        return ""
    uuid, used, total, mode = gpu[:4]
    there = [line.split(", ", 2) for line in processes if f", {uuid}, " in line]
    # What the job has started outside the agent is meant to be there, and so is whatever an MPS server serves.
    if any(pid == "ours" or "nvidia-cuda-mps" in name for pid, _, name in there):
        return ""
    is_locked = bool(there) and mode.startswith("Exclusive")
    if not is_locked and int(used) <= int(total) * (_TAKEN_BY_A_PROCESS if there else _TAKEN_BY_NONE):
        return ""
    who = f"process {there[0][0]} ({there[0][2]})" if there else "no process that nvidia-smi lists"
    return f"{uuid} is not free: {used} of {total} MiB are in use, by {who}"


def _output(step: subprocess.Popen[bytes], deadline: float) -> tuple[str, str]:
    """With what went wrong. A step does not end while nvidia-smi is stuck in it, but has said all by then."""
    try:
        output, errors = step.communicate(timeout=max(0.1, deadline - time.monotonic()))
    except subprocess.TimeoutExpired as late:
        step.terminate()
        threading.Thread(target=step.communicate, daemon=True).start()
        return os.fsdecode(late.output or b""), f"no answer in {GPU_CHECK_SECONDS:.0f}s"
    return os.fsdecode(output), " ".join(os.fsdecode(errors).split())[-200:] * bool(step.returncode)
