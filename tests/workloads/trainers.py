"""Hugging Face trainers that know nothing of requeue-bridge: a tiny one in many set-ups, and distilgpt2."""

import hashlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
SMALL = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "logging_steps": 2, "save_strategy": "no"}
EACH_EPOCH = {"eval_strategy": "epoch"}
BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
BEST["load_best_model_at_end"] = True
# So that the first evaluation is the best, and the last weights are not the result.
WORSENS = {"metric_for_best_model": "loss", "greater_is_better": True}


def warn():
    signal.raise_signal(signal.SIGUSR1)


class At(TrainerCallback):
    """Acts at the n-th step or batch of an evaluation; by default, with the warning signal."""

    def __init__(self, n=0, act=warn, rank=0):
        # In a closure, which a resume leaves alone.
        ticks = iter(range(1, 10**6))
        self.tick = lambda args: next(ticks) == n and args.process_index == rank and act()
        self.count = lambda: next(ticks) - 1

    def on_step_begin(self, args, state, control, **more):
        self.tick(args)

    on_prediction_step = on_step_begin


class Tally(TrainerCallback):
    """Keeps results in plain attributes, as scripts do."""

    def __init__(self):
        self.steps, self.epochs, self.evaluations = [], 0, []

    def on_step_end(self, args, state, control, **more):
        self.steps.append(state.global_step)

    def on_epoch_end(self, args, state, control, **more):
        self.epochs += 1

    def on_evaluate(self, args, state, control, metrics, **more):
        self.evaluations.append(metrics["eval_loss"])


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))

    def forward(self, inputs, labels):
        return {"loss": (self.net(inputs) - labels).pow(2).mean()}


def rows(count, seed=0):
    table = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return [{"inputs": row, "labels": row.sum(0, keepdim=True)} for row in table]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(rows(5), 5))


def masking(samples):
    """Draws from the generator that dropout uses, as the collator for masked language models does."""
    batch = torch.utils.data.default_collate(samples)
    return {**batch, "inputs": batch["inputs"] * torch.rand(batch["inputs"].shape).round()}


class Hardens:
    """A collator that counts its batches."""

    batches = 0

    def __call__(self, samples):
        self.batches += 1
        batch = masking(samples)
        return {**batch, "inputs": batch["inputs"] * self.batches}


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 2, shuffle=True, collate_fn=masking)


class Counting(Trainer):
    """Its loss depends on a count of its own, and its train() has another signature."""

    def train(self, *, scale=0.1, **options):
        self.calls, self.scale = 0, scale
        return super().train(**options)

    def compute_loss(self, model, inputs, **options):
        self.calls += 1
        return super().compute_loss(model, inputs, **options) * (1 + self.scale * self.calls)


SET_UPS = {
    "plain": {"disable_tqdm": False},
    "evaluation each epoch": {**EACH_EPOCH, "eval_on_start": True, "logging_strategy": "epoch"},
    "saves each epoch": {**EACH_EPOCH, **WORSENS, "save_strategy": "epoch", "load_best_model_at_end": True},
    "best model": {**BEST, **WORSENS, "save_steps": 2, "max_steps": 5},
    "saves at an epoch's last step": {**EACH_EPOCH, "save_strategy": "steps", "save_steps": 3, "save_total_limit": 1},
    "only the model": {**BEST, **WORSENS, "save_only_model": True},
    "early stopping": {**BEST, **WORSENS, "num_train_epochs": 9, "patience": 2},
    "plateau": {**EACH_EPOCH, **WORSENS, "lr_scheduler_type": "reduce_lr_on_plateau", "num_train_epochs": 3}
    | {"lr_scheduler_kwargs": {"patience": 0, "mode": "max"}},
    "accumulation": {"gradient_accumulation_steps": 2, "data": rows(9)},
    "one step an epoch": {"data": rows(2), "num_train_epochs": 3, "save_strategy": "steps", "save_steps": 1}
    | EACH_EPOCH,
    "random collator": {"collator": masking, "data": rows(10)},
    "stream": {"data": Stream(), "max_steps": 7, "collator": masking},
    "stream with accumulation": {"data": Stream(), "max_steps": 5, "gradient_accumulation_steps": 2},
    "workers": {"collator": masking, "data": rows(10), "dataloader_num_workers": 2},
    "persistent workers": {"collator": masking, "dataloader_num_workers": 2, "dataloader_persistent_workers": True}
    | EACH_EPOCH,
    "own loader": {"kind": OwnLoader},
    "subclass": {"kind": Counting},
}


