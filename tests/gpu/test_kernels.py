"""Kernels with a random state of their own, and kernels that are not deterministic."""

import pytest

from tests.gpu.runs import LAST_STEP, SCRIPTS, TURN
from tests.rig.selection import full_except


@pytest.mark.parametrize("framework", full_except(SCRIPTS, "loop", "lightning"))
def test_periodic_saves_do_not_change_the_dropout_of_an_lstm(runner, framework):
    """cuDNN seeds it anew whenever the GPU's generator is written, even with the state that it has."""
    run = runner.rehearse(runner.script(framework, "--model=lstm", "--saves=2"), "--finish", "--save-every=0.2s")
    expected = runner.undisturbed(runner.script(framework, "--model=lstm", f"--turn={run.turn}")).steps()
    assert len(expected) > run.turn
    assert run.steps() == expected, run.log


@pytest.mark.parametrize("framework", full_except(SCRIPTS, "loop"))
def test_a_resume_names_the_dropout_of_an_lstm_just_where_it_is_lost(runner, framework):
    script = runner.script(framework, "--model=lstm")
    expected, run = runner.undisturbed(script).steps(), runner.rehearse([*script, "--stop"], "--finish")
    is_named = "cuDNN seeds the dropout inside LSTM anew" in run.log
    assert len(run.steps()) == LAST_STEP
    assert is_named == (run.steps() != expected) == (runner.device == "cuda"), run.log
    assert not (is_named and ", exactly" in run.log)


def first_difference(one, other):
    return next((mine["step"] for mine, theirs in zip(one, other) if mine != theirs), None)


def test_the_comparison_tells_the_truth_about_default_kernels(runner):
    """On a GPU, runs may agree or not. So the verdict is held against what the script itself saw in that rehearsal."""
    script = runner.script("lightning", "--model=attention", "--any-kernels")
    one, other = (runner.undisturbed(script).steps() for _ in range(2))
    run = runner.rehearse([*script, "--stop"], "--compare", "--compare-steps=6", statuses=(0, 1))
    unbroken, resumed = run.steps(attempt=1)[TURN:], run.steps(attempt=2)
    assert (len(one), len(other), len(unbroken), len(resumed)) == (LAST_STEP, LAST_STEP, 6, 6), run.log
    alone, compared = first_difference(one, other), first_difference(unbroken, resumed)
    print(f"\nwith default kernels and cudnn.benchmark, on {runner.device}:")
    for what, step in (("two undisturbed runs", alone), ("the two runs of --compare", compared)):
        print(f"  {what} {f'part at step {step}' if step else 'agree'}")

    run.expect(f"resumed at step {TURN} from ")
    if compared:
        run.expect(f"parts from the undisturbed one at step {compared}: ")
        run.expect("the script is not deterministic: .*its kernels are the likely cause")
        assert "the resume is at fault" not in run.log
    elif run.status:
        # The script sees only the weights, and an optimizer's state may part before they do.
        run.expect("the script is not deterministic")
    else:
        run.expect("batches, losses, weights, attributes and random state agree for 6 steps")
    assert run.status or not compared, run.log
    if runner.device == "cpu":
        assert (alone, compared, run.status) == (None, None, 0)
