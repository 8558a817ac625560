"""Seconds for passes over a loader with workers, in turns: tracked, then stock. The argument is the images' side."""

import json
import random
import sys
import time

import numpy
import torch

from bridge_client._state.best_effort import BestEffort
from bridge_client._state.loaders import Tracked
from bridge_client._state.order import Order

SIDE, BATCHES, TURNS = int(sys.argv[1]), 100, 40


class Images(torch.utils.data.Dataset):
    """A crop, a flip and a jitter, which draw from four generators."""

    def __init__(self):
        self.image, self.own = torch.rand(3, SIDE + 8, SIDE + 8), numpy.random.default_rng(0)

    def __len__(self):
        return 32 * BATCHES

    def __getitem__(self, index):
        top, left = numpy.random.randint(8, size=2)
        crop = self.image[:, top : top + SIDE, left : left + SIDE]
        return (crop.flip(2) if random.random() < 0.5 else crop) * self.own.uniform(0.8, 1.2) + torch.randn(3, 1, 1)


def loader():
    return torch.utils.data.DataLoader(Images(), 32, shuffle=True, num_workers=2, persistent_workers=True)


def timed(batches):
    began = time.perf_counter()
    for _ in batches:
        pass
    return (time.perf_counter() - began) / BATCHES


torch.set_num_threads(1)
pair = Tracked(loader(), Order(), BestEffort()), loader()
# The first turn starts the workers.
print(json.dumps([list(map(timed, pair)) for _ in range(TURNS + 1)][1:]))
