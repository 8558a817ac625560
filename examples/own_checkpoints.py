"""A program that saves after each epoch and resumes by itself. It knows nothing of requeue-bridge."""

import argparse
import json
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--resume", type=Path)
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--epoch-seconds", type=float, default=5)
options = parser.parse_args()

state = json.loads(options.resume.read_text()) if options.resume else {"epoch": 0, "weight": 0.0}
print(f"starting after epoch {state['epoch']}", flush=True)
Path("out").mkdir(exist_ok=True)
while state["epoch"] < options.epochs:
    time.sleep(options.epoch_seconds)
    state = {"epoch": state["epoch"] + 1, "weight": state["weight"] + 0.2 * (3 - state["weight"])}
    Path("out/last.json").write_text(json.dumps(state))
    print(f"epoch {state['epoch']}: weight {state['weight']:.6f}", flush=True)
print(f"finished with weight {state['weight']:.6f}")
