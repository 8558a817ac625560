"""Figures from the real cluster."""

import os
import re
import shutil
import statistics
import time
from pathlib import Path

from benchmarks.figure import Figure
from host_agent import ledger
from tests.cluster.jobs import behind, status, tell
from tests.rig import tools
from tests.rig.cluster import Cluster
from tests.rig.wait import until


def requeue(_):
    """Ours runs in a container, and stock Lightning, which needs scontrol, on bare metal."""
    script = '"$WORKLOADS/stock.py"'
    with Cluster(cred_expire=None) as cluster:
        ours = _interrupt(cluster.start(f"srun {cluster.container('apptainer', 'plain')} python3 {script}"))
        stock = _interrupt(cluster.submit(f"#!/bin/sh\nsrun {tools.VENV}/bin/python {script}", "--open-mode=append"))
    ratio = ours[0] / stock[0]
    gap = "Last step to next step over a requeue"
    yield Figure(gap, f"{ours[0]:.1f} s ({ratio:.2f})", f"stock: {stock[0]:.1f} s", "0.15 of stock", ratio <= 0.15)
    for at, name in ((1, "Samples trained twice"), (2, "Samples skipped")):
        yield Figure(f"{name}, of 600", str(ours[at]), f"stock: {stock[at]}", "0", not ours[at])


def _interrupt(job):
    job.wait_for("step 280 ")
    job.signal()
    steps = re.findall(r"step \d+ of sample (\d+) at ([\d.]+)", job.wait_for("began at step", timeout=400))
    samples, times = [int(step[0]) for step in steps], [float(step[1]) for step in steps]
    gap = max(later - earlier for earlier, later in zip(times, times[1:]))
    return gap, len(samples) - len(set(samples)), 600 - len(set(samples))


def sweep(_):
    """An array of 1,000 held tasks. One has run, and each other gets a copy of its ledger, with 100 checkpoints."""
    with Cluster() as cluster:
        array = cluster.start('python "$WORKLOADS/week.py"', "--array=0-999%1")
        until(lambda: array.ledger("training"))
        tell(cluster, "stop", array.id)
        state, [start] = array.dir / ".requeue-bridge", array.ledger("start")
        files = {str(path): path.read_text() for path in state.glob("[jr]*/**/*") if path.is_file()}
        for index in range(1000):
            for name, text in files.items():
                if name.endswith(".jsonl"):
                    text = re.sub(r'.*"type": "checkpoint".*\n', lambda line: line[0] * 100, text)
                    # As if each had been requeued since.
                    text = text.replace('"restarts": 0', '"restarts": -1')
                name, text = (
                    one.replace(start["job"], f"{array.id}_{index}").replace(start["run"], f"run{index}")
                    for one in (name.removeprefix(str(state)), text)
                )
                (path := Path(f"{state}{name}")).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
        shutil.rmtree(state / "runs" / start["run"])
        cluster.run("chown", "-R", "alice", state, user="root")
        cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN", user="root")
        counted = behind(
            cluster, **dict.fromkeys(("squeue", "scontrol"), '[ "$1" = --version ] || echo >> ~/calls; real "$@"')
        )
        for command in ("status", "resume", "stop"):
            (calls := cluster.home() / "calls").unlink(missing_ok=True)
            began = time.perf_counter()
            tell(cluster, command, array.id, env=counted)
            took, count = time.perf_counter() - began, len(calls.read_text())
            name = f"`{command} ARRAY`, 1,000 tasks of 100 checkpoints"
            most = 5 if command == "status" else 20
            yield Figure(
                name, f"{took:.1f} s", f"{count} calls to Slurm", f"{most} s; 10 calls", took <= most and count <= 10
            )
        assert [row["attempts"] for row in status(cluster, array.id)] == [1] * 1000


def relaunch(_):
    """The second of two nodes raises, and is later killed."""
    with Cluster() as cluster:
        shutil.copy(tools.CHECKOUT / "benchmarks/workloads/relaunch.py", folder := cluster.folder())
        body = f"srun {cluster.container('apptainer', 'plain')} python3 relaunch.py"
        job = cluster.start(body, "-N2", "--ntasks-per-node=1", agent="--recover", cwd=folder)
        assert job.ending() == ("COMPLETED", 0, 0), job.log
        times = [float(line.split()[1]) for line in (folder / "steps").read_text().splitlines()]
        cold = times[0] - ledger.seconds(job.ledger("start")[0])
    gap = max(later - earlier for earlier, later in zip(times, times[1:]))
    name = "Last step to next step over a crash"
    yield Figure(name, f"{gap:.1f} s", f"cold start: {cold:.1f} s", "cold start + 15 s", gap <= cold + 15)


def agent_costs(_):
    with Cluster() as cluster:

        def start_up(prefix):
            job = cluster.submit(f"#!/bin/bash\ndate +at=%s.%N; exec {prefix} date +at=%s.%N")
            job.wait_end()
            before, after = map(float, re.findall(r"at=([\d.]+)", job.log))
            return after - before

        ours, bare = (statistics.mean(start_up(prefix) for _ in range(5)) for prefix in ("bridge-agent run --", ""))
        yield Figure("Agent: until the command starts", f"{ours:.2f} s", f"bare: {bare:.3f} s", "0.5 s", ours <= 0.5)

        cluster.start('python "$WORKLOADS/count.py"').wait_for("counting")
        [agent] = [pid for pid, _, words in cluster.processes() if "bridge-agent run" in words]
        [script] = [pid for pid, _, words in cluster.processes() if words.startswith("bash ")]
        before, began = (_cpu_seconds(agent), _cpu_seconds(script)), time.monotonic()
        time.sleep(90)
        seconds = time.monotonic() - began
        ours, bare = (100 * (_cpu_seconds(pid) - used) / seconds for pid, used in zip((agent, script), before))
        yield Figure("Agent: idle CPU, with a client", f"{ours:.2f} %", f"bash: {bare:.2f} %", "0.5 %", ours <= 0.5)
        ours, bare = map(_peak_mebibytes, (agent, script))
        yield Figure("Agent: peak memory", f"{ours:.0f} MiB", f"bash: {bare:.0f} MiB", "50 MiB", ours <= 50)


def _cpu_seconds(pid):
    """With the commands that it has run."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def _peak_mebibytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
