"""The trainer's trackers go on in the same run. W&B is offline, and MLflow writes to a folder."""

import os
import time
from pathlib import Path
from unittest import mock

import pytest

from bridge_client import Interrupted, automatic
from tests.huggingface.inside.trains import Killed, alone, crash, interrupt, kill, named, train
from tests.rig.logs import curves, wandb_runs
from tests.workloads.trainers import EACH_EPOCH, At, Regressor, tiny

SAVES = {"save_strategy": "steps", "save_steps": 2}


def make(output, *callbacks, to="tensorboard", **options):
    return tiny(output, *callbacks, report_to=to, logging_steps=1, **EACH_EPOCH, **options)


@pytest.fixture(autouse=True)
def another_node_each_time(monkeypatch):
    """The trainer names a run's folder after the second and the node."""
    from transformers import training_args
    from transformers.integrations import integration_utils

    for module in (training_args, integration_utils):
        monkeypatch.setattr(module, "default_logdir", lambda: f"runs/{time.monotonic_ns()}", raising=False)


def shown(output):
    [folder] = Path(output, "runs").iterdir()
    return {tag: curve for tag, curve in curves(folder).items() if not tag.endswith(("runtime", "per_second"))}


def expected(**options):
    with alone():
        train(make("undisturbed", **options))
    return shown("undisturbed")


def test_tensorboard_shows_one_run_after_crashes_and_stops(agent):
    crash(agent, make("run", At(2, kill), **SAVES))
    crash(agent, make("run", At(6, kill), **SAVES))
    interrupt(agent, make("run", At(2), **SAVES))
    train(make("run", **SAVES))
    assert shown("run") == expected(**SAVES)


def test_tensorboard_gets_what_is_logged_after_a_finished_fit(agent):
    train(make("run"))
    agent.next_attempt(99)
    train(trainer := make("run"))
    trainer.log({"test_loss": 1.0})
    found = shown("run")
    assert found.pop("test/loss") and found["train/loss"] == expected()["train/loss"]


@pytest.mark.full
def test_tensorboard_has_one_run_for_each_trial(agent):
    import optuna

    def search(at):
        trainer = make("run", at)
        trainer.model_init = lambda trial: Regressor()
        trainer.hyperparameter_search(
            lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.01, 0.1)},
            n_trials=2,
            backend="optuna",
            hp_name=lambda trial: f"trial-{trial.number}",
            sampler=optuna.samplers.RandomSampler(0),
        )

    with pytest.raises(Interrupted):
        search(At(13))
    agent.next_attempt()
    search(At())
    trials = [[step for step, _ in curves(one)["train/loss"]] for one in Path("run").glob("runs/*/trial-*")]
    assert trials == [list(range(1, 7))] * 2


@pytest.fixture
def wandb(agent, tmp_path):
    places = dict.fromkeys(("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(tmp_path))
    os.environ.update(places, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CONSOLE="off")
    import wandb

    # As the client bundle does at that import.
    automatic.wandb()
    wandb.setup(wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True))
    yield wandb
    wandb.finish()
    wandb.teardown()


def test_wandb_has_a_run_for_each_fit_also_one_that_is_handed_back(agent, wandb, tmp_path):
    def script(*callbacks):
        for stage, own in (("first", ()), ("second", callbacks)):
            with named(stage):
                train(make(stage, *own, to="wandb"))
            wandb.log({"after": 1})
            wandb.finish()

    with pytest.raises(Killed):
        script(At(2, kill))
    wandb.finish()
    agent.next_attempt(99)
    with pytest.raises(Interrupted):
        script(At(2))
    assert wandb.run is None
    agent.next_attempt()
    script(At())
    assert list(wandb_runs(tmp_path).values()) == [3, 3]


def test_wandb_takes_the_scripts_own_id(agent, wandb, tmp_path):
    interrupt(agent, make("run", At(2), to="wandb"))
    trainer = make("run", At(), to="wandb")
    with mock.patch.dict(os.environ, WANDB_RUN_ID="own"):
        wandb.teardown()
        train(trainer)
    assert wandb.run.id == "own"


def test_a_wandb_run_that_cannot_go_on_is_replaced(agent, wandb, tmp_path, monkeypatch, capsys):
    from wandb.sdk.wandb_init import _WandbInit

    interrupt(agent, make("run", At(2), to="wandb"))
    [deleted], init = wandb_runs(tmp_path), _WandbInit.init

    def refusing(self, settings, *arguments):
        if settings.run_id == deleted:
            raise wandb.errors.CommError("it was deleted")
        return init(self, settings, *arguments)

    monkeypatch.setattr(_WandbInit, "init", refusing)
    assert train(make("run", At(), to="wandb")).global_step == 6
    assert wandb.run.id != deleted and f"the W&B run {deleted} cannot go on" in capsys.readouterr().err


def test_wandb_opened_by_the_script_goes_on_until_its_config_changes(agent, wandb, capsys):
    def script(at, size, seen):
        with wandb.init(config={"size": size}) as run, pytest.raises(Interrupted):
            seen.append(run.id)
            train(make("run", at, to="wandb"))
        agent.next_attempt()

    # The list's length is a variable that differs.
    ids, sizes = [], iter((1, 1, 2))
    while size := next(sizes, None):
        script(At(1), size, ids)
    assert ids[0] == ids[1] != ids[2]
    assert f"has logged to the W&B run {ids[0]}, and now logs to a new one" in capsys.readouterr().err


def test_mlflow_has_one_run(agent, tmp_path):
    os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true")
    os.environ["MLFLOW_TRACKING_URI"] = f"file:{tmp_path}/mlruns"
    import mlflow

    interrupt(agent, make("run", At(2), to="mlflow", run_name="first"))
    train(make("run", At(), to="mlflow", run_name="second"))
    mlflow.flush_async_logging()
    client = mlflow.MlflowClient()
    [run] = client.search_runs(["0"])
    assert sorted(one.step for one in client.get_metric_history(run.info.run_id, "loss")) == list(range(1, 7))
    assert (run.info.status, run.data.params["run_name"]) == ("FINISHED", "first")
