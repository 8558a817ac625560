"""Watches and stops a script from outside: with this folder on PYTHONPATH, Lightning adds it to every Trainer.

PROBE_LOG names a file that gets a line for each batch that rank 0 trains. In the first attempt, the process warns
itself during its PROBE_AT-th batch; or, if PROBE_GATE names a file, it waits there until that exists.
"""

import itertools
import json
import os
import signal
import time

ATTEMPT = int(os.environ.get("REQUEUE_BRIDGE_ATTEMPT", 0))
FITS, BATCHES = itertools.count(1), itertools.count(1)


class Hooks:
    def setup(self, trainer, pl_module, stage):
        if stage == "fit":
            self.fit = next(FITS)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.is_global_zero:
            place = {"fit": self.fit, "step": trainer.global_step, "epoch": trainer.current_epoch, "batch": batch_idx}
            with open(os.environ["PROBE_LOG"], "a") as log:
                log.write(json.dumps({"attempt": ATTEMPT, **place}) + "\n")
        if ATTEMPT == 1 and next(BATCHES) == int(os.environ["PROBE_AT"]):
            interrupt()


def interrupt():
    if gate := os.environ.get("PROBE_GATE"):
        print("at the gate", flush=True)
        while not os.path.exists(gate):
            time.sleep(0.05)
    else:
        signal.raise_signal(signal.SIGUSR1)


def for_lightning():
    from lightning.pytorch import Callback

    return type("StepProbe", (Hooks, Callback), {})()


def for_pytorch_lightning():
    from pytorch_lightning import Callback

    return type("StepProbe", (Hooks, Callback), {})()
