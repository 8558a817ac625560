"""A loop with no PyTorch, which starts in an instant. It counts until the run's last attempt."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from bridge_client import Bridge, Interrupted

parser = argparse.ArgumentParser()
parser.add_argument("--attempts", type=int, default=2, help="the attempt that finishes")
parser.add_argument("--save-seconds", type=float, default=0)
parser.add_argument("--periodic", action="store_true", help="save once, early in each attempt")
parser.add_argument("--deaf", action="store_true", help="never look for a stop")
parser.add_argument("--stuck", action="store_true", help="never advance")
parser.add_argument("--linger", action="store_true", help="after the request, ignore SIGTERM and stay")
parser.add_argument("--status", type=int, default=0, help="of the last attempt")
options = parser.parse_args()
attempt = int(os.environ["REQUEUE_BRIDGE_ATTEMPT"])


def say(text):
    sys.stdout.write(f"{text}\n")
    sys.stdout.flush()


def write(path):
    say(f"saving step {step}, last step at {stepped:.3f}")
    time.sleep(options.save_seconds)
    Path(path).write_text(str(step))


with Bridge() as bridge:
    checkpoint = bridge.resume_checkpoint()
    step = first = int(Path(checkpoint.path).read_text()) if checkpoint else 0
    stepped = time.time()
    while attempt < options.attempts:
        time.sleep(0.05)
        step, stepped = step + (not options.stuck), time.time()
        if first is not None:
            if options.periodic:
                bridge.save_checkpoint(write, step)
            say(f"counting from {first}")
            first = None
        if not options.deaf and bridge.stop_requested():
            bridge.request_requeue(bridge.save_checkpoint(write, step), step)
            if options.linger:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                time.sleep(3600)
            raise Interrupted
say(f"counted to {step}")
sys.exit(options.status)
