"""Keeps the garbage collector from walking PyTorch's and Lightning's own objects again and again.

That is a quarter of the time that a small training process takes, and the tests start hundreds of them.
scripts/install-test-tools has every Python of the venv and the images import this, but only under pytest: the demo
and the benchmarks start as a user's script does.
"""

import gc
import sys

LARGE = ("torch", "lightning", "pytorch_lightning", "transformers", "transformers.trainer", "trl.trainer.sft_trainer")


def freeze_while_importing(phase, info):
    """What is made after the import, such as a Trainer and its workers, is collected as usual."""
    specs = (getattr(sys.modules.get(name), "__spec__", None) for name in LARGE)
    if phase == "stop" and any(getattr(spec, "_initializing", False) for spec in specs):
        gc.freeze()


gc.callbacks.append(freeze_while_importing)
