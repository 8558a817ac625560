"""Runs a script unchanged, and gives it the warning signal at its third optimizer step of the first attempt."""

import itertools
import os
import runpy
import signal
import sys

from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)
if os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1":
    register_optimizer_step_post_hook(lambda *_: next(steps) == 3 and signal.raise_signal(signal.SIGUSR1))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
