"""A plain PyTorch loop with a `Bridge`. Its options are in plan.py."""

import fcntl
import os
import signal
from pathlib import Path

import plan
import torch
import torch.distributed as dist
from plan import ON_GPU, options

from bridge_client import Bridge, Interrupted
from bridge_client.distributed import DistributedBridge

device = torch.device("cuda:0" if ON_GPU else "cpu")
source = torch.device("cuda:1") if ON_GPU and options.second_gpu else device


def take_most_of_the_memory():
    """Fails while an earlier launch still has it. On a CPU a lock stands in: it too goes with the descriptors."""
    if not ON_GPU:
        fcntl.flock(lock := os.open("memory", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
        return lock
    # Measured once, or a later launch would make do with what the killed one has left.
    if plan.IS_FIRST_START:
        Path("memory").write_text(str(int(0.8 * torch.cuda.mem_get_info()[0])))
    return torch.ones(int(Path("memory").read_text()) // 4, device=device)


def fail(tokens):
    if options.fault == "index":
        # On a GPU nothing is raised here or in the embedding, but in some later call.
        tokens[0, 0] = plan.WORDS
    elif options.fault == "memory":
        too_much = 2 * torch.cuda.get_device_properties(0).total_memory if ON_GPU else 1 << 60
        torch.empty(too_much, dtype=torch.uint8, device=device)
    else:
        os.kill(os.getpid(), signal.SIGKILL)


def save(path):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


if ON_GPU:
    torch.cuda.set_device(device)
held = take_most_of_the_memory() if options.fault == "kill" else None
model = wrapped = plan.Net().to(device)
if options.group:
    # The default store would listen on every address.
    dist.init_process_group("nccl" if ON_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, device_ids=[0] if ON_GPU else None)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
step, is_over = 0, False

with (DistributedBridge if options.group else Bridge)() as bridge:
    if checkpoint := bridge.resume_checkpoint():
        state = torch.load(checkpoint.path, map_location="cpu")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = checkpoint.step
    bridge.keep_random_state()
    while not is_over:
        if bridge.stop_requested():
            bridge.request_requeue(bridge.save_checkpoint(save, step), step)
            raise Interrupted
        if bridge.save_requested() and bridge.save_checkpoint(save, step):
            print(f"periodic save at step {step}", flush=True)
        is_doomed = options.fault and plan.IS_FIRST_START
        if is_doomed and step == plan.turn() - 3:
            bridge.save_checkpoint(save, step)
        step += 1
        plan.in_step(step, model)
        # From a device's generator, as the dropout is.
        tokens = torch.randint(plan.WORDS, (plan.BATCH, plan.LENGTH), device=source).to(device)
        labels = tokens.roll(1, 1)
        if is_doomed and step == plan.turn():
            fail(tokens)
        optimizer.zero_grad()
        loss = wrapped(tokens, labels)["loss"]
        loss.backward()
        optimizer.step()
        is_over = plan.after_step(step, model, loss=loss.item()) or step == plan.MOST_STEPS
if options.group:
    dist.destroy_process_group()
