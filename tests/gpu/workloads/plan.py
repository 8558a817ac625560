"""What the training scripts share: their options, their data and models, and a record of each step.

A run has one **turn**: the step in which it is stopped, overflows or fails. It ends a few steps later.
"""

import argparse
import hashlib
import json
import math
import os
import re
import signal
import time
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
parser.add_argument("--model", choices=("dropout", "lstm", "attention", "wide", "gpt2"), default="dropout")
parser.add_argument("--turn", type=int, default=5)
parser.add_argument("--saves", type=int, default=0, help="put the turn after so many periodic saves")
parser.add_argument("--stop", action="store_true", help="ask for a stop in the turn")
parser.add_argument("--fp16", action="store_true", help="scale the gradients, and overflow in the turn")
parser.add_argument("--any-kernels", action="store_true")
parser.add_argument("--compile", choices=("default", "reduce-overhead"), help="fit.py only")
parser.add_argument("--workers", action="store_true", help="fit.py only: pinned batches, workers and a metric")
parser.add_argument("--group", action="store_true", help="loop.py only: DDP in a group of one")
parser.add_argument("--second-gpu", action="store_true", help="loop.py only: draw the batches there")
parser.add_argument("--fault", choices=("index", "memory", "kill"), help="loop.py only: what happens in the turn")
options = parser.parse_args()

ON_GPU = options.device == "cuda"
# Both are 0 with no agent.
ATTEMPT, LAUNCH = (int(os.environ.get(f"REQUEUE_BRIDGE_{name}", 0)) for name in ("ATTEMPT", "LAUNCH"))
IS_FIRST_START = (ATTEMPT, LAUNCH) == (1, 1)
MOST_STEPS, STEPS_AFTER_THE_TURN = 5000, 7
# A CUDA graph is replayed from the third step on, and cuDNN seeds its dropout in the first.
WARM_STEPS = 3
WORDS, BATCH, BATCHES = 32, 4, 8
# Attention's backward pass splits its sums, and so loses their order, only over long sequences.
LENGTH, WIDTH = (1024, 256) if ON_GPU and options.model == "attention" else (8, 16)
TURN = Path("turn")

if not options.any_kernels:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
torch.manual_seed(0)


class Net(nn.Module):
    """Called as a language model of Hugging Face's is."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        # Its gradient is a scatter, which deterministic mode leaves to an uncompiled kernel.
        self.embedding.requires_grad_(not options.compile)
        if options.model == "lstm":
            self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.3, batch_first=True)
        elif options.model == "attention":
            self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
            self.body = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.1, batch_first=True)
        else:
            # 66 MiB of weights, so that a second copy of them stands out from the allocator's rounding.
            inner = 1 << 19 if ON_GPU and options.model == "wide" else 32
            self.body = nn.Sequential(nn.Linear(WIDTH, inner), nn.Tanh(), nn.Linear(inner, WIDTH), nn.Dropout(0.3))

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        if options.model == "attention":
            hidden = self.convolution(hidden.transpose(1, 2)).transpose(1, 2)
        hidden = self.lstm(hidden)[0] if options.model == "lstm" else self.body(hidden)
        # Cross entropy, without the scatter in its backward pass.
        is_label = labels[..., None] == torch.arange(WORDS, device=labels.device)
        return {"loss": -(self.head(hidden).log_softmax(-1) * is_label).sum(-1).mean()}


def samples():
    rows = torch.randint(WORDS, (BATCH * BATCHES, LENGTH), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row.roll(1)} for row in rows]


def turn():
    if not options.saves:
        return options.turn
    return int(TURN.read_text()) if TURN.exists() else math.inf


def in_step(step, model):
    """Call it before the step's backward pass. Steps count from 1."""
    if step != turn():
        return
    if options.stop and IS_FIRST_START:
        signal.raise_signal(signal.SIGUSR1)
    if options.fp16:

        def overflow(gradient):
            hook.remove()
            return torch.full_like(gradient, math.inf)

        hook = next(model.parameters()).register_hook(overflow)


def after_step(step, model, **more):
    """Record the step, and say whether it was the last."""
    weights = hashlib.sha256()
    for parameter in model.parameters():
        # Otherwise two runs could agree by being equally broken.
        assert parameter.device.type == options.device and parameter.isfinite().all()
        weights.update(parameter.detach().cpu().numpy().tobytes())
    record("steps", step=step, weights=weights.hexdigest(), **more)
    if turn() == math.inf:
        saved = re.findall(r"periodic save at step (\d+)", Path("log").read_text(errors="replace"))
        if sum(int(at) > WARM_STEPS for at in saved) >= options.saves:
            TURN.write_text(str(step + 3))
        # In place of real work. Without it, hundreds of steps would pass before the first save.
        time.sleep(0.05)
    return step >= turn() + STEPS_AFTER_THE_TURN


def record(name, **fields):
    with open(f"{name}-{ATTEMPT}-{LAUNCH}.jsonl", "a") as file:
        print(json.dumps(fields), file=file)
