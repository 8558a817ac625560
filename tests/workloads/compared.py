"""An unseeded script that warns itself at its seventh step. An argument plants state that no checkpoint holds."""

import itertools
import os
import signal
import sys

import lightning as L
import torch
from torch.utils.data import DataLoader, random_split

FAULT = sys.argv[1]
calls, passes = itertools.count(), itertools.count()


class Sampler:
    """Its first pass is as it should be, so the first batch after a resume is too."""

    def __len__(self):
        return 20

    def __iter__(self):
        return iter(range(20)) if FAULT != "batch" else self.later_differs(next(passes))

    def later_differs(self, number):
        return (index if index < 4 else (index + number) % 20 for index in range(20))


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))

    def training_step(self, batch, index):
        if os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1" and self.global_step == 6:
            signal.raise_signal(signal.SIGUSR1)
        loss = self.net(batch[:, None]).pow(2).mean()
        return loss + next(calls) if FAULT == "loss" else loss

    def on_train_batch_end(self, *_):
        if FAULT == "weights" and next(calls) == 8:
            self.net[2].bias.data += 1

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


train, _ = random_split(torch.rand(30), [20, 10])
ranks = int(os.getenv("WORLD_SIZE", "1"))
trainer = L.Trainer(max_epochs=4, devices=ranks, accelerator="cpu", logger=False, enable_progress_bar=False)
trainer.fit(Model(), DataLoader(train, 4, sampler=Sampler()))
print("finished at", trainer.global_step, os.path.exists(trainer.checkpoint_callback.best_model_path))
