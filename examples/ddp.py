"""Plain PyTorch DDP. Start it with `torchrun --nproc-per-node=2 ddp.py 100`."""

import sys
import time

import torch
import torch.distributed as dist

from bridge_client import Interrupted
from bridge_client.distributed import DistributedBridge

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(dist.get_rank())  # each rank draws batches of its own
step, steps = 0, int(sys.argv[1])


def save(path):
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


with DistributedBridge(total_steps=steps) as bridge:
    if checkpoint := bridge.resume_checkpoint():
        # Without map_location, each tensor would go to the GPU that saved it: rank 0's, on every rank.
        state, step = torch.load(checkpoint.path, map_location="cpu"), checkpoint.step
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    bridge.keep_random_state()
    while step < steps:
        if bridge.stop_requested():
            bridge.request_requeue(bridge.save_checkpoint(save, step), step)
            raise Interrupted
        if bridge.save_requested():
            bridge.save_checkpoint(save, step)
        inputs = torch.randn(8, 16)
        optimizer.zero_grad()
        (model(inputs) - inputs.sum(1, keepdim=True)).pow(2).mean().backward()
        optimizer.step()
        time.sleep(0.05)  # in place of a large model
        step += 1
    bridge.save_checkpoint(save, step, final=True)

if dist.get_rank() == 0:
    print(f"finished at step {step}: weights {model.module.weight.double().sum().item()}")
dist.destroy_process_group()
