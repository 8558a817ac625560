"""Seconds for a search of short fits, with and without the callback.

A machine's speed drifts, so two searches take turns. They are the same but for the callback.
"""

import json
import os
import time

import lightning as L
import torch
from tiny import QUIET

FITS, BLOCK, STEPS = 2000, 5, 50
ROWS = torch.randn(STEPS * 4, 16)


class Trial(L.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))

    def training_step(self, batch, batch_idx):
        return self.net(batch).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.rate)


seconds = {"off": [], "on": []}
# The first fit of a process imports for a second.
for first, count, callbacks in [(0, 1, ["off"]), *((at, BLOCK, seconds) for at in range(0, FITS, BLOCK))]:
    for callback in callbacks:
        os.environ["REQUEUE_BRIDGE_CALLBACK"], began = callback, time.perf_counter()
        for number in range(first, first + count):
            trainer = L.Trainer(max_epochs=1, accelerator="cpu", **QUIET)
            trainer.fit(Trial(1 / (1000 + number)), torch.utils.data.DataLoader(ROWS, 4, shuffle=True))
        seconds[callback].append(time.perf_counter() - began)
print(json.dumps([FITS, STEPS, sum(seconds["on"]), sum(seconds["off"][1:])]))
