"""A DDP loop on two nodes with PyTorch's `async_save`, for the goodput benchmark.

Like PyTorch's recipe, it saves the model, the optimizer and the step. It also reuses its stager, and finds its place in
the data again.
"""

import night_plan as night  # isort: skip

import os
import shutil
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tables import BATCH, Tables
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

dist.init_process_group("gloo", "tcp://node1:29500", night.TIMEOUT, world_size=2, rank=night.RANK)
# The writing thread has collectives of its own.
writers, stager = dist.new_group(timeout=night.TIMEOUT), DefaultStager(StagingOptions(False, False, False, False))
torch.manual_seed(0)
model = Tables(night.PLAN["megabytes"], night.TABLES)
optimizer, batches = model.optimizer(), torch.randint(model.rows, (night.BATCHES, 2, BATCH))


def train(module, batch):
    optimizer.zero_grad()
    module(batch).backward()
    optimizer.step()


def state(step):
    moments = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
    return {"model": model.state_dict(), "optimizer": moments, "step": step}


def whole_ones():
    """The metadata is written last."""
    return sorted((path.parent for path in night.DISK.glob("step-*/.metadata")), key=os.path.getmtime)


def save(step):
    began = time.time()
    writing = dcp.async_save(
        state(step), checkpoint_id=night.DISK / f"step-{step}", process_group=writers, async_stager=stager
    )
    stall = time.time() - began

    def done(future):
        if not future.exception():
            night.saved(stall, time.time() - began)
            for folder in {*night.DISK.glob("step-*")} - {*whole_ones()[-2:]} if night.RANK == 0 else ():
                shutil.rmtree(folder)
        is_idle.set()

    is_idle.clear()
    writing.add_done_callback(done)


first = 0
if found := whole_ones():
    # DCP loads in place, and the optimizer makes its state in its first step.
    train(model, batches[0, 0])
    dcp.load(loaded := state(0), checkpoint_id=found[-1])
    first = loaded["step"]
ddp, is_idle, saved_at = torch.nn.parallel.DistributedDataParallel(model), threading.Event(), time.time()
is_idle.set()
for step in range(first, night.PLAN["steps"]):
    # No rank waits for a write: a save is due once both have ended the last.
    is_due = torch.tensor(
        int(is_idle.is_set() and night.wants_saves() and time.time() > saved_at + night.PLAN["period"])
    )
    dist.all_reduce(is_due, dist.ReduceOp.MIN)
    if is_due:
        saved_at = time.time()
        save(step)
    night.step_begins(step)
    train(ddp, batches[step % night.BATCHES, night.RANK])
night.finish(model)
is_idle.wait()
dist.destroy_process_group()
