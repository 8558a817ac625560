"""Whole training scripts, started by the agent."""

import sys

import pytest

from tests.rig import tools
from tests.rig.agent import records, run

WORKLOADS = tools.CHECKOUT / "tests/workloads"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_sigterm_to_every_process_ends_in_a_checkpoint(tmp_path, method):
    command = (sys.executable, WORKLOADS / "terminated.py", method)
    done = run("bridge-agent", "rehearse", "--stop-after=never", "--", *command, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (124, ""), done.stderr
    assert [record["step"] for record in records(tmp_path, "checkpoint")] == [1], done.stderr
    assert "Traceback" not in done.stderr
