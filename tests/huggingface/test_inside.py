"""Runs the tests in `inside`, whose own process is the workload."""

import sys
from pathlib import Path

import pytest

from tests.rig import hugging_face, tools
from tests.rig.agent import run
from tests.rig.selection import full_except

INSIDE = Path(__file__).parent / "inside"
RUNS = {
    "newest": ((tools.FINE_TUNING,), INSIDE, tools.CHECKOUT / "tests/contract"),
    "newest, further cases": ((tools.FINE_TUNING,), INSIDE, "-m", "full"),
    "version 4": (
        (tools.OLDER_TRANSFORMERS,),
        INSIDE / "test_exact.py",
        INSIDE / "test_logs.py",
        "-k",
        "a_stop and (best or accumulation or last) or tensorboard",
    ),
}


@pytest.mark.parametrize("name", full_except(RUNS, "newest", "version 4"))
def test_inside(tmp_path, name):
    packages, *words = RUNS[name]
    # The extras name a plugin that the older hub client lacks.
    env = {**hugging_face.environ(*packages), "TEST_TRANSFORMERS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = ("-q", "-p", "pytest_timeout", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/t")
    done = run(sys.executable, "-m", "pytest", *options, *words, cwd=tools.CHECKOUT, env=env)
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout + done.stderr
