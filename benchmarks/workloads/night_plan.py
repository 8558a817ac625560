"""What the goodput benchmark's scripts share: the pace, the faults, and their notes. Import it first."""

import datetime
import hashlib
import json
import os
import signal
import threading
import time
from pathlib import Path

PLAN = json.loads(Path("plan.json").read_text())
DISK, TIMEOUT = Path(PLAN["disk"]), datetime.timedelta(seconds=PLAN.get("hang_seconds", 0))
RANK = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
TABLES, BATCHES = 2, 1000
_saves = []


def _crash():
    raise RuntimeError("the night's error")


_FAULTS = {"crash": _crash, "kill": lambda: signal.raise_signal(signal.SIGKILL), "hang": threading.Event().wait}


def _note(name, *words):
    if RANK == 0:
        with open(name, "a") as file:
            print(*words, file=file)


def step_begins(step):
    _note("steps", time.time(), step)
    if RANK and (fault := PLAN["faults"].get(str(step))) in _FAULTS and not os.path.exists(fault):
        Path(fault).touch()
        _FAULTS[fault]()
    # As on a GPU, the host mostly waits.
    time.sleep(PLAN["step_seconds"] * wants_saves())


def wants_saves():
    """An undisturbed run times a few, and then only has its weights to find."""
    return len(_saves) < PLAN.get("most_saves", float("inf"))


def saved(stall, write):
    _saves.append(write)
    _note("saves", stall, write)


def finish(model):
    if RANK == 0:
        weights = b"".join(one.detach().numpy().tobytes() for one in model.parameters())
        Path("result").write_text(hashlib.sha256(weights).hexdigest())


_note("steps", time.time(), "start")
