"""What the client costs the training.

The target for a step is 1 % of one of 10 ms. With the callback off, two stock fits show the noise, which can exceed the
standard error. Accelerate fetches a batch ahead, so with no workers each step also reads the generators from before
that fetch. In the search, saves and calls count twice, since the clock that paces them also runs during the stock
turns.
"""

import json
import math
import statistics
import sys

from benchmarks.figure import Figure
from tests.rig import tools
from tests.rig.agent import OFFLINE, run

# 1 % of a step of 10 ms.
STEP_MICROSECONDS = 100


def result(folder, script, *arguments, env=None):
    """What a workload prints last, under a real agent."""
    command = (sys.executable, tools.CHECKOUT / "benchmarks/workloads" / script, *arguments)
    done = run(
        *OFFLINE, "bridge-agent", "rehearse", "--stop-after=never", "--finish", "--", *command, cwd=folder, env=env
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def step_overhead(folder):
    for ranks in (1, 2):
        (added, error, step), (control, control_error, _) = (_added(folder, ranks, on) for on in ("on", "off"))
        beside = f"stock step: {step:.0f} µs; callback off: {control:.1f} ± {control_error:.1f} µs"
        name = f"Time added to a step, {ranks} rank{'s' * (ranks > 1)}"
        yield Figure(
            name, f"{added:.1f} ± {error:.1f} µs", beside, f"{STEP_MICROSECONDS} µs", added <= STEP_MICROSECONDS
        )


def _added(folder, ranks, callback):
    """The mean, its standard error, and the stock step."""
    ours, stock, thread_share = result(folder, "steps.py", ranks, callback)
    added, step = [one - other for one, other in zip(ours, stock)], statistics.mean(stock)
    return statistics.mean(added) + thread_share * step, statistics.stdev(added) / math.sqrt(len(added)), step


def own_loop(folder):
    extras = {"PYTHONPATH": str(tools.EXTRAS)}

    def added(kind):
        """Microseconds, with the standard error; the same with no agent; and the stock time."""
        turns = [[1e6 * seconds for seconds in turn] for turn in result(folder, "own_loop.py", kind, env=extras)]
        ours, idle = ([turn[at] - turn[2] for turn in turns] for at in (0, 1))
        error = statistics.stdev(ours) / math.sqrt(len(ours))
        return statistics.mean(ours), error, statistics.mean(idle), statistics.mean(turn[2] for turn in turns)

    epoch = added("epochs")[0] / 1000
    for kind, name in (("plain", "`Resumable`"), ("accelerate", "`Resumable`, with Accelerate's loader")):
        ours, error, idle, step = added(kind)
        beside = f"stock step: {step:.0f} µs; no agent: {idle:.1f} µs" + f"; an epoch: {epoch:.1f} ms" * (
            kind == "plain"
        )
        measured, target = f"{ours:.1f} ± {error:.1f} µs", f"{STEP_MICROSECONDS} µs"
        yield Figure(f"Time added to a step by {name}", measured, beside, target, ours <= STEP_MICROSECONDS)


def calls(folder):
    one, many = (result(folder, "calls.py", ranks) for ranks in (1, 16))
    # The last call may fall on either side of the end.
    yield Figure("Calls to the agent in 20 s, 16 ranks", str(many), f"1 rank: {one}", "the same", abs(many - one) <= 1)


def deep_resume(folder):
    ours, stock = result(folder, "resume.py")
    name = "Trained samples loaded on a resume at 4,000 of 10,000"
    yield Figure(name, str(ours), f"stock: {stock}", "0", not ours)


def workers(folder):
    (share, error, batch), (small, _, small_batch) = (_slowed(folder, side) for side in (224, 32))
    beside = f"stock: {batch:.1f} ms a batch; at {small_batch:.1f} ms a batch: {small:.1f} %"
    yield Figure("Time added to a loader with workers", f"{share:.1f} ± {error:.1f} %", beside, "2 %", share <= 2)


def _slowed(folder, side):
    """In per cent, with its standard error; and the stock batch in milliseconds."""
    # Whether glibc gives each batch's memory back depends on the heap's layout, which differs between two workers.
    malloc = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
    turns = result(folder, "workers.py", side, env=malloc)
    added, stock = [ours - stock for ours, stock in turns], statistics.mean(stock for _, stock in turns)
    error = statistics.stdev(added) / math.sqrt(len(added))
    return 100 * statistics.mean(added) / stock, 100 * error / stock, 1000 * stock


def places(folder):
    resumes, whole = result(folder, "places.py")
    early, late = (statistics.median(took for at, took in resumes if (at > 2000) == is_late) for is_late in (0, 1))
    name, beside = "A resume late in an epoch of 4,000 batches", f"early: {early:.2f} s; loading all: {whole:.1f} s"
    yield Figure(name, f"{late:.2f} s", beside, "early + 0.1 s", late <= early + 0.1)


def search(folder):
    fits, steps, ours, stock = result(folder, "search.py")
    added, fit, name = 1000 * (ours - stock) / fits, 1000 * stock / fits, f"A search of {fits:,} short fits"
    allowed = 0.05 * fit + steps * STEP_MICROSECONDS / 1000
    measured, target = (
        f"{added:.1f} ms ({added / fit:.1%})",
        f"5 %, and {STEP_MICROSECONDS} µs a step: {allowed:.1f} ms",
    )
    yield Figure(f"{name}: time added to each", measured, f"stock: {fit:.0f} ms a fit", target, added <= allowed)
    kept = list(folder.rglob("*.ckpt"))
    megabytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 2**20
    yield Figure(f"{name}: on disk", f"{megabytes:.0f} MiB", f"{len(kept)} checkpoints", "1 GiB", megabytes <= 1024)


def predictions(folder):
    stock, ours, long_stock, long_ours = map(statistics.median, result(folder, "predictions.py"))
    batch = (long_stock - stock) * 1000
    added = (long_ours - ours) * 1000 - batch
    yield Figure(
        "Time added to a `predict()`", f"{1000 * (ours - stock):.0f} ms", f"stock: {1000 * stock:.0f} ms", "none", True
    )
    yield Figure(
        "Time added to a batch of it",
        f"{added:.0f} µs",
        f"stock: {batch:.0f} µs",
        f"{STEP_MICROSECONDS} µs",
        added <= STEP_MICROSECONDS,
    )
