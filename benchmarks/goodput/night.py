"""One system's way through one schedule, on a cluster and a disk of its own."""

import contextlib
import json
import random
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.goodput import losses
from benchmarks.throttle import Throttle, lead_checkpoints_to
from tests.rig import tools
from tests.rig.agent import records
from tests.rig.cluster import Cluster
from tests.rig.wait import until

STEP_SECONDS, LIMIT_MINUTES = 0.2, 4
MEGABYTES, MEGABYTES_PER_SECOND = 100, 50
FAULTS = ("crash", "kill", "hang", "node loss", "preemption")
_MOST_RESCUES = 5
_WORKLOADS = ("night_fit.py", "night_async.py", "night_plan.py", "tables.py", "tiny.py")


class Result(NamedTuple):
    losses: losses.Losses
    # The fault before each time that a person was needed.
    rescues: list[str]
    # A digest, or "" where training did not end.
    weights: str
    # A peer's own saves: how long each held training up, and how long it took in all.
    saves: list[tuple[float, float]]


def schedule(seed, seconds):
    """Faults by step. Those that leave the allocation standing come in a row, so that its time limit is reached too."""
    draw, steps = random.Random(seed), round(seconds / STEP_SECONDS)
    blocks = draw.sample([draw.sample(FAULTS[:3], 3), FAULTS[3:4], FAULTS[4:]], 3)
    order, gap = [fault for block in blocks for fault in block], steps / (len(FAULTS) + 1)
    return {
        "steps": steps,
        "faults": {int(gap * (at + draw.uniform(-0.2, 0.2))): one for at, one in enumerate(order, 1)},
    }


class Night:
    def __init__(self, system, plan, env=None, requeue_wait=None):
        """`requeue_wait` is Slurm's `cred_expire`."""
        self.script, self.ahead = system.script, dict(plan["faults"])
        self.plan = {"step_seconds": STEP_SECONDS, "megabytes": MEGABYTES, **plan}
        self.env = {"PYTHON": tools.VENV / "bin/python", **(env or {})}
        self.cluster = Cluster(conf={"KillWait": 30}, cred_expire=requeue_wait)
        self.queued, self.struck, self.rescues = [], [], []

    def run(self, logs):
        with Throttle() as throttle, contextlib.ExitStack() as stack:
            # Before the nodes boot, so that they have it.
            disk = throttle.disk_in_memory("1G", MEGABYTES_PER_SECOND * 10**6)
            self.folder = stack.enter_context(self.cluster).folder()
            lead_checkpoints_to(disk, self.cluster, self.folder)
            for name in _WORKLOADS:
                shutil.copy(tools.CHECKOUT / "benchmarks/workloads" / name, self.folder)
            (self.folder / "plan.json").write_text(json.dumps({**self.plan, "disk": str(disk)}))
            try:
                began = time.time()
                while not self._follow_a_job() and len(self.rescues) < _MOST_RESCUES:
                    self.rescues.append(self.struck[-1][1] if self.struck else "start")
                ended, paths = time.time(), [Path(one["path"]) for one in records(self.folder, "checkpoint")]
                assert all(one.resolve().is_relative_to(disk) for one in paths), "our saves have dodged the throttle"
                return self._result(began, ended)
            finally:
                shutil.copytree(self.folder, logs, symlinks=True)

    def _follow_a_job(self):
        """Whether it came to the end of training. If not, a person submits it again at once."""
        options = "-N2", "--ntasks-per-node=1", "-plow", f"--time={LIMIT_MINUTES}", "--open-mode=append"
        job, looked_at = self.cluster.submit(self.script, *options, env=self.env, cwd=self.folder), time.time()
        while state := self.cluster.run("squeue", "-h", "-j", job.id, "-o", "%t").stdout.strip():
            now = time.time()
            self.queued += [(looked_at, now)] * (state not in ("R", "CG"))
            looked_at, notes = now, self._notes()
            if notes and self.ahead and (notes[-1][1] or 0) >= min(self.ahead) and state == "R":
                self._strike(self.ahead.pop(min(self.ahead)))
            time.sleep(0.5)
        return (self.folder / "result").exists()

    def _strike(self, fault):
        """The script itself brings about the others."""
        self.struck.append((time.time(), fault))
        if fault == "preemption":
            self.cluster.preempt()
        elif fault == "node loss":
            self.cluster.fail_node("node2")
            self.cluster.revive_node("node2")

    def _lines(self, name):
        path = self.folder / name
        return [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def _notes(self):
        return [(float(at), int(step) if step.isdigit() else None) for at, step in self._lines("steps")]

    def _result(self, began, ended):
        until(lambda: not self.cluster.processes(), 60, "the job's processes to end")
        spent, result = losses.account(self._notes(), self.queued, self.struck, began, ended), self.folder / "result"
        saves = [(float(stall), float(write)) for stall, write in self._lines("saves")]
        return Result(spent, self.rescues, result.read_text() if result.exists() else "", saves)
