"""Lightning on two nodes, for the goodput benchmark. With an argument it saves and resumes by itself."""

import datetime
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

PLAN = json.loads(Path("plan.json").read_text())


def crash():
    raise RuntimeError("the night's error")


FAULTS = {"crash": crash, "kill": lambda: signal.raise_signal(signal.SIGKILL), "hang": threading.Event().wait}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.2), torch.nn.Linear(64, 1))

    def training_step(self, batch, batch_idx):
        if self.global_rank == 0:
            with open("steps", "a") as file:
                print(self.global_step, time.time(), file=file)
        elif (fault := PLAN["faults"].get(str(self.global_step))) in FAULTS and not os.path.exists(fault):
            Path(fault).touch()
            FAULTS[fault]()
        time.sleep(PLAN["step_seconds"])
        return (self.net(batch) - batch.sum(1, keepdim=True)).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def newest_that_loads():
    for path in sorted(Path().glob("*.ckpt"), key=os.path.getmtime, reverse=True):
        try:
            torch.load(path, weights_only=False)
        except Exception:
            continue
        return path
    return None


options = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
if sys.argv[1:]:
    period, timeout = (datetime.timedelta(seconds=PLAN[name]) for name in ("save_seconds", "hang_seconds"))
    options.update(
        enable_checkpointing=True,
        callbacks=ModelCheckpoint(".", train_time_interval=period, save_on_exception=sys.argv[1] == "on-exception"),
        strategy=DDPStrategy(timeout=timeout),
        plugins=TorchElasticEnvironment() if TorchElasticEnvironment.detect() else None,
    )
L.seed_everything(0)
rows, model = torch.randn(4000, 16), Model()
trainer = L.Trainer(max_steps=PLAN["steps"], num_nodes=2, devices=1, **options)
trainer.fit(model, DataLoader(rows, 8, shuffle=True), ckpt_path=newest_that_loads())
if trainer.is_global_zero:
    Path("result").write_text(str(hash(tuple(torch.nn.utils.parameters_to_vector(model.parameters()).tolist()))))
