"""Runs the campaign, prints its counts, and fails if a promise broke or a run that should go on did not."""

import argparse
import collections
import itertools
import math
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.campaign import faults
from benchmarks.campaign.trial import Trial

FAULTS_IN_A_RUN = 4

parser = argparse.ArgumentParser(prog="python -m benchmarks.campaign", description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--loop", type=int, default=144, help="interruptions of the plain loop")
parser.add_argument("--ddp", type=int, default=80, help="interruptions of Lightning on two nodes")
parser.add_argument("--resumable", type=int, default=20, help="interruptions of a loop under Resumable, in mid-write")
parser.add_argument("--lanes", type=int, nargs=2, default=[5, 3], metavar=("LOOP", "DDP"), help="clusters at a time")
options = parser.parse_args()
logs = Path(tempfile.mkdtemp(prefix="requeue-campaign-"))


def plans(workload, count):
    """Every fault equally often, in a seeded order. The first run has none, and gives the expected result."""
    draw = random.Random(f"{options.seed} {workload}")
    kinds = faults.BY_WORKLOAD[workload]
    chosen = list(itertools.islice(itertools.cycle(draw.sample(kinds, len(kinds))), count))
    draw.shuffle(chosen)
    # Dealt like cards, so that no run gets a second bad node.
    chosen.sort(key=lambda fault: fault is not faults.bad_node)
    runs = math.ceil(count / FAULTS_IN_A_RUN)
    groups = [[], *(chosen[at::runs] for at in range(runs))]
    return [(Trial(draw.randrange(10**6), workload), group) for group in groups if count]


def run(trial, group):
    result = trial.run(group)
    title = f"{trial.name} {trial.workload} {trial.cluster.flavor} {trial.partition} {trial.via}"
    (logs / trial.name).write_text(trial.log)
    print(title, trial.interruptions, *(text[:200] for text in trial.broken), file=sys.stderr, flush=True)
    return result


with ThreadPoolExecutor(options.lanes[0]) as loops, ThreadPoolExecutor(options.lanes[1]) as ddps:
    campaigns = [
        [(trial, lanes.submit(run, trial, group)) for trial, group in plans(workload, count)]
        for workload, count, lanes in (
            ("loop", options.loop, loops),
            ("ddp", options.ddp, ddps),
            ("resumable", options.resumable, loops),
        )
    ]

counts, broken, runs = collections.Counter(), [], 0
for (_, undisturbed), *disturbed in filter(None, campaigns):
    for trial, result in disturbed:
        runs += 1
        counts.update(trial.interruptions)
        broken += [f"{trial.name}: {text}" for text in trial.broken]
        if not result.result() or result.result() != undisturbed.result():
            broken.append(f"{trial.name}: not the result of an undisturbed run")

print("| Fault | Interruptions | Went on by itself | Submitted again |\n|---|---|---|---|")
for fault in faults.ALL:
    went_on, ended = counts[fault.__name__, True], counts[fault.__name__, False]
    print(f"| {fault.__name__.replace('_', ' ')} | {went_on + ended} | {went_on} | {ended} |")
print(f"\n{counts.total()} interruptions in {runs} runs; {len(broken)} promises broken", *broken, sep="\n")
print(f"The jobs' logs are in {logs}", file=sys.stderr)
sys.exit(bool(broken))
