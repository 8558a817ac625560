"""Hugging Face evaluations that know nothing of requeue-bridge."""

import contextlib

import numpy as np
import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    set_seed,
)

from tests.workloads.noting import computes, plain
from tests.workloads.trainers import QUIET, SMALL, Tally, masking, rows, tiny


class Scorer(torch.nn.Module):
    """Its outputs are nested, and of another width in each batch."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 5)

    def forward(self, inputs, labels):
        if not self.training:
            computes(inputs[0, 0].item())
        scores = self.net(inputs)
        return {
            "loss": (scores - labels).pow(2).mean(),
            "wide": scores[:, : 2 + int(inputs[0, 0] > 0)],
            "top": scores.amax(1),
        }


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(21))


class Running:
    def __init__(self):
        self.total = 0.0

    def __call__(self, prediction, compute_result):
        self.total += prediction.predictions[1].sum().item()
        return {"total": self.total}


def scored(call, data=None, metrics=None, **arguments):
    set_seed(0)
    trainer = tiny("output", model=Scorer(), **arguments)
    trainer.pop_callback(Tally)
    trainer.compute_metrics = metrics() if metrics else lambda found: {"sum": float(np.sum(found.predictions[1]))}
    if not arguments.get("eval_do_concat_batches", True):
        trainer.compute_metrics = None
    return getattr(trainer, call)(data or rows(21))


def texts(count):
    return [{"input_ids": list(range(2, 5 + at % 4 + at // 8)), "labels": [3 + at % 5, 4, 1]} for at in range(count)]


def padded(samples):
    columns = {key: [torch.tensor(one[key]) for one in samples] for key in samples[0]}
    return {key: torch.nn.utils.rnn.pad_sequence(one, batch_first=True) for key, one in columns.items()}


def generated():
    set_seed(0)
    model = T5ForConditionalGeneration(
        T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    )
    model.encoder.register_forward_hook(lambda _, __, found: computes(found[0].sum().item()))
    arguments = Seq2SeqTrainingArguments("output", predict_with_generate=True, **QUIET, **SMALL)
    return Seq2SeqTrainer(model, arguments, padded).predict(texts(13), max_new_tokens=4, do_sample=True)


def after_training():
    """Training and saving change the model's configuration, and a train() that is handed back does not."""
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=16, n_embd=8, n_layer=1, n_head=2))
    model.register_forward_hook(lambda layer, _, found: None if layer.training else computes(found[0].item()))
    data = [{"input_ids": one["input_ids"], "labels": one["input_ids"]} for one in texts(13)]
    trainer = tiny("output", model=model, data=data, collator=padded, max_steps=2, save_strategy="epoch")
    trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1)
    trainer.train()
    trainer.save_model()
    return trainer.predict(data)


def adapted(switch=lambda model: None, *, trains=False):
    """With two adapters, whose weights are all there whichever is in use."""
    from peft import LoraConfig, get_peft_model

    set_seed(0)
    model = get_peft_model(Scorer(), LoraConfig(target_modules=["net"], init_lora_weights=False))
    model.add_adapter("other", LoraConfig(target_modules=["net"], init_lora_weights=False))
    trainer = tiny("output", model=model, max_steps=2, label_names=["labels"])
    trainer.pop_callback(Tally)
    if trains:
        trainer.train()
    with switch(model) or contextlib.nullcontext():
        return trainer.predict(rows(21))


CASES = {
    "predict": lambda: scored("predict"),
    "evaluate two sets": lambda: scored("evaluate", {"a": rows(9), "b": rows(11, seed=1)}),
    "in lists": lambda: scored("predict", eval_do_concat_batches=False, eval_accumulation_steps=2),
    "random collator": lambda: scored("evaluate", collator=masking),
    "stream": lambda: scored("predict", Stream()),
    "metrics by batch": lambda: scored("evaluate", metrics=Running, batch_eval_metrics=True),
    "generation": generated,
    "after training": after_training,
    "an adapter after training": lambda: adapted(trains=True),
}


def evaluate(name):
    """What it returns, but for its timings."""
    result = CASES[name]()
    *arrays, metrics = (result,) if isinstance(result, dict) else result
    return plain(arrays), {key: one for key, one in metrics.items() if not key.endswith(("time", "second"))}
