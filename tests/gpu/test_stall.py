"""How long training stands still for a periodic save. The figures are printed, and only the checkpoint is judged."""

import json
import shutil
import sys

from tests.gpu.runs import WORKLOADS
from tests.rig.tools import need

BYTES = {"cpu": 4 * 10**6, "cuda": 10 * 10**9}


def test_a_large_periodic_save_holds_the_state_of_its_step(runner):
    size = BYTES[runner.device]
    room = 2.2 * size
    need(shutil.disk_usage(runner.folder).free > room, f"{runner.folder} needs {room / 1e9:g} GB free; set TMPDIR")
    script = [sys.executable, str(WORKLOADS / "stall.py"), runner.device, str(size)]
    try:
        run = runner.rehearse(script, "--finish", "--save-every=0.2s")
        saved, resumed = (json.loads((run.folder / f"{name}.json").read_text()) for name in ("saved", "resumed"))
    finally:
        # pytest keeps the folders of its last three sessions.
        for path in list(runner.folder.rglob("*")):
            if path.is_file() and path.stat().st_size > size / 10:
                path.unlink()
    print(f"\nsaving {size / 1e9:g} GB from {runner.device} to {runner.folder}:")
    for what, seconds in saved["seconds"].items():
        print(f"  {seconds:8.3f} s  {what}")
    assert saved["step"] > 0 and "training waits while" not in run.log, run.log
    assert resumed == {"step": saved["step"], "right_bytes": size}, run.log
