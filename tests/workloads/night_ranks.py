"""Ranks that sum in each step of a plain loop, and meet with `mishaps`. `TIMEOUT` says how a wait for a rank ends."""

import datetime
import os
import threading
import time
from pathlib import Path

import mishaps
import torch
import torch.distributed as dist

from bridge_client.distributed import DistributedBridge

SECONDS = 8
rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
size = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"])
timeout = os.environ.get("TIMEOUT")


def watchdog():
    """As NCCL's, which has no say while the rank has no collective open."""
    while not is_over.wait(0.1):
        if (work := pending) and not work.is_completed() and time.monotonic() - began > SECONDS:
            said = f"[rank{rank}]:[E1231 NCCL.cpp:632] [Rank {rank}] Watchdog caught collective operation timeout"
            os.write(2, f"{said}\n".encode())
            os.abort()


pending, began, is_over = None, 0.0, threading.Event()
dist.init_process_group("gloo", rank=rank, world_size=size)
group = dist.new_group(timeout=datetime.timedelta(seconds=SECONDS)) if timeout == "gloo" else None
if timeout == "nccl":
    (watcher := threading.Thread(target=watchdog, daemon=True)).start()
with DistributedBridge() as bridge:
    checkpoint = bridge.resume_checkpoint()
    total, first = (int(Path(checkpoint.path).read_text()), checkpoint.step) if checkpoint else (0, 0)
    for step in range(first, mishaps.options.steps):
        bridge.stop_requested()
        if step == 3:
            bridge.save_checkpoint(lambda path, total=total: rank or Path(path).write_text(str(total)), step)
        mishaps.strike(step, rank)
        one, began = torch.tensor([step]), time.monotonic()
        (pending := dist.all_reduce(one, group=group, async_op=True)).wait()
        total += int(one)
mishaps.say(f"result {total}")
if timeout == "nccl":
    # A daemon thread that frees a collective while Python shuts down aborts the process.
    is_over.set()
    watcher.join()
dist.destroy_process_group()
