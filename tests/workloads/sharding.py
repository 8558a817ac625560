"""Lightning's sharded strategies, on two CPU ranks."""

import os

import torch
from lightning.pytorch import strategies
from torch.distributed import fsdp

NODES = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))


class FSDPOnCPU(strategies.FSDPStrategy):
    def _setup_model(self, model):
        return fsdp.FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


class DeepSpeedOnCPU(strategies.DeepSpeedStrategy):
    root_device = torch.device("cpu:0")

    def setup_environment(self):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.parallel_devices = [torch.device("cpu", index) for index in range(2 // NODES)]
        strategies.DDPStrategy.setup_environment(self)


def strategy(name):
    if name == "fsdp1":
        return FSDPOnCPU(state_dict_type="sharded")
    if name.startswith("fsdp2"):
        in_shards = name == "fsdp2"
        return strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=in_shards)
    os.environ["DS_ACCELERATOR"] = "cpu"
    return DeepSpeedOnCPU(stage=int(name.removeprefix("zero")), process_group_backend="gloo")


def options(name):
    """For the Trainer."""
    return {"strategy": strategy(name), "devices": 2 // NODES, "num_nodes": NODES}


def shard(module):
    if module.device_mesh is not None:
        fsdp.fully_shard(module.net, mesh=module.device_mesh["data_parallel"])
