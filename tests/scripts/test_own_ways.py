"""Lightning scripts that handle the warning, clear their output, or crash behind a pipe."""

import sys

import pytest

from tests.rig import tools
from tests.rig.agent import records, run

SCRIPT = tools.CHECKOUT / "tests/workloads/own_ways.py"
AGENT = ("bridge-agent", "rehearse", "--stop-after=never", "--finish", "--")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return run(sys.executable, SCRIPT, "none", cwd=tmp_path_factory.mktemp("alone"), check=True).stdout


@pytest.mark.parametrize("habit", ["has a handler", "sets a handler later", "clears its output"])
def test_it_trains_each_step_once_and_ends_with_the_same_weights(tmp_path, undisturbed, habit):
    done = run(*AGENT, sys.executable, SCRIPT, habit, cwd=tmp_path)
    assert [record["outcome"] for record in records(tmp_path, "end")] == ["requeued", "finished"], done.stderr
    assert done.stdout == undisturbed
    assert (tmp_path / "mine.ckpt").exists() == ("handler" in habit)
    [final] = tmp_path.glob(f"{'output/' * ('output' in habit)}requeue-checkpoints/*/main/*-final.ckpt")
    assert final.samefile(records(tmp_path, "checkpoint")[-1]["path"])


def test_a_crash_behind_a_pipe_fails_the_job(tmp_path):
    done = run(*AGENT, "bash", "-ec", f"{sys.executable} {SCRIPT} crashes 2>&1 | tee log", cwd=tmp_path)
    assert done.returncode == 1 and "failed: a training process raised AssertionError" in done.stderr
