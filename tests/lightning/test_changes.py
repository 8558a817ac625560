"""A fit that has been edited between attempts: what counts as a change, and what --on-change does."""

import argparse
import shutil
import time
from datetime import datetime
from pathlib import Path

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from bridge_client import BridgeError, Interrupted
from tests.lightning.fits import Killed, alone, how_it_resumed, kill, trainer
from tests.workloads.models import At, Model, Rows, loader, pl


class Saves(Model):
    def __init__(self, lr=0.05, size=8, **more):
        super().__init__(size=size)
        self.save_hyperparameters()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Keeps(Model):
    """It never calls save_hyperparameters()."""

    def __init__(self, smoothing=0.1, lr=0.05):
        super().__init__()
        self.smoothing, self.options = smoothing, argparse.Namespace(lr=lr)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.options.lr)


def dropping(share):
    model = Model()
    model.net[1].p = share
    return model


def fit(model, *callbacks, data=None, **options):
    (fitted := trainer(*callbacks, **options)).fit(model, loader() if data is None else data)
    return fitted


def stop(agent, model, at=3, **options):
    with pytest.raises(Interrupted):
        fit(model, At(at), **options)
    agent.next_attempt()


@pytest.mark.parametrize(
    ("make", "before", "after", "named"),
    [
        (Saves, {"lr": 0.05}, {"lr": 0.01}, "lr was 0.05 and is now 0.01"),
        (Saves, {"size": 8}, {"size": 3}, "the model's shapes was 49 parameters"),
        (Saves, {"cfg": {"model": {"name": "a"}}}, {"cfg": {"model": {"name": "b"}}}, "cfg.model.name has changed"),
        (Saves, {"backbone": "org/small"}, {"backbone": "org/base"}, "backbone has changed"),
        (Saves, {f"x{n}": 0 for n in range(900)}, {f"x{n}": n // 899 for n in range(900)}, "the other settings"),
        (Saves, {"num_diffusion_steps": 1000}, {"num_diffusion_steps": 200}, "num_diffusion_steps was 1000"),
        (Saves, {"model_checkpoint": "bert-cased"}, {"model_checkpoint": "bert"}, "model_checkpoint has changed"),
        (Saves, {"drop_path": 0.1}, {"drop_path": 0.5}, "drop_path was 0.1 and is now 0.5"),
        (Saves, {"train_file": "a/x.csv"}, {"train_file": "b/x.csv"}, "train_file has changed"),
        (Saves, {"seed": "20240101"}, {"seed": "20240102"}, "seed was 20240101"),
        (Saves, {"strategy": "mean", "version": 1}, {"strategy": "max", "version": 2}, "strategy has changed; version"),
        (Saves, {"n_steps": 3, "steps": 3}, {"n_steps": 5, "steps": 4}, "n_steps was 3 and is now 5; steps was 3"),
        (
            Saves,
            {"scale": numpy.log1p, "x": None},
            {"scale": numpy.sqrt, "x": 1},
            "scale was log1p and is now sqrt; x was not set and is now 1",
        ),
        (Keeps, {"smoothing": 0.1}, {"smoothing": 0.2}, "smoothing was 0.1"),
        (Keeps, {"lr": 0.05}, {"lr": 0.01}, "options.lr was 0.05"),
        (dropping, {"share": 0.1}, {"share": 0.2}, "the model's layers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_changed_fit_trains_afresh_and_undoing_the_change_resumes(agent, capsys, make, before, after, named):
    stop(agent, make(**before))
    stop(agent, changed := make(**after), at=4)
    assert len(changed.seen) == 4
    assert named in (said := capsys.readouterr().err) and "resumed" not in said
    for settings, left in ((before, 7), (after, 6)):
        fit(model := make(**settings))
        assert (len(model.seen), how_it_resumed(capsys.readouterr().err)) == (left, "exactly")
        agent.next_attempt(99)


def test_a_named_stage_is_not_given_to_a_trial_with_another_rate(agent, monkeypatch):
    monkeypatch.setenv("REQUEUE_BRIDGE_STAGE", "trial-0")
    fit(Saves(lr=0.05))
    monkeypatch.setenv("REQUEUE_BRIDGE_STAGE", "trial-1")
    stop(agent, Saves(lr=0.04))
    for stage, rate in (("trial-0", 0.02), ("trial-1", 0.01)):
        monkeypatch.setenv("REQUEUE_BRIDGE_STAGE", stage)
        fitted = fit(model := Saves(lr=rate))
        assert (len(model.seen), fitted.optimizers[0].param_groups[0]["initial_lr"]) == (10, rate)


def test_times_names_of_the_run_and_limits_are_no_change(agent, tmp_path, capsys):
    def model(n):
        return Saves(
            run_name=f"tuesday{n}",
            output_dir=f"out{n}",
            cache=Path(f"cache-{time.time()}"),
            job_id=n,
            restore=None if n == 1 else agent.records("checkpoint")[0]["path"],
            began=time.time(),
            stamp=f"baseline_{datetime.now():%Y-%m-%d_%H-%M-%S.%f}",
            passes=n + 1,
            cfg=argparse.Namespace(batch_size=n, num_workers=n),
        )

    stop(agent, model(1), default_root_dir=tmp_path / "first")
    fit(again := model(2), default_root_dir=tmp_path / "second", max_epochs=3)
    assert (len(again.seen), how_it_resumed(said := capsys.readouterr().err)) == (12, "exactly")
    assert "passes was 2 and is now 3" in said and "run_name has changed" in said


def test_each_version_of_a_fit_logs_the_rate_that_it_trained_at(agent):
    stop(agent, Saves(lr=0.05), logger=pl.loggers.CSVLogger("logs"))
    fitted = fit(Saves(lr=0.01), logger=pl.loggers.CSVLogger("logs"))
    assert fitted.optimizers[0].param_groups[0]["initial_lr"] == 0.01
    rates = [path.read_text().split("lr: ")[1].split()[0] for path in sorted(Path("logs").rglob("hparams.yaml"))]
    assert rates == ["0.05", "0.01"]


def test_on_change_resume_applies_the_whole_change(start_agent, capsys):
    agent = start_agent("--on-change", "Resume").join()
    stop(agent, Saves(lr=0.05), at=7)
    with pytest.raises(BridgeError, match="Those weights do not fit"):
        fit(Saves(size=3))
    fitted = fit(model := Saves(lr=0.01))
    assert len(model.seen) == 3
    assert fitted.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01 / 4)
    assert "lr was 0.05 and is now 0.01" in how_it_resumed(capsys.readouterr().err)


def test_on_change_fail_trains_nothing(start_agent):
    agent = start_agent(env={"REQUEUE_BRIDGE_ON_CHANGE": "fail"}).join()
    stop(agent, Saves(lr=0.05))
    with pytest.raises(BridgeError, match=r"lr was 0.05 and is now 0.01. Undo the change"):
        fit(changed := Saves(lr=0.01))
    assert changed.seen == []
    fit(model := Saves(lr=0.05))
    assert len(model.seen) == 7
    # A further fit is no change.
    fit(further := Saves(lr=0.01))
    assert len(further.seen) == 10


def test_starting_over_is_no_progress(start_agent):
    agent = start_agent("--max-stalled-attempts=2").join()
    for attempt in (1, 2):
        stop(agent, Saves(lr=attempt / 100), at=attempt)
    with pytest.raises(Interrupted):
        fit(Saves(lr=0.03), At(9))
    assert agent.finish(75) == 124
    assert agent.records("end")[-1]["outcome"] == "stalled"


@pytest.mark.parametrize("after", [range(14), range(10, 20)], ids=["grown", "another split"])
def test_the_only_fit_resumes_with_other_data_and_says_so(agent, capsys, after):
    stop(agent, Model(), data=DataLoader(Subset(Rows(20), range(10)), 2))
    fitted = fit(model := Model(), data=DataLoader(Subset(Rows(20), after), 2))
    assert len(model.seen) == fitted.global_step - 3 == len(after) - 3
    assert "warning: the data has changed" in (said := capsys.readouterr().err)
    assert how_it_resumed(said).startswith("the data has changed")


def test_a_finished_fit_is_not_given_to_another_subset(agent):
    for first in (0, 10):
        fit(model := Model(), data=DataLoader(Subset(Rows(20), range(first, first + 10)), 2))
        assert len(model.seen) == 10
        agent.next_attempt(99)


def test_data_that_the_module_makes_is_checked_too(agent, capsys):
    class Splits(Model):
        def train_dataloader(self):
            # Only samples that come later differ.
            return DataLoader(Subset(Rows(20), [*range(9), 9 + agent.attempt]), 2)

    with pytest.raises(Interrupted):
        trainer(At(2)).fit(Splits())
    agent.next_attempt()
    trainer().fit(Splits())
    assert how_it_resumed(capsys.readouterr().err) == "the data has changed"


@pytest.mark.parametrize("passed_on", ["as they are", "through a file"])
def test_fine_tuning_starts_over_when_the_pretraining_has(agent, capsys, passed_on):
    def script(rate, at):
        pl.seed_everything(0)
        fit(pretrained := Saves(lr=rate))
        (tuned := Keeps()).net = pretrained.net
        if passed_on == "through a file":
            # As the best weights are, which are not the last.
            tuned.net.load_state_dict({name: value / 2 for name, value in pretrained.net.state_dict().items()})
        fit(tuned, At(at))
        return len(pretrained.seen), len(tuned.seen)

    with pytest.raises(Interrupted):
        script(0.05, at=3)
    agent.next_attempt()
    assert script(0.01, at=0) == (10, 10)
    assert capsys.readouterr().err.count("It trains afresh") == 2
    agent.next_attempt(99)
    assert script(0.01, at=0) == (0, 0)
    agent.next_attempt(99)
    assert script(0.05, at=0) == (0, 7)


@pytest.mark.parametrize("through", ["loaders", "a data module"])
def test_a_fit_never_validates_on_what_it_has_trained_on(agent, capsys, through):
    class Data(pl.LightningDataModule):
        def __init__(self):
            super().__init__()
            order = numpy.random.default_rng(agent.attempt).permutation(14).tolist()
            self.train, self.held_out = Subset(Rows(14), order[:10]), Subset(Rows(14), order[10:])

        def train_dataloader(self):
            return DataLoader(self.train, 2)

        def val_dataloader(self):
            return DataLoader(self.held_out, 2)

    def script(*callbacks):
        data = [Data()] if through == "a data module" else [Data().train_dataloader(), Data().val_dataloader()]
        trainer(*callbacks, num_sanity_val_steps=0).fit(model := Model(), *data)
        return len(model.seen)

    with pytest.raises(Interrupted):
        script(At(3))
    agent.next_attempt()
    assert script() == 10 and "It trains afresh" in capsys.readouterr().err


def reading(path):
    (rows := Rows(10)).path = path
    return {"data": DataLoader(rows, 2)}


class Penalised(Model):
    def training_step(self, batch, batch_idx):
        return 2 * self.loss(batch)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda: reading("de/train.csv"), "the training data: path has changed"),
        (lambda: {"data": loader(14)}, "the training data was 10 samples"),
        (lambda: {"data": DataLoader(reading("en/train.csv")["data"].dataset, 1)}, "batch_size was 2 and is now 1"),
        (lambda: {"max_epochs": 1}, "max_epochs was 2 and is now 1"),
        (lambda: {"precision": "bf16-mixed"}, "precision has changed"),
        (lambda: {"seed": 1}, "the seed was 0 and is now 1"),
        (lambda: {"kind": type("Model", (Penalised,), {})}, "the code that trains it has changed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_finished_run_that_is_submitted_with_an_edit_is_trained_again(start_agent, capsys, edit, named):
    def script(seed=0, kind=Model, **options):
        pl.seed_everything(seed)
        fit(model := kind(), **{**reading("en/train.csv"), **options})
        return len(model.seen)

    agent = start_agent().join()
    script()
    agent.submitted_again(start_agent)
    assert script(**edit()) > 0 and named in capsys.readouterr().err


@pytest.mark.parametrize(
    ("submitted", "given", "steps"),
    [
        (True, "epoch=0-step=5.ckpt", 15),
        (True, "epoch=1-step=10.ckpt", 7),
        (False, "epoch=0-step=5.ckpt", 7),
        (True, "copy", 15),
    ],
    ids=["an earlier one", "its own newest", "within a submission", "a copy of an earlier one"],
)
def test_a_ckpt_path_wins_where_the_user_has_changed_it_to_an_earlier_one(start_agent, capsys, submitted, given, steps):
    def script(at, ckpt_path=None):
        saves = pl.callbacks.ModelCheckpoint("own", save_top_k=-1)
        trainer(At(at), saves, max_epochs=4, enable_checkpointing=True).fit(
            model := Model(), loader(), ckpt_path=ckpt_path
        )
        return len(model.seen)

    agent = start_agent(*["--max-requeues=0"] * submitted).join()
    with pytest.raises(Interrupted):
        script(13)
    if submitted:
        agent.finish(75)
        (agent := start_agent(f"--run-id={agent.records('start')[0]['run']}")).attempt = 2
        agent.join()
    else:
        agent.next_attempt()
    shutil.copy("own/epoch=0-step=5.ckpt", "own/copy")
    # It is stopped once more, and then goes on from there.
    with pytest.raises(Interrupted):
        script(2, f"own/{given}")
    assert ("is passed over for the run's newest" in capsys.readouterr().err) == (steps == 7)
    agent.next_attempt()
    assert 2 + script(0, f"own/{given}") == steps


def test_a_twin_that_asks_for_its_last_checkpoint_does_not_get_a_finished_ones(agent):
    for seed in range(2):
        pl.seed_everything(seed)
        trainer().fit(model := Model(), loader(), ckpt_path="last")
        assert len(model.seen) == 10
        agent.next_attempt(99)


def test_the_last_finite_weights_outlive_a_checkpointer_that_keeps_only_its_newest(agent, capsys):
    def script(*callbacks):
        pl.seed_everything(0)
        saves = pl.callbacks.ModelCheckpoint("own", save_last=True)
        fit(model := Model(), saves, *(one(model) for one in callbacks), max_epochs=5, enable_checkpointing=True)
        return model.net[0].weight.tolist(), len(model.seen)

    with alone():
        expected, _ = script()
    with pytest.raises(Killed):
        script(lambda model: At(12, lambda: model.net[2].bias.data.fill_(float("nan"))), lambda _: At(23, kill))
    agent.next_attempt(99)
    assert script() == (expected, 15) and how_it_resumed(capsys.readouterr().err) == "exactly"


def test_a_finished_fit_whose_folder_the_script_deleted_trains_again(agent, tmp_path):
    fit(Saves(lr=0.01))
    stop(agent, Saves(lr=0.02))
    Path(agent.records("checkpoint")[0]["path"]).unlink()
    models = Saves(lr=0.01), Saves(lr=0.02)
    for model in models:
        fit(model)
    assert [len(model.seen) for model in models] == [10, 7]
