"""Lightning with dropout, shuffled and noisy data, a scheduler and validation; with a strategy's name, in shards."""

import random
import sys
from pathlib import Path

import common
import lightning as L
import torch
from torch.utils.data import DataLoader

sys.path.append(str(Path(__file__).parents[1]))
import sharding


class Model(L.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.2), torch.nn.Linear(64, 2))

    def configure_model(self):
        sharding.shard(self)

    def training_step(self, batch, batch_idx):
        loss = self.validation_step(batch + random.random(), batch_idx)
        if self.global_rank == 0:
            common.trained(self.global_step, loss)
        return loss

    def validation_step(self, batch, batch_idx):
        return (self.net(batch) - batch.sum(1, keepdim=True)).pow(2).mean()

    def on_train_batch_end(self, *_):
        common.show_weights(self.global_step, self)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


L.seed_everything(0, verbose=False)
rows, model = torch.randn(64, 16), Model(0.01)
L.Trainer(
    max_steps=common.STEPS,
    **(sharding.options(sys.argv[2]) if sys.argv[2:] else {}),
    **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False),
).fit(model, DataLoader(rows, 8, shuffle=True), DataLoader(rows[:16], 8))
common.show_weights("final", model)
