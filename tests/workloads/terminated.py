"""SIGTERM goes to the whole process group, workers included."""

import subprocess
import sys

import torch
from models import QUIET, At, Model, Rows, pl


class Data(pl.LightningDataModule):
    def collate(self, rows):
        """A spawned worker gets this method, and with it the trainer."""
        return torch.utils.data.default_collate(rows)

    def train_dataloader(self):
        options = {"num_workers": 1, "multiprocessing_context": sys.argv[1], "collate_fn": self.collate}
        return torch.utils.data.DataLoader(Rows(60), 2, **options)


def terminate():
    subprocess.run(["bash", "-c", "kill -TERM 0"])


if __name__ == "__main__":
    # The stop waits for the end of the accumulation, and until then the worker is needed.
    trainer = pl.Trainer(callbacks=[At(2, terminate)], accumulate_grad_batches=10, max_epochs=1, **QUIET)
    trainer.fit(Model(), Data())
    print("the code after fit() ran")
