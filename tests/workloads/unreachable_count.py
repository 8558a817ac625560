"""Its worker counts where nothing can reach, so a resume needs a replay. The argument is its first sample's seconds."""

import os
import signal
import sys
import time

import torch
from models import QUIET, At, Model, Rows, pl

IS_FIRST = os.getenv("REQUEUE_BRIDGE_ATTEMPT") == "1"


class Counts(Rows):
    def __getitem__(self, index):
        os.environ["CALLS"] = str(calls := int(os.environ.get("CALLS", 0)) + 1)
        time.sleep(float(sys.argv[1]) * (IS_FIRST and calls == 1))
        return index, super().__getitem__(index)[1] + calls


pl.seed_everything(0)
warning = At(3 * IS_FIRST, lambda: signal.raise_signal(signal.SIGUSR1))
trainer = pl.Trainer(max_epochs=2, callbacks=[warning], logger=False, enable_checkpointing=False, **QUIET)
trainer.fit(Model(), torch.utils.data.DataLoader(Counts(12, augment=True), 2, shuffle=True, num_workers=1))
