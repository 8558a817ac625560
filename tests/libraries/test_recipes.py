"""The files of docs/experiments.md, stopped once. Each fit has three epochs of twenty steps."""

import json

import pytest

from tests.rig import libraries, tools
from tests.rig.agent import records
from tests.rig.libraries import stopped

EXAMPLES = tools.CHECKOUT / "examples"


def assert_trained_once(run, fits):
    assert [batch["step"] for batch in run.batches()] == list(range(60)) * fits, run.log
    assert run.resume() == "exactly"


def test_each_fold_has_the_error_of_an_undisturbed_run(tmp_path, tmp_path_factory):
    run = stopped(tmp_path, EXAMPLES / "kfold.py", at=88)
    assert_trained_once(run, fits=3)
    assert run.result == libraries.alone(tmp_path_factory.mktemp("alone"), EXAMPLES / "kfold.py").result
    assert len({*run.result["errors"]}) == 3


def test_a_stored_search_takes_up_the_trial_that_was_stopped(tmp_path):
    run = stopped(tmp_path, EXAMPLES / "optuna_search.py", at=88)
    assert_trained_once(run, fits=3)
    assert [trial["state"] for trial in run.result] == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]
    first, cut_off, again, last = (trial["rate"] for trial in run.result)
    assert cut_off == again and len({first, again, last}) == 3


@pytest.fixture(scope="module")
def hydra_alone(tmp_path_factory):
    folder = libraries.alone(tmp_path_factory.mktemp("alone"), EXAMPLES / "hydra_app.py").folder
    [result] = folder.glob("outputs/20*/result.json")
    return json.loads(result.read_text())


@pytest.mark.parametrize(("arguments", "job"), [((), ""), (("--multirun", "rate=0.01"), "0")], ids=["run", "sweep"])
def test_hydra_has_one_folder_for_the_whole_run(tmp_path, hydra_alone, arguments, job):
    assert_trained_once(stopped(tmp_path, EXAMPLES / "hydra_app.py", *arguments, at=28), fits=1)
    [output] = (tmp_path / "outputs").iterdir()
    assert output.name == records(tmp_path, "start")[0]["run"]
    assert [path.name for path in (output / job).glob("lightning_logs/*/checkpoints/*")] == ["epoch=2-step=60.ckpt"]
    assert json.loads((output / job / "result.json").read_text()) == hydra_alone


def test_darts_keeps_the_best_model_from_before_the_stop(tmp_path, tmp_path_factory):
    run = stopped(tmp_path, EXAMPLES / "darts_forecast.py", at=48)
    assert_trained_once(run, fits=1)
    assert run.result == libraries.alone(tmp_path_factory.mktemp("alone"), EXAMPLES / "darts_forecast.py").result
    assert run.result["best"] != run.result["last"]
