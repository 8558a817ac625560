"""A Lightning script with a habit of its own, given by name. It warns itself once, in the first attempt."""

import os
import shutil
import signal
import sys
import time

import lightning as L
import torch

HABIT = sys.argv[1]


def save_and_leave(number, frame):
    trainer.save_checkpoint("mine.ckpt")
    sys.exit(0)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(1, 1))

    def on_train_start(self):
        if HABIT == "sets a handler later":
            signal.signal(signal.SIGUSR1, save_and_leave)

    def training_step(self, batch, index):
        print("step", self.global_step, flush=True)
        first = os.environ.get("REQUEUE_BRIDGE_ATTEMPT") == "1"
        if first and HABIT == "sets a handler later" and self.global_step == 5:
            # Longer than the client's thread naps, as some step of a real model is.
            time.sleep(1)
        if first and self.global_step == 13:
            assert HABIT != "crashes"
            signal.raise_signal(signal.SIGUSR1)
        return (self.net(batch) - batch.sin()).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


if HABIT == "has a handler":
    signal.signal(signal.SIGUSR1, save_and_leave)
if HABIT == "clears its output":
    shutil.rmtree("output", ignore_errors=True)
L.seed_everything(1)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = L.Trainer(max_epochs=3, default_root_dir="output" if HABIT == "clears its output" else None, **quiet)
trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.arange(10.0)[:, None], shuffle=True))
print("weights", [parameter.tolist() for parameter in model.parameters()])
