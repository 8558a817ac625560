"""How many samples that were already trained a resume loads: ours, then Lightning's from the same checkpoint."""

import os
import signal
from pathlib import Path

import lightning as L
import torch
from tiny import QUIET, Tiny

STOP = 4000
# Not in the data set, whose attributes a resume restores.
loaded = []


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        loaded.append(index)
        return index


class Stopped(Tiny):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch[-1] == STOP - 1 and os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1":
            signal.raise_signal(signal.SIGUSR1)


def fit(**options):
    loaded.clear()
    L.Trainer(max_epochs=1, **QUIET).fit(Stopped(), torch.utils.data.DataLoader(Samples(), 10), **options)
    return sum(index < STOP for index in loaded)


ours = fit()
os.environ["REQUEUE_BRIDGE_CALLBACK"] = "off"
print([ours, fit(ckpt_path=next(Path().rglob("attempt-0001-*.ckpt")))])
