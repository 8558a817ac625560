"""What a fit keeps on the device besides its model, and what a resume adds to that."""

from tests.gpu.runs import TURN


def test_metrics_pinned_batches_and_persistent_workers_resume_in_mid_epoch(runner):
    script = runner.script("lightning", "--model=wide", "--workers")
    expected = runner.undisturbed(script)
    run = runner.rehearse([*script, "--stop"], "--finish")
    # The log does not say "exactly": the client cannot know that these workers draw no random numbers.
    run.expect(f"resumed at step {TURN} from ")
    assert (run.steps(attempt=1), run.steps(attempt=2)) == (expected.steps()[:TURN], expected.steps()[TURN:]), run.log
    # The first epoch's means take in the steps before the stop. The second has the same workers.
    assert [epoch["device"] for epoch in run.records("epochs")] == [runner.device] * 2
    assert run.records("epochs") == expected.records("epochs")
    if runner.device == "cuda":
        [usual], [resumed] = expected.records("memory"), run.records("memory", attempt=2)
        print(f"\npeak GPU memory: {usual['peak'] >> 20} MiB undisturbed, {resumed['peak'] >> 20} MiB after a resume")
        # A checkpoint that stayed on the GPU would add three times the weights, with Adam's state.
        assert resumed["peak"] < usual["peak"] + usual["weights"] / 2
