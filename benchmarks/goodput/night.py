"""One system's way through one schedule, on a cluster of its own."""

import json
import random
import shutil
import statistics
import time
from typing import NamedTuple

from benchmarks.goodput.systems import HANG_SECONDS, SAVE_SECONDS, SCRIPTS
from tests.rig import tools
from tests.rig.cluster import Cluster
from tests.rig.wait import until

STEP_SECONDS, LIMIT_MINUTES = 0.25, 5
# After so long without a step, or as soon as the job has left the queue, a person submits it again.
PATIENCE_SECONDS = 120
_MOST_RESCUES = 5


class Result(NamedTuple):
    allocated: float
    kept: float
    repeated: float
    attempts: int
    # The fault before each time that a person was needed.
    rescues: list[str]
    weights: str

    @property
    def lost(self):
        return self.allocated - self.kept


def schedule(seed):
    """Faults by step. Those that leave the allocation standing come in a row, so that its time limit is reached too."""
    draw = random.Random(seed)
    blocks = draw.sample([draw.sample(["crash", "kill", "hang"], 3), ["node loss"], ["preemption"]], 3)
    step, faults = 0, {}
    for fault in (fault for block in blocks for fault in block):
        step += int(draw.uniform(50, 80) / STEP_SECONDS)
        faults[step] = fault
    times = {"step_seconds": STEP_SECONDS, "save_seconds": SAVE_SECONDS, "hang_seconds": HANG_SECONDS}
    return {"faults": faults, "steps": step + int(65 / STEP_SECONDS), **times}


class Night:
    def __init__(self, system, plan):
        self.script, self.plan, self.ahead = SCRIPTS[system], plan, dict(plan["faults"])
        self.cluster, self.jobs, self.rescues = Cluster(conf={"KillWait": 30}), [], []
        self.allocated, self.last_fault = 0.0, "none"

    def run(self, logs):
        with self.cluster:
            self.folder = self.cluster.folder()
            shutil.copy(tools.CHECKOUT / "benchmarks/workloads/night.py", self.folder)
            (self.folder / "plan.json").write_text(json.dumps(self.plan))
            try:
                while not self._follow_a_job() and len(self.rescues) < _MOST_RESCUES:
                    self.rescues.append(self.last_fault)
                return self._result()
            finally:
                shutil.copytree(self.folder, logs, ignore=shutil.ignore_patterns(".requeue-bridge", "*.ckpt"))

    def _follow_a_job(self):
        """Whether it came to the end of training."""
        options = "-N2", "--ntasks-per-node=1", "-plow", f"--time={LIMIT_MINUTES}", "--open-mode=append"
        job = self.cluster.submit(self.script, *options, env={"PYTHON": tools.VENV / "bin/python"}, cwd=self.folder)
        self.jobs.append(job)
        looked_at = moved_at = time.time()
        while state := self.cluster.run("squeue", "-h", "-j", job.id, "-o", "%t").stdout.strip():
            now, steps = time.time(), self._steps()
            self.allocated += (now - looked_at) * (state in ("R", "CG"))
            looked_at, moved_at = now, max(moved_at, steps[-1][1] if steps else 0)
            if now - moved_at > PATIENCE_SECONDS:
                job.cancel()
            elif steps and self.ahead and steps[-1][0] >= min(self.ahead) and state == "R":
                self._strike(self.ahead.pop(min(self.ahead)))
            time.sleep(0.25)
        return (self.folder / "result").exists()

    def _strike(self, fault):
        """The script itself brings about the others."""
        self.last_fault = fault
        if fault == "preemption":
            self.cluster.preempt()
        elif fault == "node loss":
            self.cluster.fail_node("node2")
            self.cluster.revive_node("node2")

    def _steps(self):
        path = self.folder / "steps"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(int(step), float(at)) for step, at in map(str.split, lines)]

    def _result(self):
        until(lambda: not self.cluster.processes(), 60, "the job's processes to end")
        steps, result = self._steps(), self.folder / "result"
        seconds = statistics.median(b[1] - a[1] for a, b in zip(steps, steps[1:]) if b[0] == a[0] + 1)
        kept = len({step for step, _ in steps})
        attempts = sum(1 + int(job.record()["Restarts"]) for job in self.jobs)
        weights = result.read_text() if result.exists() else ""
        return Result(self.allocated, kept * seconds, (len(steps) - kept) * seconds, attempts, self.rescues, weights)
