"""Prints each system's goodput. It fails if we needed a person, or ended with other weights than an undisturbed run."""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.goodput.night import Night, schedule
from benchmarks.goodput.systems import OURS, SCRIPTS

parser = argparse.ArgumentParser(prog="python -m benchmarks.goodput", description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument("--lanes", type=int, default=6, help="clusters at a time")
options = parser.parse_args()
logs = Path(tempfile.mkdtemp(prefix="requeue-goodput-"))
print(f"The jobs' logs will be in {logs}", file=sys.stderr)


def run(system, seed):
    result = Night(system, schedule(seed)).run(logs / f"{list(SCRIPTS).index(system)}-{seed}")
    print(seed, system, result, file=sys.stderr, flush=True)
    return result


def undisturbed(seed):
    plan = {**schedule(seed), "faults": {}, "step_seconds": 0}
    return Night("Lightning, retry loop", plan).run(logs / f"undisturbed-{seed}").weights


expected = [undisturbed(seed) for seed in options.seeds]
with ThreadPoolExecutor(options.lanes) as lanes:
    started = {system: [lanes.submit(run, system, seed) for seed in options.seeds] for system in SCRIPTS}
results = {system: [future.result() for future in futures] for system, futures in started.items()}

print("| System | Goodput | Lost in each night | Of all that, steps done again | Needed a person | Same weights |")
print("|---|---|---|---|---|---|")
for system, nights in results.items():
    cells = (
        f"{sum(one.kept for one in nights) / sum(one.allocated for one in nights):.0%}",
        ", ".join(f"{one.lost:.0f}" for one in nights) + " s",
        f"{sum(one.repeated for one in nights):.0f} s",
        ", ".join(f"after the {fault}" for one in nights for fault in one.rescues) or "never",
        f"{sum(one.weights == weights for one, weights in zip(nights, expected))} of {len(nights)}",
    )
    print("|", " | ".join((system, *cells)), "|")
lost = {system: sum(one.lost for one in nights) for system, nights in results.items()}
ours = lost.pop(OURS)
print("\nOur lost time as a share of each peer's; the target is 0.5.")
for system, theirs in lost.items():
    print(f"{system}: {ours / theirs:.2f}")
sys.exit(any(one.rescues or one.weights != weights for one, weights in zip(results[OURS], expected)))
