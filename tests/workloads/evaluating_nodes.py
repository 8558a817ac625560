"""Tests and predicts on two nodes, slowly until it is told to hurry. It knows nothing of requeue-bridge."""

import os
import time

import lightning as L
import torch
from torch.utils.data import DataLoader


class Scorer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def scores(self, call, rows, index):
        os.write(1, f"{call} on rank {self.global_rank}, batch {index}\n".encode())
        time.sleep(0 if index < 3 or os.path.exists(f"hurry-{call}") else 1)
        return self.net(rows)

    def test_step(self, rows, index):
        self.log("mean", self.scores("test", rows, index).mean(), sync_dist=True)

    def predict_step(self, rows, index):
        return self.scores("predict", rows, index)


L.seed_everything(1)
model, loader = Scorer(), DataLoader(torch.arange(400.0)[:, None], batch_size=2)
trainer = L.Trainer(accelerator="cpu", strategy="ddp", num_nodes=2, logger=False, enable_progress_bar=False)
[metrics] = trainer.test(model, loader, verbose=False)
scores = torch.cat(trainer.predict(model, loader))
os.write(1, f"result {trainer.global_rank},{metrics['mean']},{hash(tuple(scores.flatten().tolist()))}\n".encode())
