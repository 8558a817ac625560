"""The small Lightning model and the data that the recipes share."""

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

ANGLES = torch.linspace(-3, 3, 120)[:, None]
DATA = TensorDataset(ANGLES, ANGLES.sin())
QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


class Curve(L.LightningModule):
    def __init__(self, rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))

    def error(self, angles, sines):
        return (self.layers(angles) - sines).square().mean()

    def training_step(self, batch):
        return self.error(*batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.rate)


def batches(data=DATA):
    """Twenty of them."""
    return DataLoader(data, batch_size=len(data) // 20, shuffle=True)
