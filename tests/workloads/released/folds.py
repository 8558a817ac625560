"""Three folds of an unseeded split, which only their data tells apart. It skips those that it has finished."""

import argparse
import os
import signal
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader, Subset


class Model(L.LightningModule):
    def __init__(self, out, data_dir="a/b", optimizer="SGD"):
        super().__init__()
        self.save_hyperparameters()
        self.value = torch.nn.Parameter(torch.rand(()))

    def training_step(self, batch, batch_idx):
        print("fold", len(list(Path().glob("done-*"))))
        if batch_idx == 2 and os.path.exists("done-0") and os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1":
            signal.raise_signal(signal.SIGUSR1)
        return (self.value - batch).pow(2).mean()

    def configure_optimizers(self):
        return getattr(torch.optim, self.hparams.optimizer)(self.parameters(), 0.01)


def train(done, part):
    if not done.exists():
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
        L.Trainer(max_epochs=1, **quiet).fit(Model(out), DataLoader(Subset(torch.arange(18.0), part.tolist())))
        done.touch()


(parser := argparse.ArgumentParser()).add_argument("--out")
out, order = parser.parse_args().out, torch.randperm(18)
print(order)
list(map(train, (Path(f"done-{fold}") for fold in range(3)), order.split(6)))
