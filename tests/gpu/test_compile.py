"""A compiled model, across periodic saves, a stop and a resume."""

import pytest


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_ends_with_the_undisturbed_weights(runner, mode):
    if runner.device == "cpu" and mode == "reduce-overhead":
        pytest.skip("CUDA graphs are all that this mode adds")
    script = runner.script("lightning", f"--compile={mode}")
    run = runner.rehearse([*script, "--saves=1", "--stop"], "--finish", "--save-every=0.2s")
    expected = runner.undisturbed([*script, f"--turn={run.turn}"]).steps()
    run.expect(f"resumed at step {run.turn} from .*, exactly")
    assert (run.steps(attempt=1), run.steps(attempt=2)) == (expected[: run.turn], expected[run.turn :]), run.log
    # PyTorch falls back to plain execution, or does without CUDA graphs, with no error.
    [compiled] = run.records("compiled", attempt=2)
    assert compiled["graphs"] > 0 and compiled["skips"] == 0, run.log
