"""A chain of hashes, which starts in an instant and spends much of its time saving. Slow until `hurry` exists."""

import hashlib
import os
import sys
import time
from pathlib import Path

from bridge_client import Bridge, Interrupted


def write(path):
    with open(path, "w", buffering=1) as file:
        print(state, file=file)
        time.sleep(pace * 2)
        print(step, file=file)


with Bridge(dirpath=sys.argv[1]) as bridge:
    checkpoint = bridge.resume_checkpoint()
    state, step = Path(checkpoint.path).read_text().split() if checkpoint else ("start", "0")
    step = int(step)
    while step < 1000:
        time.sleep(pace := 0 if os.path.exists("hurry") else 0.1)
        state, step = hashlib.sha256(state.encode()).hexdigest(), step + 1
        if bridge.stop_requested():
            bridge.request_requeue(bridge.save_checkpoint(write, step), step)
            raise Interrupted
        if pace and step % 5 == 0:
            bridge.save_checkpoint(write, step)
print(f"result {state}")
