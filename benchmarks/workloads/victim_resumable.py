"""A loop under `Resumable`, with shuffling and dropout. Slow until a file `hurry` exists."""

import flags
import torch
from torch.utils.data import DataLoader

from bridge_client import Resumable

torch.manual_seed(0)
hidden = (torch.nn.Linear(96, 96) for _ in range(4))
model = torch.nn.Sequential(torch.nn.Linear(16, 96), *hidden, torch.nn.Dropout(0.2), torch.nn.Linear(96, 1))
optimizer, loader = torch.optim.Adam(model.parameters()), DataLoader(torch.randn(240, 16), 8, shuffle=True)
with Resumable(model=model, optimizer=optimizer) as run:
    for _ in run.epochs(40):
        for _, batch in run.enumerate(loader):
            flags.step(0.1)
            optimizer.zero_grad()
            (model(batch) - batch.sum(1, keepdim=True)).pow(2).mean().backward()
            optimizer.step()
print(f"result {hash(tuple(torch.nn.utils.parameters_to_vector(model.parameters()).tolist()))}")
