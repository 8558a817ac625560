"""A Lightning script whose model is in shards on two CPU ranks, and which meets with `mishaps`."""

import lightning as L
import mishaps
import night_fit
import sharding
import torch
from torch.utils.data import DataLoader


class Model(night_fit.Model):
    losses = ()

    def configure_model(self):
        sharding.shard(self)

    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 2

    def on_train_batch_end(self, outputs, *_):
        self.losses = (*self.losses[-2:], outputs["loss"].item())


L.seed_everything(0, verbose=False)
rows, model = torch.randn(240, 16), Model()
L.Trainer(
    max_steps=mishaps.options.steps,
    **sharding.options(mishaps.options.strategy),
    **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False),
).fit(model, DataLoader(rows, 8, shuffle=True), DataLoader(rows[:48], 8))
mishaps.say(f"result {model.global_rank}:{hash(model.losses)}")
