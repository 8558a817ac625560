"""`make test-gpu` itself."""

import os
import subprocess
import sys
from pathlib import Path

from tests.rig.tools import CHECKOUT


def test_without_a_gpu_it_says_why_it_skipped_and_leaves_the_tools_alone(tmp_path):
    # The Python that the other targets would take.
    decoy = tmp_path / "venv/bin/python3"
    decoy.parent.mkdir(parents=True)
    decoy.write_text("#!/bin/sh\nexit 1\n")
    decoy.chmod(0o755)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environ = {"PATH": path, "REQUEUE_TEST_TOOLS": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "CI": "true"}
    done = subprocess.run(["make", "test-gpu"], cwd=CHECKOUT, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "no GPU: " in done.stdout
    summary = done.stdout.rpartition("\n=")[2]
    assert "skipped" in summary and "passed" not in summary
    assert sorted(tmp_path.rglob("*")) == [decoy.parents[1], decoy.parent, decoy]
