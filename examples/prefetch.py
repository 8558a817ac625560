"""A loop that fetches a batch during the one before, and evaluates on random batches: `python prefetch.py 100`."""

import sys
import time

import torch

from bridge_client import Bridge, Interrupted

PARTS = 2  # batches whose gradients make one step
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters())
step, steps = 0, int(sys.argv[1])


def get_batch():
    inputs = torch.randn(8, 16)
    return inputs, inputs.sum(1, keepdim=True)


@torch.no_grad()
def evaluate():
    model.eval()
    inputs, targets = get_batch()
    print(f"step {step}: loss {(model(inputs) - targets).pow(2).mean():.4f}", flush=True)
    model.train()


def save(path):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


with Bridge(total_steps=steps) as bridge:
    if checkpoint := bridge.resume_checkpoint():
        # Without map_location, each tensor would go to the GPU that saved it.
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
        # Change 1: the step's first batch is fetched here, and no longer before the loop.
        inputs, targets = get_batch()
        if step % 10 == 0:
            evaluate()
        for part in range(PARTS):
            loss = (model(inputs) - targets).pow(2).mean() / PARTS
            # Change 2: the step's last part does not fetch ahead.
            if part + 1 < PARTS:
                inputs, targets = get_batch()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.05)  # in place of a large model
        step += 1
    bridge.save_checkpoint(save, step, final=True)
print(f"finished at step {step}: weights {model[0].weight.double().sum().item()}")
