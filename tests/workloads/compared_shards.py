"""A model in shards on two ranks, which warns itself in an epoch's last step, and so stops after a validation."""

import os
import signal
import sys

import lightning as L
import sharding
import torch
from torch.utils.data import DataLoader


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 2))
        # It differs between the ranks.
        self.register_buffer("mean", torch.zeros(8))

    def configure_model(self):
        sharding.shard(self)

    def training_step(self, batch, index):
        if os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1" and self.global_step == 4:
            signal.raise_signal(signal.SIGUSR1)
        self.mean.lerp_(batch.mean(0), 0.1)
        return self.net(batch - self.mean).pow(2).mean()

    def validation_step(self, batch, index):
        self.log("loss", self.net(batch).mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


class Forgets(L.Callback):
    def on_load_checkpoint(self, trainer, module, checkpoint):
        for state in trainer.optimizers[0].state.values() if trainer.global_rank else ():
            state["exp_avg"].zero_()


L.seed_everything(0, verbose=False)
rows, callbacks = torch.randn(20, 8), [Forgets()] if "forgets" in sys.argv else []
options = {"logger": False, "enable_progress_bar": False, **sharding.options(sys.argv[1])}
trainer = L.Trainer(max_epochs=9, callbacks=callbacks, **options)
trainer.fit(Model(), DataLoader(rows, 2, shuffle=True), DataLoader(rows[:8], 2))
