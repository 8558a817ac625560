"""Seconds for each predict() of so many batches, with and without the callback, in turns."""

import json
import os
import time

import lightning as L
import torch
from tiny import QUIET


class Scorer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))

    def forward(self, batch):
        return self.net(batch)


seconds = {}
for batches in (2, 1002):
    loader = torch.utils.data.DataLoader(torch.randn(batches * 4, 16), 4)
    for _ in range(21):
        for callback in ("off", "on"):
            os.environ["REQUEUE_BRIDGE_CALLBACK"], began = callback, time.perf_counter()
            L.Trainer(accelerator="cpu", **QUIET).predict(Scorer(), loader)
            seconds.setdefault(f"{batches} {callback}", []).append(time.perf_counter() - began)
print(json.dumps(list(seconds.values())))
