"""Any loop in one process. With no agent around, it just runs."""

import sys
import time
from pathlib import Path

from bridge_client import Bridge, Interrupted

steps = int(sys.argv[1])


def save(path):
    Path(path).write_text(str(step))


with Bridge() as bridge:
    checkpoint = bridge.resume_checkpoint()
    step = int(Path(checkpoint.path).read_text()) if checkpoint else 0
    print(f"starting at step {step}", flush=True)
    while step < steps:
        if bridge.stop_requested():
            bridge.request_requeue(bridge.save_checkpoint(save, step), step)
            raise Interrupted
        if bridge.save_requested():
            bridge.save_checkpoint(save, step)
        time.sleep(0.05)  # the work
        step += 1
print(f"finished at step {step}")
