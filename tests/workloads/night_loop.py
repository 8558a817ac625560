"""A chain of hashes with periodic saves, which starts in an instant and meets with `mishaps`."""

import hashlib
import os
from pathlib import Path

import mishaps

from bridge_client import Bridge, Interrupted


def write(path):
    Path(path).write_text(state)


try:
    with Bridge(dirpath=os.environ.get("CHECKPOINTS")) as bridge:
        checkpoint = bridge.resume_checkpoint()
        state, step = (Path(checkpoint.path).read_text(), checkpoint.step) if checkpoint else ("start", 0)
        mishaps.say(f"training from {step}")
        while step < mishaps.options.steps:
            if bridge.stop_requested():
                bridge.request_requeue(bridge.save_checkpoint(write, step), step)
                raise Interrupted
            if bridge.save_requested():
                bridge.save_checkpoint(write, step)
            mishaps.strike(step, 0)
            state, step = hashlib.sha256(state.encode()).hexdigest(), step + 1
finally:
    mishaps.tidy_up()
mishaps.say(f"result {state}")
mishaps.end()
