"""So many ranks, forked to save imports. Each writes what it drew before and after a save to rank-N.json."""

import json
import os
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from bridge_client.distributed import DistributedBridge


def main(rank, ranks):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    # As for a shuffle that all ranks must agree on.
    shared = random.Random(0)

    def draw():
        return torch.rand((), dtype=torch.float64).item(), shared.random()

    with DistributedBridge() as bridge:
        if not (checkpoint := bridge.resume_checkpoint()):
            torch.manual_seed(rank + 1)
        bridge.keep_random_state(shared)
        before = draw()
        bridge.save_checkpoint(
            lambda path: rank or Path(path).write_text("whole"), checkpoint.step + 1 if checkpoint else 1
        )
    Path(f"rank-{rank}.json").write_text(json.dumps({"before": before, "after": draw()}))


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.multiprocessing.start_processes(main, (int(sys.argv[1]),), int(sys.argv[1]), start_method="fork")
