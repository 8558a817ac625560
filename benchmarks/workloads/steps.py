"""Microseconds for a step with and without the callback, in short fits that take turns."""

import json
import os
import sys
import time

import lightning as L
import torch
from tiny import QUIET, Tiny

PAIRS, STEPS, WARM_UP = 150, 400, 20


class Timed(Tiny):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == WARM_UP:
            self.began = time.perf_counter()
        if batch_idx == WARM_UP + STEPS:
            self.microseconds = (time.perf_counter() - self.began) / STEPS * 1e6


def fit(number, callback):
    os.environ.update(REQUEUE_BRIDGE_CALLBACK=str(callback), REQUEUE_BRIDGE_STAGE=str(number))
    trainer = L.Trainer(max_epochs=1, accelerator="cpu", devices=int(sys.argv[1]), **QUIET)
    trainer.fit(model := Timed(), torch.utils.data.DataLoader(range((WARM_UP + STEPS + 1) * trainer.world_size)))
    return model.microseconds


pairs = []
for number in range(PAIRS):
    times = {callback: fit(number, callback) for callback in ((True, False) if number % 2 else (False, True))}
    pairs.append((times[True], times[False]))
if os.environ.get("LOCAL_RANK", "0") == "0":
    print(json.dumps(pairs))
