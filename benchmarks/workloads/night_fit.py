"""Lightning on two nodes, for the goodput benchmark. With an argument it saves and resumes by itself."""

import night_plan as night  # isort: skip

import datetime
import os
import sys
import time

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from tables import Tables
from tiny import QUIET


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.tables = Tables(night.PLAN["megabytes"], night.TABLES)

    def training_step(self, batch, batch_idx):
        night.step_begins(self.global_step)
        return self.tables(batch)

    def configure_optimizers(self):
        return self.tables.optimizer()


class TimedCheckpoint(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        if night.wants_saves():
            began = time.time()
            super()._save_checkpoint(trainer, filepath)
            night.saved(*[time.time() - began] * 2)


def newest_that_loads():
    """And the older ones, which Lightning never deletes."""
    paths = sorted(night.DISK.glob("*.ckpt"), key=os.path.getmtime, reverse=True)
    for at, path in enumerate(paths):
        try:
            torch.load(path, weights_only=False, mmap=True)
        except Exception:
            continue
        return path, paths[at + 1 :]
    return None, []


options, checkpoint = dict(QUIET), None
if sys.argv[1:]:
    period, on_exception = datetime.timedelta(seconds=night.PLAN["period"]), sys.argv[1] == "on-exception"
    checkpoint, older = newest_that_loads()
    options.update(
        enable_checkpointing=True,
        callbacks=[
            TimedCheckpoint(night.DISK, train_time_interval=period, save_on_exception=on_exception),
            L.pytorch.callbacks.LambdaCallback(on_train_start=lambda *_: [one.unlink(True) for one in older]),
        ],
        strategy=DDPStrategy(timeout=night.TIMEOUT),
        plugins=TorchElasticEnvironment() if TorchElasticEnvironment.detect() else None,
    )
L.seed_everything(0)
model = Model()
trainer = L.Trainer(max_steps=night.PLAN["steps"], num_nodes=2, devices=1, default_root_dir=night.DISK, **options)
trainer.fit(model, model.tables.loader(2 * night.BATCHES, shuffle=True), ckpt_path=checkpoint)
night.finish(model)
