"""Other people's training code, unchanged: alone, and stopped once. Each fit has three epochs of twenty steps."""

import functools

import pytest

from tests.rig import libraries
from tests.rig.libraries import stopped
from tests.rig.selection import full

# Counted in batches of the process. Both fall in the middle of a second epoch.
IN_FIRST_FIT, IN_SECOND_FIT = 28, 88


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return functools.cache(lambda *command: libraries.alone(tmp_path_factory.mktemp("alone"), *command))


def assert_stopped_in_mid_epoch(run, fit):
    last = run.batches(1)[-1]
    assert (last["fit"], last["epoch"]) == (fit, 1) and 0 < last["batch"] < 19, run.log


def assert_same(run, reference, fits=1):
    assert len(reference.batches()) == 60 * fits
    assert run.batches() == reference.batches(), run.log
    assert run.result == reference.result, run.log


@pytest.mark.parametrize("script", [full("scvi_cells.py"), "webdataset_shards.py"])
def test_one_fit_resumes_exactly(tmp_path, alone, script):
    run = stopped(tmp_path, script, at=IN_FIRST_FIT)
    assert_stopped_in_mid_epoch(run, fit=1)
    assert_same(run, alone(script))
    assert run.resume() == "exactly"


@pytest.mark.parametrize(("script", "fits"), [full("neuralforecast_pair.py", 2), ("optuna_seeded.py", 3)])
def test_the_second_of_several_fits_resumes_exactly(tmp_path, alone, script, fits):
    run = stopped(tmp_path, script, at=IN_SECOND_FIT)
    assert_stopped_in_mid_epoch(run, fit=2)
    assert_same(run, alone(script), fits)
    assert run.resume() == "exactly"


@pytest.mark.full
def test_a_hydra_sweep_resumes_exactly_in_a_new_folder(tmp_path, alone):
    command = ("hydra_sweep.py", "--multirun", "rate=0.01,0.02,0.03")
    run = stopped(tmp_path, *command, at=IN_SECOND_FIT)
    assert_stopped_in_mid_epoch(run, fit=2)
    assert len(list(tmp_path.glob("multirun/*/*"))) == 2
    assert_same(run, alone(*command), fits=3)
    assert run.resume() == "exactly"


def test_unseeded_scvi_keeps_its_validation_cells(tmp_path):
    run = stopped(tmp_path, "scvi_cells.py", "--unseeded", at=IN_FIRST_FIT)
    assert_stopped_in_mid_epoch(run, fit=1)
    assert [batch["step"] for batch in run.batches()] == list(range(60))
    first, *later = (tmp_path / "validation-cells").read_text().splitlines()
    assert len(first.split()) == 40
    assert later == [first, first], run.log
    assert run.resume() == "exactly"


def test_each_trial_of_an_unseeded_search_trains_at_its_own_rate(tmp_path):
    """The stopped trial is lost, as Optuna never suggests its rate again. No other may take its checkpoint."""
    run = stopped(tmp_path, "optuna_stored.py", at=IN_SECOND_FIT)
    assert_stopped_in_mid_epoch(run, fit=2)
    trials = run.result["trials"]
    assert len(trials) == 3
    assert [trial["trained_at"] for trial in trials] == [[trial["rate"]] for trial in trials], run.log


@pytest.mark.parametrize("at", [IN_FIRST_FIT, full(40)], ids=["mid-epoch", "end of an epoch"])
def test_litdata_trains_every_step(tmp_path, alone, at):
    run = stopped(tmp_path, "litdata_stream.py", at=at)
    assert run.result["steps"] == 60, run.log
    assert_same(run, alone("litdata_stream.py"))
    assert run.resume() == "exactly"


def test_a_hugging_face_stream_keeps_its_shuffle_buffer(tmp_path, alone):
    run = stopped(tmp_path, "datasets_stream.py", at=IN_FIRST_FIT)
    assert_stopped_in_mid_epoch(run, fit=1)
    assert_same(run, alone("datasets_stream.py"))
    assert run.resume() == "exactly"
