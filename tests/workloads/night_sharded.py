"""A Lightning script whose model is in shards on two CPU ranks, and which meets with `mishaps`."""

import os

import lightning as L
import mishaps
import night_fit
import torch
from lightning.pytorch import strategies
from torch.distributed import fsdp
from torch.utils.data import DataLoader


class FSDPOnCPU(strategies.FSDPStrategy):
    def _setup_model(self, model):
        return fsdp.FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


class DeepSpeedOnCPU(strategies.DeepSpeedStrategy):
    root_device = torch.device("cpu:0")

    def setup_environment(self):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.parallel_devices = [torch.device("cpu", index) for index in range(2)]
        strategies.DDPStrategy.setup_environment(self)


class Model(night_fit.Model):
    losses = ()

    def configure_model(self):
        if self.device_mesh is not None:
            fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_batch_end(self, outputs, *_):
        self.losses = (*self.losses[-2:], outputs["loss"].item())


def strategy(name):
    if name == "fsdp1":
        return FSDPOnCPU(state_dict_type="sharded")
    if name == "fsdp2":
        return strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    os.environ["DS_ACCELERATOR"] = "cpu"
    return DeepSpeedOnCPU(stage=int(name.removeprefix("zero")), process_group_backend="gloo")


L.seed_everything(0, verbose=False)
rows, model = torch.randn(240, 16), Model()
L.Trainer(
    max_steps=mishaps.options.steps,
    devices=2,
    strategy=strategy(mishaps.options.strategy),
    **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False),
).fit(model, DataLoader(rows, 8, shuffle=True), DataLoader(rows[:48], 8))
mishaps.say(f"result {model.global_rank}:{hash(model.losses)}")
