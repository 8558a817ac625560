"""Prints each figure beside its target. `python -m benchmarks [NAME...]` runs those whose name holds a NAME."""

import sys
import tempfile
from pathlib import Path

from benchmarks import host, on_slurm, storage, training

ALL = (
    *(on_slurm.requeue, on_slurm.relaunch, on_slurm.agent_costs, on_slurm.sweep),
    *(training.step_overhead, training.calls, training.deep_resume, training.search),
    *(training.own_loop, training.workers, training.places, training.predictions),
    *(storage.stalls, storage.checksums),
    *(host.stop_latency, host.command, host.long_ledger, host.many_runs, host.batch_script),
)

print("| Figure | Measured | Beside | Target | Met |\n|---|---|---|---|---|")
missed = False
for benchmark in ALL:
    if any(name in benchmark.__name__ for name in sys.argv[1:] or [""]):
        with tempfile.TemporaryDirectory() as folder:
            for figure in benchmark(Path(folder)):
                print("|", " | ".join([*figure[:4], "yes" if figure.met else "NO"]), "|", flush=True)
                missed |= not figure.met
sys.exit(missed)
