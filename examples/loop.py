"""Any loop in one process, here a random walk: `python loop.py STEPS [SEED]`. With no agent around, it just runs."""

import random
import sys
import time
from pathlib import Path

from bridge_client import Bridge, Interrupted

random.seed(sys.argv[2] if sys.argv[2:] else "0")
step, steps, position = 0, int(sys.argv[1]), 0.0


def save(path):
    Path(path).write_text(str(position))


with Bridge(total_steps=steps) as bridge:
    if checkpoint := bridge.resume_checkpoint():
        step, position = checkpoint.step, float(Path(checkpoint.path).read_text())
    print(f"starting at step {step}", flush=True)
    bridge.keep_random_state()
    while step < steps:
        if bridge.stop_requested():
            bridge.request_requeue(bridge.save_checkpoint(save, step), step)
            raise Interrupted
        if bridge.save_requested():
            bridge.save_checkpoint(save, step)
        position += random.gauss(0, 1)
        time.sleep(0.05)  # in place of real work
        step += 1
    bridge.save_checkpoint(save, step, final=True)
print(f"finished at step {step}: position {position:.6f}")
