"""The Hugging Face Trainer with dropout, evaluation and a best model, which meets with `mishaps`."""

import os

import mishaps
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.2), torch.nn.Linear(64, 1))

    def forward(self, inputs, labels):
        return {"loss": (self.net(inputs) - labels).pow(2).mean()}


class Night(TrainerCallback):
    def on_train_begin(self, args, state, control, **more):
        mishaps.say(f"training from {state.global_step}")

    def on_optimizer_step(self, args, state, control, **more):
        mishaps.strike(state.global_step, 0)


torch.manual_seed(0)
model, data = Regressor(), [{"inputs": row, "labels": row.sum(0, keepdim=True)} for row in torch.randn(48, 16)]
arguments = TrainingArguments(
    "output",
    max_steps=mishaps.options.steps,
    gradient_accumulation_steps=2,
    **{"eval_strategy": "steps", "eval_steps": 4, "save_steps": 20, "save_total_limit": 1},
    **{"load_best_model_at_end": True, "use_cpu": True, "report_to": "none", "disable_tqdm": True},
)
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8], callbacks=[Night()])
trainer.train()
weights = hash(tuple(torch.nn.utils.parameters_to_vector(model.parameters()).tolist()))
losses = hash(tuple(entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry))
mishaps.say(f"result {weights},{losses},{trainer.state.best_model_checkpoint},{'+'.join(sorted(os.listdir('output')))}")
