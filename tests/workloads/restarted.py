"""A rank that meets with `mishaps`, and shows its random start."""

import os
import random
import time
from pathlib import Path

import mishaps
import torch.distributed as dist

from bridge_client import BridgeError
from bridge_client.distributed import DistributedBridge

if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    time.sleep(3)
dist.init_process_group("gloo")
rank = dist.get_rank()
mishaps.say(f"rank {rank} drew {random.random()}")
try:
    with DistributedBridge() as bridge:
        found = bridge.resume_checkpoint()
        bridge.keep_random_state()
        mishaps.say(f"training from {(first := found.step if found else 0)}")
        for step in range(first, mishaps.options.steps):
            if bridge.save_requested():
                bridge.save_checkpoint(lambda path: rank or Path(path).write_text("."), step)
            mishaps.strike(step, rank)
            dist.barrier()
except (BridgeError, RuntimeError) as error:
    # As under NCCL, the other rank only waits, until its torchrun hears of the restart.
    time.sleep(0 if mishaps.options.text in str(error) and rank == mishaps.options.rank else 3600)
    raise
