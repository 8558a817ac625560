"""Lightning Fabric, on two processes."""

import sys
import time

import torch
from lightning import Fabric

from bridge_client import Resumable

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
torch.manual_seed(0)
model = torch.nn.Linear(16, 1)
model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
batches = torch.Generator().manual_seed(fabric.global_rank)
steps = int(sys.argv[1])

with Resumable(fabric=fabric, model=model, optimizer=optimizer, batches=batches) as run:
    for _ in run.steps(steps):
        inputs = torch.randn(8, 16, generator=batches)
        optimizer.zero_grad()
        fabric.backward((model(inputs) - inputs.sum(1, keepdim=True)).pow(2).mean())
        optimizer.step()
        time.sleep(0.05)  # in place of a large model

fabric.print(f"finished at step {steps}: weights {model.weight.double().sum().item()}")
