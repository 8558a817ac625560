"""A loop with no PyTorch that runs until a file tells it otherwise: finish, crash, hang, stuck or no-room."""

import os
import sys
import time
from pathlib import Path

from bridge_client import Bridge, Interrupted


def write(path):
    if Path("no-room").exists():
        raise OSError(28, "No space left on device")
    while Path("stuck").exists():
        time.sleep(0.05)
    Path(path).write_text(str(step))


with Bridge() as bridge:
    checkpoint = bridge.resume_checkpoint()
    step = int(Path(checkpoint.path).read_text()) if checkpoint else 0
    print(f"training from {step} with {sys.argv[1:]} and {os.environ.get('RATE')}", flush=True)
    while not Path("finish").exists():
        if bridge.stop_requested():
            bridge.request_requeue(bridge.save_checkpoint(write, step), step)
            raise Interrupted
        if "--never-asks" not in sys.argv and bridge.save_requested():
            bridge.save_checkpoint(write, step)
        if Path("crash").exists():
            text = Path("crash").read_text()
            Path("crash").unlink()
            raise ValueError(text)
        while Path("hang").exists():
            time.sleep(0.05)
        time.sleep(0.05)
        step += 10 if "--seldom" in sys.argv else 1
    bridge.save_checkpoint(write, step, final=True)
