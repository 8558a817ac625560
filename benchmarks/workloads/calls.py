"""The calls that all ranks together make to the agent in 20 s of training."""

import sys
import time
from unittest import mock

import torch
import torch.distributed as dist

from bridge_client._transport import calls
from bridge_client.distributed import DistributedBridge


def train(rank, size):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=size)
    with DistributedBridge() as bridge:
        with mock.patch.object(calls, "_call", wraps=calls._call) as call:
            end = time.monotonic() + 20
            while time.monotonic() < end and not bridge.stop_requested():
                time.sleep(0.05)
        dist.all_reduce(count := torch.tensor(call.call_count))
    if rank == 0:
        print(count.item())


size = int(sys.argv[1])
torch.multiprocessing.start_processes(train, [size], size, start_method="fork")
