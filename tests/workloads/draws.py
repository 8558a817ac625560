"""Prints what it draws with no seed. Its arguments may have it save as a loop, or exit with 9 as if it were killed."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy


def fork_two():
    for _ in range(2):
        if os.fork() == 0:
            print(numpy.random.default_rng().random(), flush=True)
            os._exit(0)
        os.wait()


if "forks" in sys.argv:
    # These have to import numpy.random themselves.
    fork_two()
if "seeded" in sys.argv:
    random.seed(1), numpy.random.seed(1)
draws = [random.random(), numpy.random.rand()]
if "seeded" not in sys.argv:
    draws += [
        numpy.random.default_rng().random(),
        numpy.random.default_rng().random(),
        numpy.random.RandomState().rand(),
    ]
if "torch" in sys.argv:
    import torch

    draws.append(torch.rand((), dtype=torch.float64).item())
if "forks" in sys.argv:
    fork_two()
print(*draws, flush=True)
if "starts" in sys.argv:
    subprocess.run([sys.executable, __file__, *sys.argv[2:]], check=True)
elif {"saves", "keeps"} & {*sys.argv}:
    from bridge_client import Bridge

    with Bridge() as bridge:
        bridge.resume_checkpoint()
        if "keeps" in sys.argv:
            bridge.keep_random_state()
        bridge.save_checkpoint(lambda path: Path(path).write_text("whole"), 1)
if "killed" in sys.argv:
    os._exit(9)
