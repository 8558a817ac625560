"""The Hugging Face Trainer, which saves and resumes in its own way."""

import os
import sys
import time

import torch
from transformers import Trainer, TrainingArguments

from bridge_client.huggingface import RequeueCallback


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(16, 1)

    def forward(self, inputs):
        time.sleep(0.05)  # in place of a large model
        return {"loss": (self.net(inputs) - inputs.sum(1, keepdim=True)).pow(2).mean()}


torch.manual_seed(0)
model, data = Regressor(), [{"inputs": row} for row in torch.randn(200, 16)]
# A folder for each run, so that jobs do not overwrite each other's checkpoints.
folder = f"output/{os.getenv('REQUEUE_BRIDGE_RUN', 'alone')}"
arguments = TrainingArguments(folder, max_steps=int(sys.argv[1]), use_cpu=True, report_to="none", disable_tqdm=True)
callback = RequeueCallback()
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[callback])
trainer.train(resume_from_checkpoint=callback.resume_checkpoint())
print(f"finished at step {trainer.state.global_step}: weights {model.net.weight.double().sum().item()}")
