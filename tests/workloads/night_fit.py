"""A Lightning script that knows nothing of the agent, and meets with `mishaps`."""

import os

import lightning as L
import mishaps
import torch
from torch.utils.data import DataLoader


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.2), torch.nn.Linear(64, 1))

    def on_train_start(self):
        mishaps.say(f"training from {self.global_step}")

    def training_step(self, batch, batch_idx):
        mishaps.strike(self.global_step, self.global_rank)
        return self.validation_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        return (self.net(batch) - batch.sum(1, keepdim=True)).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    L.seed_everything(0, verbose=False)
    rows, model = torch.randn(240, 16), Model()
    trainer = L.Trainer(
        max_steps=mishaps.options.steps,
        num_nodes=int(os.environ.get("SLURM_STEP_NUM_NODES", 1)),
        devices=int(os.environ.get("DEVICES", 1)),
        strategy=mishaps.options.strategy,
        **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False),
    )
    try:
        trainer.fit(model, DataLoader(rows, 8, shuffle=True), DataLoader(rows[:48], 8))
    finally:
        mishaps.tidy_up()
    mishaps.say(f"result {hash(tuple(torch.nn.utils.parameters_to_vector(model.parameters()).tolist()))}")
    mishaps.end()
