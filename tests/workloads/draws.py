"""Prints what it draws with no seed. It exits with 9 if an argument says so, as if it had been killed."""

import os
import random
import sys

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
if "killed" in sys.argv:
    os._exit(9)
