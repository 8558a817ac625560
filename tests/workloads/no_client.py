"""A DDP script that knows nothing of the client. Rank 1 raises, and rank 0 then fails for the loss of its peer.

Each word is a way in which scripts start their ranks or deal with errors.
"""

import atexit
import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist


def train(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    if "helper" in sys.argv:
        subprocess.run([sys.executable, "-c", "raise OSError('the upload')"])
    if "slow_exit" in sys.argv and rank == 1:
        atexit.register(time.sleep, 3600)
    try:
        for step in range(9):
            if (rank, step) == (1, 5):
                raise ValueError("a bad sample")
            dist.all_reduce(torch.ones(1))
    except RuntimeError as error:
        raise OSError("the gradients did not arrive") from error
    finally:
        if "slow_exit" in sys.argv:
            dist.destroy_process_group()


if __name__ == "__main__":
    if "spawn" in sys.argv:
        torch.multiprocessing.start_processes(train, nprocs=2, start_method=sys.argv[-1])
    else:
        train(int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]))
