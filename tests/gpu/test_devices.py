"""A process that draws on two GPUs, and a checkpoint that names another rank's GPU."""

import sys

import pytest

from tests.gpu.runs import LAST_STEP, WORKLOADS
from tests.rig.selection import full
from tests.rig.tools import CHECKOUT


def test_the_generator_of_a_second_gpu_is_restored(runner):
    """As `DataParallel` and `device_map="auto"` need it."""
    if runner.device == "cuda" and pytest.importorskip("torch").cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    runner.gpus, script = 2, runner.script("loop", "--second-gpu")
    expected, run = runner.undisturbed(script).steps(), runner.rehearse([*script, "--stop"], "--finish")
    assert len(expected) == LAST_STEP and run.steps(attempt=2)
    assert run.steps() == expected, run.log


@pytest.mark.parametrize("example", ["ddp.py", full("prefetch.py")])
def test_an_example_loads_nothing_onto_the_gpu_that_saved_it(runner, example):
    command = [sys.executable, WORKLOADS / "other_gpu.py", runner.device, CHECKOUT / "examples" / example, "6"]
    run = runner.rehearse(list(map(str, command)), "--finish")
    run.expect("the random state is restored")
    run.expect("finished at step 6")
