"""Lightning on two nodes. The second rank raises once, and is later killed; the first notes the time of each step."""

import signal
import time
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader

CRASH, KILL = 20, 40


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.2), torch.nn.Linear(64, 1))

    def training_step(self, batch, batch_idx):
        if self.global_rank == 0:
            with open("steps", "a") as file:
                print(self.global_step, time.time(), file=file)
        elif self.global_step in (CRASH, KILL) and not (mark := Path(f"struck-{self.global_step}")).exists():
            mark.touch()
            if self.global_step == KILL:
                signal.raise_signal(signal.SIGKILL)
            raise RuntimeError("the benchmark's error")
        time.sleep(0.1)
        return (self.net(batch) - batch.sum(1, keepdim=True)).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


options = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
L.seed_everything(0)
L.Trainer(max_steps=60, num_nodes=2, devices=1, **options).fit(Model(), DataLoader(torch.randn(4000, 16), 8, True))
