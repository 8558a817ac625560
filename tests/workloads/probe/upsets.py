"""Stops and crashes a script at given steps, each once in a run. Lightning adds it to every Trainer by itself.

UPSETS is such as "7:stop 12:crash". During that step, which counts from 1, all ranks are warned or the last is killed.
"""

import os
import signal
from pathlib import Path

SIGNALS = {"stop": signal.SIGUSR1, "crash": signal.SIGKILL}
PLAN = dict(entry.split(":") for entry in os.environ.get("UPSETS", "").split())


def during(step, rank, ranks):
    upset, done = PLAN.get(str(step)), Path(f"upset-{step}-{rank}")
    if (upset == "stop" or (upset == "crash" and rank == ranks - 1)) and not done.exists():
        done.touch()
        signal.raise_signal(SIGNALS[upset])


def for_lightning():
    from lightning.pytorch import Callback

    class Upsets(Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            during(trainer.global_step + 1, trainer.global_rank, trainer.world_size)

    return [Upsets()] if PLAN else []


def for_transformers():
    from transformers import TrainerCallback

    class Upsets(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            during(state.global_step + 1, args.process_index, args.world_size)

    return Upsets()
