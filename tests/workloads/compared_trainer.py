"""An unseeded Hugging Face script that evaluates and saves, and warns itself at its seventh step."""

import itertools
import os
import signal
import sys

import torch
from transformers import EarlyStoppingCallback, GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

calls = itertools.count()


class Counts(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1" and state.global_step == 6:
            signal.raise_signal(signal.SIGUSR1)
        self.count = next(calls) if "global" in sys.argv else state.global_step


sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (40, 8))]
arguments = TrainingArguments(
    "output",
    num_train_epochs=20,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    use_cpu=True,
    eval_strategy="steps",
    eval_steps=3,
    save_steps=3,
    logging_steps=2,
    load_best_model_at_end=True,
    save_total_limit=2,
    report_to="none",
)
callbacks = [Counts(), EarlyStoppingCallback(50)]
Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8], callbacks=callbacks).train()
