"""The Hugging Face Trainer with dropout, accumulation, and a plain attribute that the loss depends on."""

import common
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.2), torch.nn.Linear(64, 1))
        self.batches = 0

    def forward(self, inputs, labels):
        self.batches += 1
        loss = (self.net(inputs) - labels - self.batches).pow(2).mean()
        if self.batches % 2 == 0:
            common.trained(self.batches // 2 - 1, loss)
        return {"loss": loss}


class Weights(TrainerCallback):
    def on_step_end(self, args, state, control, **more):
        common.show_weights(state.global_step, model)


torch.manual_seed(0)
model, data = Regressor(), [{"inputs": row, "labels": row.sum(0, keepdim=True)} for row in torch.randn(128, 16)]
arguments = TrainingArguments(
    "output",
    max_steps=common.STEPS,
    gradient_accumulation_steps=2,
    # Any other schedule depends on the number of steps, so that a run that was extended would equal no other.
    lr_scheduler_type="constant",
    **{"save_strategy": "no", "use_cpu": True, "report_to": "none", "disable_tqdm": True},
)
Trainer(model, arguments, train_dataset=data, callbacks=[Weights()]).train()
common.show_weights("final", model)
