"""One run on a cluster of its own, from its submission through its faults to its result."""

import contextlib
import random
import re
import shutil
import time
from pathlib import Path

from benchmarks.campaign import faults
from benchmarks.throttle import Throttle, lead_checkpoints_to
from bridge_client import Checkpoint
from bridge_client._protocol import checkpoints
from host_agent import ledger
from tests.cluster.jobs import nothing_is_left
from tests.rig import tools
from tests.rig.cluster import FLAVORS, Cluster
from tests.rig.wait import until

WORKLOADS = tools.CHECKOUT / "benchmarks/workloads"
# Long enough that most faults hit training, and the rest start-up.
WINDOW_SECONDS = {"ddp": 20, "loop": 3, "resumable": 3}
# So that a background save takes about a second.
BYTES_PER_SECOND = 500_000


class Trial:
    def __init__(self, seed, workload):
        self.seed, self.workload, self.name = seed, workload, f"trial-{seed}"
        self.draw = random.Random(seed)
        self.cluster = Cluster(self.draw.choice(FLAVORS))
        self.partition = self.draw.choice(["low", "low", "grace"])
        self.via = self.draw.choice(["auto", "auto", "follow-up"])
        self.no_kill = self.draw.random() < 0.3
        # Each fault's name, and whether the run went on by itself.
        self.interruptions = []
        self.broken = []
        self.cancelled_at = None
        self.agent_was_killed = False
        # Of the newest checkpoint, when a fault last struck in mid-write.
        self.saved_step = 0

    def run(self, chosen):
        """Returns the run's result."""
        with contextlib.nullcontext() if self.workload == "loop" else Throttle() as throttle, self.cluster:
            self.folder, self.disk = self.cluster.folder(), self.cluster.small_disk("16M")
            if throttle:
                throttle.limit(self.disk, BYTES_PER_SECOND)
                lead_checkpoints_to(self.disk, self.cluster, self.folder)
            shutil.copy(WORKLOADS / f"victim_{self.workload}.py", self.folder / "victim.py")
            shutil.copy(WORKLOADS / "flags.py", self.folder)
            self._submit()
            try:
                for fault in chosen:
                    self._interrupt(fault)
                return self._finish()
            except (TimeoutError, AssertionError, RuntimeError) as error:
                self.broken.append(f"{type(error).__name__}: {error}")
                return None
            finally:
                logs = sorted(self.folder.glob("slurm-*"), key=lambda path: path.stat().st_mtime)
                self.log = "".join(f"--- {path.name}\n{path.read_text()}" for path in logs)

    def agents(self):
        return self._pids(r"\S*python\S* \S*bridge-agent run")

    def ranks(self):
        return self._pids(r"\S*python3 victim.py")

    def _pids(self, pattern):
        return [pid for pid, _, words in self.cluster.processes() if re.match(pattern, words)]

    def _submit(self):
        nodes = 2 if self.workload == "ddp" else 1
        self.job = self.cluster.start(
            f"set -e\nsrun {self.cluster.container('apptainer', 'plain')} python3 victim.py {self.disk}",
            *(f"--nodes={nodes}", "--ntasks-per-node=1", f"--partition={self.partition}", f"--job-name={self.name}"),
            *["--no-kill"] * self.no_kill,
            agent=f"--recover --run-id {self.name} --via {self.via} --max-stalled-attempts 99 --exit-grace 10s",
            env={"REQUEUE_BRIDGE_SAVE_EVERY": "1s", "REQUEUE_BRIDGE_HANG_TIMEOUT": "20s"},
            cwd=self.folder,
        )

    def _queue(self, states="PD,R,CG,CF,RQ,RH,SI"):
        return self.cluster.run("squeue", "-h", "-t", states, "-n", self.name, "-O", "JobID,RestartCnt").stdout.split()

    def _starts(self):
        """How often Slurm has started, or is about to start, the script."""
        layout = "RestartCnt:|,State:|,NodeList:|,Reason:"
        lines = self.cluster.run("squeue", "-h", "-t", "all", "-n", self.name, "-O", layout).stdout.splitlines()
        # The follow-up that the agent only tries out is held, then cancelled. One left held would fail `_finish`.
        return sum(
            1 + int(restarts)
            for restarts, state, nodes, reason in (line.split("|") for line in lines)
            if nodes or (state != "CANCELLED" and reason != "JobHeldUser")
        )

    def _launches(self):
        return sum(one["type"] in ("start", "relaunch") for one in self.job.ledger())

    def _await_launch(self, after):
        """Whether a launch beyond the first `after` has begun; False once the queue is empty."""
        until(lambda: self._launches() > after or not self._queue(), 400, "the next launch")
        self.job = self.cluster.job(self.job.ledger("start")[-1]["job"], self.folder)
        return self._launches() > after

    def _interrupt(self, fault):
        assert self._await_launch(0), "the job never began"
        until(self.agents, 300, "the agent")
        time.sleep(self.draw.uniform(0, WINDOW_SECONDS[self.workload]))
        attempts, launches, starts = len(self.job.ledger("start")), self._launches(), self._starts()
        until(lambda: fault(self), 120, f"a target for {fault.__name__}")
        if fault is faults.scancel:
            until(lambda: not self._queue(), 120, "the cancelled job to end")
            time.sleep(8)  # A revived job would have started by now.
            late = [one for one in self.job.ledger("training") if ledger.seconds(one) > self.cancelled_at + 2]
            self._check(not (late or self._queue()), "a cancelled job was revived")
            went_on = False
        else:
            # A bad node has its tries in the attempt that has just ended.
            tries = len(self.job.ledger("relaunch")) * (fault is faults.bad_node)
            went_on = self._await_launch(launches + tries)
            # After grace, a newer Slurm itself starts the script once more, which must not become an attempt.
            spare = self.partition == "grace" and self.cluster.version != "22.05"
            once = self._starts() <= starts + 1 + spare and len(self.job.ledger("start")) <= attempts + 1
            self._check(once, f"continued twice after {fault.__name__}")
        # A disk that is full from the run's first second is meant to be an error at once.
        refused = fault is faults.full_disk and not (self.job.ledger("training") or self.job.ledger("checkpoint"))
        self._check(went_on or refused or fault not in faults.CONTINUED, f"the job was lost after {fault.__name__}")
        self.interruptions.append((fault.__name__, went_on))
        self._check_checkpoints()
        if went_on and fault in faults.IN_MID_WRITE:
            self._check(self._resumed_at(launches) >= self.saved_step, f"a checkpoint was lost to {fault.__name__}")
        if not went_on:
            launches = self._launches()
            self._submit()
            assert self._await_launch(launches), "the run could not be taken up again"

    def _resumed_at(self, launches):
        """The step at which a launch beyond the first `launches` began to train."""

        def found():
            records = self.job.ledger()
            later = [at for at, one in enumerate(records) if one["type"] in ("start", "relaunch")][launches]
            return [one["step"] for one in records[later:] if one["type"] == "training"]

        return until(found, 300, lambda: f"training to go on\n{self.job.log}")[0]

    def _finish(self):
        (self.folder / "hurry").touch()
        until(lambda: not self._queue(), 600, "the run to finish")
        self._check(self.job.outcomes()[-1:] == ["finished"], "the run did not finish")
        self._check_checkpoints()
        for node in self.cluster.nodes if self.agent_was_killed else []:
            # What a SIGKILL left is swept by the next agent on that node.
            self.cluster.start("true", "-w", node).wait_end()
        self._check(nothing_is_left(self.cluster), "a socket was left")
        text = "".join(path.read_text() for path in self.folder.glob("slurm-*"))
        return set(re.findall(r"^result (\S+)", text, re.MULTILINE))

    def _check_checkpoints(self):
        recorded = {one["path"]: one.get("fingerprint", "") for one in self.job.ledger("checkpoint")}
        for path in map(str, self.disk.rglob("attempt-*.ckpt")):
            problem = checkpoints.damage(Checkpoint(path, fingerprint=recorded.get(path, "")))
            # The running attempt may have pruned it meanwhile.
            self._check(not (problem and Path(path).exists()), f"{path}: {problem}")

    def _check(self, holds, otherwise):
        if not holds:
            self.broken.append(otherwise)
