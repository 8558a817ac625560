"""A resume with dropout and deterministic kernels, and one just after the GradScaler has skipped a step."""

import pytest

from tests.gpu.runs import LAST_STEP, TURN
from tests.rig.selection import full

COMPARE = ("--compare", "--compare-steps=6")
AGREE = f"random state agree for 6 steps after the resume, from step {TURN + 1} to {TURN + 6}"


@pytest.mark.parametrize(("framework", "model"), [("lightning", "dropout"), full("hugging_face", "gpt2")])
def test_a_trainer_with_dropout_passes_the_comparison(runner, framework, model):
    run = runner.rehearse(runner.script(framework, f"--model={model}", "--stop"), *COMPARE)
    run.expect(f"resumed at step {TURN} from .*, exactly")
    run.expect(AGREE)


def test_a_plain_loop_with_dropout_ends_with_the_undisturbed_weights(runner):
    """`--compare` does not take a loop with `Bridge`."""
    expected = runner.undisturbed(runner.script("loop")).steps()
    run = runner.rehearse(runner.script("loop", "--stop"), "--finish")
    assert len(expected) == LAST_STEP
    assert (run.steps(attempt=1), run.steps(attempt=2)) == (expected[:TURN], expected[TURN:]), run.log


@pytest.mark.parametrize("framework", ["lightning", full("hugging_face")])
def test_fp16_resumes_just_after_a_skipped_step(runner, framework):
    run = runner.rehearse(runner.script(framework, "--fp16", "--stop"), *COMPARE)
    run.expect(f"resumed at step {TURN} from .*, exactly")
    run.expect(AGREE)
    unbroken, resumed = run.steps(attempt=1), run.steps(attempt=2)
    before, skipped = unbroken[TURN - 2 : TURN]
    assert (skipped["weights"], skipped["scale"]) == (before["weights"], before["scale"] / 2)
    assert resumed[-1]["weights"] != skipped["weights"]
    assert resumed == unbroken[TURN:]


def test_a_loop_under_resumable_passes_the_comparison_after_a_skipped_step(runner):
    run = runner.rehearse(runner.script("resumable", "--fp16", "--stop"), "--compare", "--compare-steps=4")
    run.expect(f"resumed at step {TURN} from .*, exactly")
    run.expect("random state agree for 4 steps after the resume")
    unbroken, resumed = run.steps(attempt=1), run.steps(attempt=2)
    assert unbroken[TURN - 1]["scale"] == unbroken[TURN - 2]["scale"] / 2
    assert len(resumed) == 4 and resumed == unbroken[TURN + 1 :]
