"""What the scripts here share. Each takes its number of steps, and prints each step's loss and the final weights.

A release begins their runs and the checkout finishes them, so they use nothing of the client.
"""

import hashlib
import os
import signal
import sys

STEPS = int(sys.argv[1].removeprefix("--max-steps="))


def say(text):
    os.write(1, f"{text}\n".encode())


def trained(step, loss):
    say(f"step {step} {loss.item()}")
    if os.path.exists(f"stop-after-{step}"):
        signal.raise_signal(signal.SIGUSR1)


def show_weights(step, model):
    """Of a model in shards, this rank's."""
    values = [getattr(one, "to_local", one.detach)().tolist() for one in model.parameters()]
    say(f"weights {step} {hashlib.sha256(repr(values).encode()).hexdigest()[:16]}")
