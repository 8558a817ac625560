"""A plain PyTorch loop under `Resumable`, with pinned batches from workers. Its options are in plan.py."""

import plan
import torch
from plan import ON_GPU, options
from torch.utils.data import DataLoader

from bridge_client import Resumable

model, step = plan.Net().to(options.device), 0
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
scaler = torch.amp.GradScaler(options.device, init_scale=1024, enabled=options.fp16)
loader = DataLoader(plan.samples(), plan.BATCH, True, num_workers=1, persistent_workers=True, pin_memory=ON_GPU)

with Resumable(model=model, optimizer=optimizer, scaler=scaler) as run:
    for _ in run.epochs(plan.MOST_STEPS // plan.BATCHES):
        for _, batch in run.enumerate(loader):
            plan.in_step(step := step + 1, model)
            optimizer.zero_grad()
            with torch.autocast(options.device, torch.float16, enabled=options.fp16 and ON_GPU):
                loss = model(**{name: one.to(options.device) for name, one in batch.items()})["loss"]
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if is_over := plan.after_step(step, model, loss=loss.item(), scale=scaler.get_scale()):
                break
        if is_over:
            break
