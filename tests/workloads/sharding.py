"""Lightning's sharded strategies, on the CPU. There are two ranks, unless torchrun has started others."""

import os

import torch
from lightning.pytorch import strategies
from torch.distributed import fsdp

RANKS = int(os.environ.get("WORLD_SIZE", 2))
NODES = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))


class FSDPOnCPU(strategies.FSDPStrategy):
    def _setup_model(self, model):
        return fsdp.FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


class DeepSpeedOnCPU(strategies.DeepSpeedStrategy):
    root_device = torch.device("cpu:0")

    def setup_environment(self):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.parallel_devices = [torch.device("cpu", index) for index in range(RANKS // NODES)]
        strategies.DDPStrategy.setup_environment(self)


def strategy(name):
    if name == "fsdp1":
        return FSDPOnCPU(state_dict_type="sharded")
    if name.startswith("fsdp2"):
        in_shards = name == "fsdp2"
        return strategies.ModelParallelStrategy(RANKS, 1, save_distributed_checkpoint=in_shards)
    os.environ["DS_ACCELERATOR"] = "cpu"
    # A step has several buckets, whose bounds decide the order in which three ranks' gradients are summed.
    return DeepSpeedOnCPU(stage=int(name.removeprefix("zero")), process_group_backend="gloo", reduce_bucket_size=300)


def options(name):
    """For the Trainer."""
    return {"strategy": strategy(name), "devices": RANKS // NODES, "num_nodes": NODES}


def shard(module):
    if module.device_mesh is not None:
        fsdp.fully_shard(module.net, mesh=module.device_mesh["data_parallel"])
