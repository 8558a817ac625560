"""Seconds from fit() to the first step of resumes early and late in an epoch, whose workers augment."""

import json
import os
import signal
import time
from pathlib import Path

import lightning as L
import torch
from tiny import QUIET, Tiny

BATCHES = 4000
STOPS = [*range(41, 46), *range(BATCHES - 45, BATCHES - 40)]
log, steps = Path("resumes"), []


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 32 * BATCHES

    def __getitem__(self, index):
        return index + torch.rand(())


class Stopped(Tiny):
    def on_train_batch_start(self, batch, batch_idx):
        if not steps:
            with log.open("a") as file:
                print(json.dumps([batch_idx, time.perf_counter() - began]), file=file)
        steps.append(batch_idx)
        if batch_idx + 1 in STOPS:
            os.kill(os.getpid(), signal.SIGUSR1)


loader = torch.utils.data.DataLoader(Samples(), 32, shuffle=True, num_workers=2, persistent_workers=True)
trainer = L.Trainer(max_epochs=1, **QUIET)
began = time.perf_counter()
trainer.fit(Stopped(), loader)
began = time.perf_counter()
sum(1 for _ in loader)
print(json.dumps([list(map(json.loads, log.read_text().splitlines()))[1:], time.perf_counter() - began]))
