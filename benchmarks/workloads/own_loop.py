"""Seconds for a step, or a short epoch, of one loop: under `Resumable` with and without the agent, and with neither.

A machine's speed drifts by more than the difference, so the three take many turns.
"""

import contextlib
import json
import math
import os
import sys
import time
from unittest import mock

import torch

from bridge_client import Resumable
from bridge_client._session import search

KIND = sys.argv[1]
TURNS, EPOCHS, BATCHES = (40, 20, 1) if KIND == "epochs" else (150, 1, 400)
# Else the later turns would count as the short fits of a search, which tell the agent nothing.
search.FITS = math.inf
torch.set_num_threads(1)


def turn(way):
    """From the end of its first step to that of its last."""
    model = torch.nn.Linear(4, 1)
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.01), torch.utils.data.DataLoader(torch.randn(BATCHES, 4))
    loader = __import__("accelerate").Accelerator(cpu=True).prepare(loader) if KIND == "accelerate" else loader
    times = []
    with contextlib.nullcontext() if way == "stock" else Resumable(model=model, optimizer=optimizer) as run:
        for _ in run.epochs(EPOCHS) if run else range(EPOCHS):
            for _, rows in run.enumerate(loader) if run else enumerate(loader):
                optimizer.zero_grad()
                model(rows).sum().backward()
                optimizer.step()
                now = time.perf_counter()
                times = [times[0], now, times[2] + 1] if times else [now, now, 0]
    return (times[1] - times[0]) / times[2]


def turns():
    with mock.patch.dict(os.environ, REQUEUE_BRIDGE_SOCKET=""):
        without = [turn("no agent"), turn("stock")]
    return [turn("agent"), *without]


print(json.dumps([turns() for _ in range(TURNS + 1)][1:]))
