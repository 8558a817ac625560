"""With no seed: a fit, and then some draws. From the second of its three attempts on, a loop follows that saves."""

import os
import random
import sys
from pathlib import Path

import numpy
import torch
from models import QUIET, Model, loader, pl

from bridge_client import Bridge

pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, **QUIET).fit(Model(), loader())
print(random.random(), numpy.random.rand(), numpy.random.default_rng().random(), torch.rand(1).item())
if os.environ["REQUEUE_BRIDGE_ATTEMPT"] != "1":
    with Bridge() as bridge:
        bridge.save_checkpoint(lambda path: Path(path).write_text("whole"), 1)
sys.exit(0 if os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "3" else 9)
