"""Lightning Fabric, on two processes."""

import sys
import time

import torch
from lightning import Fabric

from bridge_client import Interrupted
from bridge_client.distributed import DistributedBridge

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
torch.manual_seed(0)
model = torch.nn.Linear(16, 1)
model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
state = {"model": model, "optimizer": optimizer}
batches = torch.Generator().manual_seed(fabric.global_rank)
step, steps = 0, int(sys.argv[1])

with DistributedBridge(total_steps=steps) as bridge:
    if checkpoint := bridge.resume_checkpoint():
        fabric.load(checkpoint.path, state)
        step = checkpoint.step
    bridge.keep_random_state(batches)
    while step < steps:
        if bridge.stop_requested():
            bridge.request_requeue(bridge.save_checkpoint(lambda path: fabric.save(path, state), step), step)
            raise Interrupted
        if bridge.save_requested():
            bridge.save_checkpoint(lambda path: fabric.save(path, state), step)
        inputs = torch.randn(8, 16, generator=batches)
        optimizer.zero_grad()
        fabric.backward((model(inputs) - inputs.sum(1, keepdim=True)).pow(2).mean())
        optimizer.step()
        time.sleep(0.05)  # in place of a large model
        step += 1

fabric.print(f"finished at step {step}: weights {model.weight.double().sum().item()}")
