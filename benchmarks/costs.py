"""The costs that the benchmarks have measured, kept for the simulated week."""

import json
from pathlib import Path

PATH = Path(__file__).with_name("costs.json")


def read(path=PATH):
    return json.loads(path.read_text()) if path.exists() else {}


def write(part, seconds, path=PATH):
    rounded = {name: round(value, 3) for name, value in seconds.items()}
    path.write_text(json.dumps({**read(path), part: rounded}, indent=2) + "\n")
