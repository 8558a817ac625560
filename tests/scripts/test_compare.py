"""`rehearse --compare` passes only where the steps after a resume are those without one."""

import sys

import pytest

from tests.rig import tools
from tests.rig.agent import OFFLINE, TORCHRUN, run

SCRIPT = tools.CHECKOUT / "tests/workloads/compared.py"


def compare(folder, *words, prefix=()):
    return run(*prefix, "bridge-agent", "rehearse", "--compare", "--stop-after=never", *words, cwd=folder)


def test_a_sound_script_agrees_and_can_then_finish(tmp_path):
    done = compare(tmp_path, "--compare-steps=6", "--finish", "--", sys.executable, SCRIPT, "none")
    assert done.returncode == 0, done.stderr
    assert "batches, losses and weights agree for 6 steps after the resume, from step 8 to 13" in done.stderr
    assert done.stdout.count("finished at") == 1 and "finished at 20 True" in done.stdout


def test_two_ranks_up_to_the_end_of_the_fit(tmp_path):
    done = compare(tmp_path, "--", *TORCHRUN, SCRIPT, "none", prefix=OFFLINE)
    assert done.returncode == 0, done.stderr
    assert "to 12 (the fit ended before all 20)" in done.stderr
    assert "finished at" not in done.stdout


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        ("batch", "at step 8: the batch differs"),
        ("loss", "at step 8: the loss is "),
        ("weights", "at step 9: the weights differ in net.2.bias;"),
    ],
)
def test_it_names_the_first_step_that_parts(tmp_path, fault, found):
    done = compare(tmp_path, "--", sys.executable, SCRIPT, fault)
    assert done.returncode == 1
    assert found in done.stderr and "rehearsal FAILED" in done.stderr


def test_a_loop_that_cannot_be_compared_does_not_pass(tmp_path):
    done = compare(tmp_path, "--stop-after=0.2s", "--", sys.executable, tools.CHECKOUT / "tests/workloads/count.py")
    assert done.returncode == 1
    assert "nothing was compared" in done.stderr
