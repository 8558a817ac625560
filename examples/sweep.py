"""Trains on what prepare.py has made, and predicts: `sweep.py SEED [SECONDS]`. It knows nothing of requeue-bridge."""

import json
import sys
import time
from pathlib import Path

import lightning as L
import torch
from sines import QUIET, Curve, batches
from torch.utils.data import DataLoader, TensorDataset

seed, seconds = int(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 0


class Slow(Curve):
    def on_train_batch_start(self, *_):
        time.sleep(seconds / 60)  # in place of a large model

    def predict_step(self, angles):
        time.sleep(seconds / 60)
        return self.layers(angles)


L.seed_everything(seed)
angles = torch.tensor([[one] for part in "123" for one in json.loads(Path(f"data-{seed}-{part}.json").read_text())])
model, trainer = Slow(), L.Trainer(max_epochs=3, logger=False, enable_checkpointing=False, **QUIET)
trainer.fit(model, batches(TensorDataset(angles, angles.sin())))
predictions = trainer.predict(model, DataLoader(angles, batch_size=2))
Path(f"predictions-{seed}.json").write_text(json.dumps(torch.cat(predictions).tolist()))
