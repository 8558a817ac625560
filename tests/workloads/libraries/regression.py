"""A small model and its data, for the libraries that bring none."""

import lightning as L
import torch
from torch.utils.data import DataLoader

SAMPLES = 80


def point(index):
    return torch.arange(1.0, 5.0).mul(index).sin()


def shuffled():
    return DataLoader([{"x": point(index)} for index in range(SAMPLES)], batch_size=4, shuffle=True)


class Regressor(L.LightningModule):
    def __init__(self, rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))

    def training_step(self, batch, batch_idx):
        loss = torch.nn.functional.mse_loss(self.net(batch["x"]), batch["x"].sum(1, keepdim=True))
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(batch["x"]))
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.rate)


def make_trainer(**options):
    """With Lightning's usual logger and checkpoints."""
    return L.Trainer(max_epochs=3, accelerator="cpu", enable_progress_bar=False, enable_model_summary=False, **options)