def tiny(output, *callbacks, data=None, collator=None, kind=Trainer, patience=0, model=None, **arguments):
    if model is None:
        set_seed(0)
        model = Regressor()
    arguments = TrainingArguments(
        str(output), **{**QUIET, **SMALL, "num_train_epochs": 2, "learning_rate": 0.02, **arguments}
    )
    callbacks = [Tally(), *callbacks, *[EarlyStoppingCallback(patience)] * bool(patience)]
    data = rows(6) if data is None else data
    return kind(model, arguments, collator, data, rows(4)[:4], callbacks=callbacks)


def sums(count):
    return [{"text": f"{at % 7} plus {at // 7} is {at % 7 + at // 7}"} for at in range(count)]


def distilgpt2(output, *callbacks, streams=False, lora=False, **arguments):
    """With one of its layers, and its embedding frozen, which makes a checkpoint a fifth of the size."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=1)
    model.transformer.wte.requires_grad_(False)
    arguments = {**QUIET, **SMALL, "max_steps": 6, "learning_rate": 1e-3, **arguments}
    callbacks = [Tally(), *callbacks]
    if lora:
        from datasets import Dataset
        from peft import LoraConfig
        from trl import SFTConfig, SFTTrainer

        adapter = LoraConfig(r=4, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
        options = {"train_dataset": Dataset.from_list(sums(8)), "processing_class": tokenizer, "peft_config": adapter}
        return SFTTrainer(model, SFTConfig(str(output), bf16=False, **arguments), callbacks=callbacks, **options)
    data = encoded = [dict(tokenizer(row["text"])) for row in sums(8)]
    if streams:
        from datasets import Dataset

        data = Dataset.from_list(encoded).to_iterable_dataset(2).shuffle(seed=1, buffer_size=4)
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return Trainer(model, TrainingArguments(str(output), **arguments), collator, data, encoded[:2], callbacks=callbacks)


def weights(model):
    trained = (one.detach().numpy().tobytes() for one in model.parameters() if one.requires_grad)
    return hashlib.sha256(b"".join(trained)).hexdigest()[:16]


def outcome(trainer, result):
    """All that the code after train() can see, but for times and the folder's own name."""
    state, output = trainer.state, Path(trainer.args.output_dir)
    timeless = [
        {name: value for name, value in entry.items() if not name.endswith(("runtime", "per_second", "_time"))}
        for entry in (*state.log_history, result.metrics)
    ]
    return {
        "weights": weights(trainer.model),
        "result": (result.global_step, result.training_loss, state.global_step, state.epoch),
        "log": timeless,
        "best": (state.best_metric, os.path.basename(state.best_model_checkpoint or "")),
        "tally": [vars(one) for one in trainer.callback_handler.callbacks if isinstance(one, Tally)],
        "next draws": (torch.rand(1).item(), random.random()),
        "files": sorted(os.listdir(output)),
    }


if __name__ == "__main__":
    # The second rank gets the warning, in the first attempt.
    at = At(3 * (os.getenv("REQUEUE_BRIDGE_ATTEMPT") == "1"), lambda: (warn(), time.sleep(1)), rank=1)
    trainer = distilgpt2("output", at, **BEST | {"eval_steps": 4, "save_steps": 4, "max_steps": 7})
    seen = outcome(trainer, trainer.train())
    # The first rank may still be deleting.
    del seen["files"]
    sys.stdout.write(f"result {trainer.args.process_index}:{hashlib.sha256(repr(seen).encode()).hexdigest()}\n")
    torch.distributed.destroy_process_group()
