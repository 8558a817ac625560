"""`stalls.py WAY`: trains with 1 GB of state, and saves it in that way. Prints when each step began, and the saves.

Under the agent's ways, its ledger has the saves. For the others, each is its step and the time at which it was whole.
"""

import json
import os
import shutil
import sys
import time

import torch
from tables import Tables

WAY, PERIOD, SAVES = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
model, times, saves = Tables(1000, 32), [], []
loader = model.loader(100_000)


def step_begins():
    """Whether it is the last."""
    times.append(time.time())
    return times[-1] - times[0] > (SAVES + 1) * PERIOD


def train(optimizer, batch):
    optimizer.zero_grad()
    model(batch).backward()
    optimizer.step()


def resumable():
    from bridge_client import Resumable

    optimizer = model.optimizer()
    with Resumable(model=model, optimizer=optimizer) as run:
        for _, batch in run.enumerate(loader):
            is_last = step_begins()
            train(optimizer, batch)
            if is_last:
                break


def lightning():
    import lightning as L
    from tiny import QUIET

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, batch_idx):
            self.trainer.should_stop = step_begins()
            return self.model(batch)

        def configure_optimizers(self):
            return self.model.optimizer()

    L.Trainer(max_epochs=1, **QUIET).fit(Module(), loader)


def by_itself(save):
    optimizer, due, begun = model.optimizer(), time.time() + PERIOD, 0
    for step, batch in enumerate(loader):
        if time.time() > due and len(saves) == begun < SAVES:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            due, begun = time.time() + PERIOD, begun + 1
            save(state, f"{WAY}-{begun}", lambda *_, step=step: saves.append((step, time.time())))
        if step_begins() and len(saves) == SAVES:
            break
        train(optimizer, batch)
    for number in range(1, begun + 1):
        shutil.rmtree(f"{WAY}-{number}")


def plain(state, folder, done):
    os.mkdir(folder)
    with open(f"{folder}/state.pt", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    done()


def asynchronous(is_reused):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    # All four are for a GPU, or for a writer in another process.
    stager = DefaultStager(StagingOptions(False, False, False, False)) if is_reused else None

    def save(state, folder, done):
        writing = dcp.async_save(state, checkpoint_id=folder, async_stager=stager, no_dist=True)
        writing.add_done_callback(lambda future: done(future.result()))

    return save


if WAY in ("resumable", "lightning"):
    globals()[WAY]()
else:
    by_itself(plain if WAY == "plain" else asynchronous(is_reused=WAY == "stager"))
print(json.dumps([times, saves]))
