"""Periodic saves change nothing, and are as exact as a save at a stop."""

import random
import time

import numpy
import pytest
import torch

from bridge_client._ranks.stop_coordinator import StopCoordinator
from tests.lightning.fits import PLAIN, Killed, kill, trainer, undisturbed
from tests.rig.agent import run
from tests.rig.selection import full_except
from tests.workloads.models import CONFIGURATIONS, At, Fit, Model, loader, pl


@pytest.fixture
def always_due(monkeypatch):
    """In place of the agent's clock, which could not hit every step."""
    monkeypatch.setattr(StopCoordinator, "reached_save", lambda watch: True)


def steps_saved(agent, stage):
    return [one["step"] for one in agent.records("checkpoint") if one["stage"] == stage and "final" not in one]


# test_exact.py resumes every configuration. These differ in when a save may fall, or in what it could disturb.
IN_CI = (
    PLAIN,
    "accumulation",
    "early stopping",
    "batch sampler",
    "iterable",
    "stateful with workers",
    "swapped weights",
)


@pytest.mark.parametrize("name", full_except(CONFIGURATIONS, *IN_CI))
def test_a_save_at_every_step_changes_nothing_and_each_resumes(agent, always_due, tmp_path, capsys, name):
    options = {"num_sanity_val_steps": 0}
    expected, samples, batches = undisturbed(name, tmp_path, **options)
    whole = Fit(name, tmp_path / "whole", 0, stage="whole", **options).run()
    assert (whole.model.seen, whole.outcome()) == (samples, expected)
    assert len(steps_saved(agent, "whole")) >= whole.trainer.global_step - 2
    resumed = 0
    for n in range(2, batches + 1, 2):
        with pytest.raises(Killed):
            Fit(name, tmp_path / str(n), 0, At(n, kill), stage=str(n), **options).run()
        agent.next_attempt(99)
        if steps_saved(agent, str(n)):
            resumed += 1
            fit = Fit(name, tmp_path / str(n), 1000 + n, stage=str(n), **options).run()
            assert fit.model.seen == samples[len(samples) - len(fit.model.seen) :], f"killed at batch {n}"
            assert len(fit.model.seen) < len(samples) and fit.outcome() == expected, f"killed at batch {n}"
    assert resumed >= 2 and "periodic save failed" not in capsys.readouterr().err


class Draws(pl.Callback):
    def on_save_checkpoint(self, *_):
        torch.rand(1), random.random(), numpy.random.rand()


def test_a_hook_that_draws_random_numbers_at_a_save_changes_nothing(agent, always_due, tmp_path):
    expected = undisturbed(PLAIN, tmp_path)[0]["weights"]
    assert Fit(PLAIN, tmp_path, 0, Draws()).run().outcome()["weights"] == expected
    assert len(steps_saved(agent, "")) > 5


def test_the_users_checkpoints_are_the_same_ones(agent, always_due, tmp_path):
    options = {"checkpointing": {"monitor": "val", "save_top_k": 2, "save_last": True}}
    assert Fit(PLAIN, tmp_path / "ours", 0, **options).run().outcome() == undisturbed(PLAIN, tmp_path, **options)[0]
    ours, theirs = (sorted(path.name for path in (tmp_path / one).rglob("*.ckpt")) for one in ("ours", "undisturbed"))
    assert ours == theirs != []


def test_history_names_the_users_best_checkpoint_and_clean_leaves_it(agent, always_due, tmp_path):
    fit = Fit(PLAIN, tmp_path / "out", 0, checkpointing={"monitor": "val", "mode": "max", "save_last": True}).run()
    run_id, best = agent.environ["REQUEUE_BRIDGE_RUN"], fit.trainer.checkpoint_callback.best_model_path
    assert agent.finish() == 0
    assert run("bridge-agent", "history", run_id).stdout.splitlines()[-1] == f"best checkpoint: {best}"
    theirs = sorted((tmp_path / "out").glob("*/*/checkpoints/*"))
    assert run("bridge-agent", "clean", "--yes").returncode == 0
    assert list(map(str, tmp_path.glob(".requeue-bridge/**/*.ckpt"))) == [agent.records("checkpoint")[-1]["path"]]
    assert run("bridge-agent", "clean", "--yes", "--everything", run_id).returncode == 0
    assert theirs and all(path.exists() for path in theirs)


class Unpicklable(pl.Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["mine"] = lambda: None


def test_a_save_that_fails_is_a_warning(agent, always_due, tmp_path, capsys):
    expected = undisturbed(PLAIN, tmp_path)[0]
    assert Fit(PLAIN, tmp_path, 0, Unpicklable()).run().outcome() == expected
    assert "warning: a periodic save failed, and training goes on" in (said := capsys.readouterr().err)
    assert "pickle" in said and not agent.records("checkpoint") and not list(tmp_path.rglob("*.ckpt*"))


class Until(pl.Callback):
    def __init__(self, condition):
        self.condition = condition

    def on_train_batch_end(self, trainer, *_):
        time.sleep(0.02)
        trainer.should_stop = self.condition()


def test_the_agents_clock_brings_them_about_and_two_are_kept(start_agent, tmp_path):
    agent = start_agent("--save-every=0.2s").join()
    trainer(Until(lambda: len(steps_saved(agent, "")) >= 4), max_epochs=2000).fit(Model(), loader())
    assert len(steps_saved(agent, "")) >= 4 and len(list(tmp_path.rglob("*.ckpt"))) == 2
