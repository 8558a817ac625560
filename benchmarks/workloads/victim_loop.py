"""A chain of hashes, which starts in an instant and spends much of its time saving. Slow until `hurry` exists."""

import hashlib
import sys
import time
from pathlib import Path

import flags

from bridge_client import Bridge, Interrupted


def write(path):
    with open(path, "w", buffering=1) as file:
        print(state, file=file)
        time.sleep(0.2)
        print(step, file=file)


with Bridge(dirpath=sys.argv[1]) as bridge:
    checkpoint = bridge.resume_checkpoint()
    state, step = Path(checkpoint.path).read_text().split() if checkpoint else ("start", "0")
    step = int(step)
    while step < 3000:
        flags.step(0.1)
        state, step = hashlib.sha256(state.encode()).hexdigest(), step + 1
        if bridge.stop_requested():
            bridge.request_requeue(bridge.save_checkpoint(write, step), step)
            raise Interrupted
        if bridge.save_requested():
            bridge.save_checkpoint(write, step)
print(f"result {state}")
