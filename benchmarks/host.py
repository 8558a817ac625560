"""Figures of the agent and its commands, as installed from the wheel."""

import contextlib
import json
import random
import re
import signal
import statistics
import time
from pathlib import Path

from benchmarks.figure import Figure
from host_agent import ledger
from host_agent.ledger import places
from host_agent.runtime.batch_script import examine
from host_agent.settings import Settings
from tests.rig import tools
from tests.rig.agent import Agent, records, run


def seconds(times, *argv, **options):
    """The median time of a command that must succeed."""
    taken = []
    for _ in range(times):
        began = time.perf_counter()
        run(*argv, **options).check_returncode()
        taken.append(time.perf_counter() - began)
    return statistics.median(taken)


def stop_latency(folder):
    """The warning goes to the agent, so the loop has to learn of it by asking."""
    draw, count = random.Random(0), 20
    loop = ("python", tools.CHECKOUT / "tests/workloads/count.py", f"--attempts={count + 1}")
    with contextlib.closing(Agent(folder, command=loop)) as agent:
        for attempt in range(1, count + 1):
            agent.wait_for("counting", attempt)
            time.sleep(1.5 * draw.random())
            agent.process.send_signal(signal.SIGUSR1)
        agent.wait()
    saves = map(float, re.findall(r"last step at ([\d.]+)", agent.log))
    worst = max(save - ledger.seconds(stop) for save, stop in zip(saves, agent.records("stop")))
    name = f"A stop falls due, to the start of the save; worst of {count}"
    yield Figure(name, f"{worst:.2f} s", "one step: 0.05 s", "one step + 2 s", worst <= 2.05)


def command(folder):
    programs = tools.host_venv() / "bin"
    with contextlib.closing(Agent(folder, "--no-hooks")) as agent:
        ours = 1000 * seconds(20, programs / "bridge-requeue", "--checkpoint", folder, env=agent.environ)
    bare = 1000 * seconds(20, programs / "python", "-c", "")
    yield Figure(
        "`bridge-requeue`, whole process", f"{ours:.0f} ms", f"bare Python: {bare:.0f} ms", "250 ms", ours <= 250
    )


def long_ledger(folder):
    agent = tools.host_venv() / "bin/bridge-agent"
    commands = {
        "Agent start": ("rehearse", "--stop-after=never", "--run-id=long", "--", "true"),
        "`history`": ("history", "long"),
    }
    for attempts in (250, 1000):
        _write_ledger(folder / str(attempts), attempts)
    for name, words in commands.items():
        short, long = (seconds(3, agent, *words, cwd=folder / str(attempts)) for attempts in (250, 1000))
        name += ", 1,000 attempts of 100 checkpoints"
        yield Figure(name, f"{long:.2f} s", f"250 attempts: {short:.2f} s", "2 s; linear", long <= min(2, 4 * short))


def many_runs(folder):
    agent, state = tools.host_venv() / "bin/bridge-agent", folder / places.DEFAULT_STATE_DIR
    run("bridge-agent", "rehearse", "--stop-after=never", "--run-id=first", "--", "true", cwd=folder)
    [job] = {record["job"] for record in records(folder, "start")}
    files = {str(path): path.read_text() for path in (*state.glob("runs/*/*.jsonl"), *state.glob("jobs/*/*"))}
    for number in range(10_000):
        for name, text in files.items():
            path = Path(name.replace(job, str(number)).replace("/first/", f"/run{number}/"))
            path.parent.mkdir()
            path.write_text(text.replace(job, str(number)).replace('"first"', f'"run{number}"'))
    by_job, by_run = (seconds(5, agent, "history", name, cwd=folder) for name in ("5000", "run5000"))
    yield Figure(
        "`history JOB`, 10,000 runs", f"{by_job:.2f} s", f"`history RUN`: {by_run:.2f} s", "0.3 s", by_job <= 0.3
    )


def batch_script(_):
    def read(lines):
        began = time.perf_counter()
        examine("".join(f"srun python t.py {number}\n" for number in range(lines)), (), Settings())
        return time.perf_counter() - began

    short, long = (statistics.median(read(lines) for _ in range(5)) for lines in (1250, 5000))
    name = "Reading a batch script of 5,000 srun lines"
    yield Figure(name, f"{long:.2f} s", f"1,250 lines: {short:.2f} s", "0.5 s; linear", long <= min(0.5, 6 * short))


def _write_ledger(folder, attempts):
    """Copies of the records of a real attempt."""
    folder.mkdir()
    script = "bridge-requeue record --checkpoint . --step 1 --note $(printf %0100d 0); exit 3"
    run("bridge-agent", "rehearse", "--stop-after=never", "--run-id=long", "--", "bash", "-c", script, cwd=folder)
    runs = places.run_folder(folder / places.DEFAULT_STATE_DIR, "long")
    originals = records(folder)
    for attempt in range(1, attempts + 1):
        steps = range(100 * attempt, 100 * attempt + 100)
        lines = []
        for record in originals:
            copies = [{"step": n, "path": f"{folder}/{n}.ckpt"} for n in steps] if "path" in record else [{}]
            lines += [json.dumps({**record, **changes}) + "\n" for changes in copies]
        (runs / f"attempt-{attempt:04}.jsonl").write_text("".join(lines))
