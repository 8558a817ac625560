"""Runs an example on a device, and stops it once. What it saves names a GPU that is not there, as rank 0's may."""

import functools
import itertools
import os
import runpy
import signal
import sys

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

device, sys.argv = sys.argv[1], sys.argv[2:]
torch.set_default_device(device)
torch.serialization.register_package(0, lambda storage: storage.device.type == device and "cuda:99", lambda *_: None)
# The default store would listen on every address.
dist.init_process_group = functools.partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
steps = itertools.count(1)
if os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1":
    register_optimizer_step_post_hook(lambda *_: next(steps) == 3 and signal.raise_signal(signal.SIGUSR1))
runpy.run_path(sys.argv[0], run_name="__main__")
