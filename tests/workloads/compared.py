"""An unseeded script that warns itself at its seventh step. Its arguments plant faults, or false alarms."""

import copy
import itertools
import os
import signal
import sys
import tempfile
import time

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, random_split
from torchmetrics import MeanMetric

PLANTED = sys.argv[1:]
calls, trained = itertools.count(), []


class Sampler:
    """With the fault, its order follows from the steps that this process has trained, so no replay can restore it."""

    def __len__(self):
        return 20

    def __iter__(self):
        shift = len(trained) if "batch" in PLANTED else 0
        return ((index + shift) % 20 for index in range(20))


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(1, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1), torch.nn.BatchNorm1d(1)
        self.net, self.mean = torch.nn.Sequential(*layers), MeanMetric()

    def training_step(self, batch, index):
        if os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1" and self.global_step == 6 and "timed" not in PLANTED:
            signal.raise_signal(signal.SIGUSR1)
        if "crash" in PLANTED and os.getenv("REQUEUE_BRIDGE_COMPARING", "").startswith("control"):
            raise KeyError("planted")
        trained.append(index)
        loss = (self.net(batch[:, None]) - batch[:, None]).pow(2).mean()
        self.mean.update(loss.detach())
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss + next(calls) if "loss" in PLANTED else loss

    def on_after_backward(self):
        if "kernels" in PLANTED:
            # As a sum in another order would.
            self.net[0].weight.grad += 1e-4 * torch.rand(4, 1, generator=torch.Generator().manual_seed(os.getpid()))

    def on_train_batch_end(self, *_):
        if "weights" in PLANTED and next(calls) == 8:
            self.net[2].bias.data += 1
        if "timed" in PLANTED and os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1":
            time.sleep(0.05)  # in place of a large model

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}]


class Averager(L.Callback):
    """Its average has no bearing on the loss. With the fault, it is too large for us, and its own load forgets it."""

    def setup(self, trainer, module, stage):
        self.average = copy.deepcopy(module.net)
        if "average" in PLANTED:
            self.average[0].weight.data = self.average[0].weight.data.repeat(1, 300_000)

    def on_train_batch_end(self, trainer, module, *_):
        for mean, weight in zip(self.average.parameters(), module.net.parameters()):
            mean.data.lerp_(weight.data, 0.1)

    def state_dict(self):
        return self.average.state_dict()

    def load_state_dict(self, state):
        if "average" not in PLANTED:
            self.average.load_state_dict(state)

    def on_train_start(self, trainer, module):
        # Only now have all ranks the same weights.
        self.setup(trainer, module, "fit")


class Reporter(L.Callback):
    """All that it has is the attempt's."""

    def on_train_start(self, *_):
        self.folder = tempfile.mkdtemp(dir=os.getcwd())
        self.file, self.born = open(f"{self.folder}/report", "w"), time.time()  # noqa: SIM115

    def on_train_batch_start(self, *_):
        if "clocks" in PLANTED:
            self.mark, self.process = time.perf_counter(), os.getpid()


if "unseeded" in PLANTED:
    torch.seed()
if "second" in PLANTED:
    L.Trainer(max_steps=3, accelerator="cpu", logger=False).fit(Model(), DataLoader(torch.rand(12), 4))
train, _ = random_split(torch.rand(30), [20, 10])
trainer = L.Trainer(
    max_epochs=400 if "timed" in PLANTED else 4,
    devices=int(os.getenv("WORLD_SIZE", "1")),
    callbacks=[Averager(), Reporter(), ModelCheckpoint(monitor="loss", save_top_k=2, save_last=True)],
    accelerator="cpu",
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), DataLoader(train, 4, sampler=Sampler()))
print("finished at", trainer.global_step, os.path.exists(trainer.checkpoint_callback.best_model_path))
