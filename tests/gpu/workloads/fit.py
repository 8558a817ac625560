"""A Lightning script that knows nothing of requeue-bridge. Its options are in plan.py."""

import lightning as L
import plan
import torch
from lightning.pytorch.plugins import MixedPrecision
from plan import ON_GPU, options
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = plan.Net()
        self.mean = MeanMetric()

    def on_before_batch_transfer(self, batch, _):
        if options.workers and ON_GPU:
            assert batch["input_ids"].is_pinned()
        return batch

    def training_step(self, batch):
        loss = self.net(**batch)["loss"]
        if options.workers:
            self.mean.update(loss.detach())
            self.log("loss", loss, on_step=False, on_epoch=True, batch_size=plan.BATCH)
        return loss

    def on_train_epoch_end(self):
        if options.workers:
            logged, device = self.trainer.callback_metrics["loss"].item(), self.mean.mean_value.device.type
            plan.record("epochs", metric=self.mean.compute().item(), logged=logged, device=device)
            self.mean.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


class FollowThePlan(L.Callback):
    """Apart from the model, so that none of this is compiled."""

    def on_before_backward(self, trainer, model, loss):
        plan.in_step(trainer.global_step + 1, model)

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        scale = trainer.precision_plugin.scaler.get_scale() if options.fp16 else None
        if plan.after_step(trainer.global_step, model, loss=outputs["loss"].item(), scale=scale):
            trainer.should_stop = True


def precision():
    if options.fp16:
        # As a plugin, since Lightning turns "16-mixed" into bf16 on a CPU. So low a scale overflows only in the turn.
        scaler = torch.amp.GradScaler(options.device, init_scale=1024)
        return {"plugins": [MixedPrecision("16-mixed", options.device, scaler)]}
    # Flash attention takes no float32.
    if options.any_kernels and ON_GPU and torch.cuda.get_device_capability() >= (8, 0):
        return {"precision": "bf16-mixed"}
    return {}


def main():
    model = Model()
    size = sum(parameter.nbytes for parameter in model.parameters())
    if options.compile:
        # On a CPU, Inductor would spend a minute in the C++ compiler.
        model = torch.compile(model, **({"mode": options.compile} if ON_GPU else {"backend": "aot_eager"}))
    workers = {"num_workers": 2, "persistent_workers": True, "pin_memory": ON_GPU} if options.workers else {}
    trainer = L.Trainer(
        accelerator=options.device,
        devices=1,
        max_steps=plan.MOST_STEPS,
        deterministic=not options.any_kernels,
        benchmark=options.any_kernels,
        callbacks=[FollowThePlan()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **precision(),
    )
    trainer.fit(model, DataLoader(plan.samples(), plan.BATCH, shuffle=True, **workers))
    if options.workers and ON_GPU:
        plan.record("memory", peak=torch.cuda.max_memory_allocated(), weights=size)
    if options.compile:
        from torch._dynamo.utils import counters

        plan.record(
            "compiled", graphs=counters["stats"]["unique_graphs"], skips=counters["inductor"]["cudagraph_skips"]
        )


# Where workers are not forked, each imports this file.
if __name__ == "__main__":
    main()
