"""A PyTorch loop with no Trainer: `python own_loop.py`, or under torchrun for DDP."""

import argparse
import hashlib
import os
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from bridge_client import Resumable


class Noisy(Dataset):
    def __init__(self):
        self.rows = torch.randn(256, 16)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * torch.randn(16), self.rows[index].sum(0, keepdim=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--step-seconds", type=float, default=0.05)
    options = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    torch.manual_seed(0)
    sampler = DistributedSampler(data := Noisy(), ranks, rank)
    loader = DataLoader(data, batch_size=8, sampler=sampler, num_workers=1, persistent_workers=True)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
    if ranks > 1:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)

    with Resumable(model=model, optimizer=optimizer, scheduler=scheduler) as run:
        for epoch in run.epochs(options.epochs):
            sampler.set_epoch(epoch)
            total = 0.0
            for index, (inputs, targets) in run.enumerate(loader):
                optimizer.zero_grad()
                loss = torch.nn.functional.mse_loss(model(inputs), targets)
                loss.backward()
                optimizer.step()
                total += loss.item()
                if rank == 0 and index % 16 == 15:
                    print(f"epoch {epoch}, batch {index}: mean loss {total / (index + 1):.4f}", flush=True)
                time.sleep(options.step_seconds)  # in place of a large model
            scheduler.step()

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    if rank == 0:
        print(f"finished: weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
