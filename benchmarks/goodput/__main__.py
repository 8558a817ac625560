"""Prints each system's goodput. It fails if we needed a person, or ended with other weights than an undisturbed run.

The targets: to lose no more than the best peer, and at most half as much as any that saves only between steps.
"""

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import costs
from benchmarks.goodput.losses import USES
from benchmarks.goodput.night import FAULTS, Night, schedule
from benchmarks.goodput.systems import BY_KEY, OURS, SYSTEMS, best_settings

TIMED_SAVES = 5

parser = argparse.ArgumentParser(prog="python -m benchmarks.goodput", description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
parser.add_argument("--systems", nargs="+", choices=BY_KEY, default=[*BY_KEY])
parser.add_argument("--seconds", type=float, default=300, help="of training in a night")
parser.add_argument("--requeue-wait", type=int, metavar="SECONDS", help="Slurm's cred_expire, in place of its default")
parser.add_argument("--lanes", type=int, default=10, help="clusters at a time")
parser.add_argument("--stagger", type=float, default=20, help="seconds between the starts of two nights")
parser.add_argument("--costs", type=Path, default=costs.PATH, help="where to keep our costs, for the simulated week")
options = parser.parse_args()
systems = {name: system for name, system in SYSTEMS.items() if system.key in options.systems}
mtbf = options.seconds / len(FAULTS)
logs = Path(tempfile.mkdtemp(prefix="requeue-goodput-"))
print(f"The jobs' logs will be in {logs}", file=sys.stderr)


def undisturbed(key):
    """It gives the weights to end with, and times the saves. After those, its steps do not sleep."""
    plan = {**schedule(0, options.seconds), "faults": {}, "period": 3, "hang_seconds": 120, "most_saves": TIMED_SAVES}
    result = Night(BY_KEY[key], plan).run(logs / f"undisturbed-{key}")
    return result.weights, *map(statistics.median, zip(*result.saves))


def run(system, seed, not_before):
    time.sleep(max(0.0, not_before - time.time()))
    plan, is_ours = schedule(seed, options.seconds), system is SYSTEMS[OURS]
    told = ({}, {"REQUEUE_BRIDGE_MTBF": f"{mtbf:.0f}s"}) if is_ours else (settings[system.key], {})
    result = Night(system, {**plan, **told[0]}, told[1], options.requeue_wait).run(logs / f"{system.key}-{seed}")
    print(seed, system.key, result._replace(saves=len(result.saves)), file=sys.stderr, flush=True)
    return result


def cpu_pressure():
    """The seconds in which some process has waited for a core, and the time."""
    return int(Path("/proc/pressure/cpu").read_text().split()[4].removeprefix("total=")) / 1e6, time.time()


def table(heads, rows):
    for cells in (heads, ["---"] * len(heads), *rows):
        print("|", " | ".join(cells), "|")
    print()


def mean(nights, seconds):
    return statistics.mean(seconds(night.losses) for night in nights)


def keep_our_costs(nights):
    breaks = [one for night in nights for one in night.losses.breaks]
    seconds = {"start-up": statistics.median(one.start_up for one in breaks if one.start_up)}
    for cause in (*FAULTS, "time limit"):
        if found := [one for one in breaks if one.cause == cause]:
            seconds[f"{cause}: stopping"] = statistics.mean(one.stopping for one in found)
            seconds[f"{cause}: queue"] = statistics.mean(one.queue for one in found)
    costs.write("faults", seconds, options.costs)


expected = {key: undisturbed(key) for key in sorted({system.like for system in systems.values()})}
settings = {one.key: best_settings(one.key, mtbf, *expected[one.like][1:]) for one in systems.values()}
before = cpu_pressure()
with ThreadPoolExecutor(options.lanes) as lanes:
    # The peers' nights take longest, so they go first.
    nights = [(name, seed) for name in reversed(systems) for seed in options.seeds]
    started = {
        (name, seed): lanes.submit(run, systems[name], seed, time.time() + at * options.stagger)
        for at, (name, seed) in enumerate(nights)
    }
results = {name: [started[name, seed].result() for seed in options.seeds] for name in systems}
waited, took = (now - then for now, then in zip(cpu_pressure(), before))

same = {name: [one.weights == expected[systems[name].like][0] for one in results[name]] for name in systems}
table(
    (
        "System",
        "Goodput",
        "Period, hang limit",
        "Lost in each night",
        "Needed a person",
        "Weights of an undisturbed run",
    ),
    (
        (
            name,
            f"{100 * mean(nights, lambda one: one.kept) / mean(nights, lambda one: one.total):.0f} %",
            "its defaults"
            if name == OURS
            else ", ".join(f"{one:.0f} s" for one in settings[systems[name].key].values()),
            ", ".join(f"{one.losses.lost:.0f}" for one in nights) + " s",
            ", ".join(f"after the {fault}" for one in nights for fault in one.rescues) or "never",
            f"{sum(same[name])} of {len(nights)}",
        )
        for name, nights in results.items()
    ),
)
table(
    ("Seconds lost in a night", *map(str.capitalize, USES)),
    (
        (name, *(f"{mean(nights, lambda one, use=use: one.by_use()[use]):.0f}" for use in USES))
        for name, nights in results.items()
    ),
)
if ours := results.pop(OURS, None):
    measures = (lambda one: one.lost, lambda one: one.lost - one.by_use()["queue"])
    table(
        ("Our lost time, as a share of that of", "In all", "Without the queue"),
        (
            (name, *(f"{mean(ours, how) / mean(nights, how):.2f}" for how in measures))
            for name, nights in results.items()
        ),
    )
    keep_our_costs(ours)
for key, (_, stall, write) in expected.items():
    print(f"Undisturbed, a save of {key} held training up for {stall:.2f} s, and took {write:.2f} s.")
print(f"In {waited / took:.0%} of the nights' {took / 60:.0f} minutes, some process was waiting for a core.")
sys.exit(bool(ours) and (any(one.rescues for one in ours) or not all(same[OURS])))
