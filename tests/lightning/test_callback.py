"""The callback in one process: signals, stages, and which checkpoint is loaded."""

import importlib
import os
import signal
from pathlib import Path

import pytest
import torch

from bridge_client import BridgeError, Interrupted
from bridge_client.lightning import RequeueCallback, internals
from tests.lightning.fits import PLAIN, Killed, interrupt, kill, trainer, undisturbed
from tests.workloads.models import QUIET, At, Fit, Manual, Model, Rows, loader, pl


def saved(agent):
    return [Path(record["path"]) for record in agent.records("checkpoint")]


def test_with_no_agent_nothing_is_added_or_written(tmp_path):
    assert trainer().callbacks == []
    trainer(RequeueCallback(), default_root_dir=tmp_path).fit(Model(), loader())
    assert not list(tmp_path.iterdir())


def test_it_adds_itself_once_unless_switched_off(agent):
    reused = [RequeueCallback(dirpath="explicit")]
    for stage in "ab":
        os.environ["REQUEUE_BRIDGE_STAGE"] = stage
        pl.Trainer(callbacks=reused, max_steps=1, enable_checkpointing=False, **QUIET).fit(Model(), loader())
    os.environ["REQUEUE_BRIDGE_STAGE"] = "automatic"
    trainer().fit(Model(), loader())
    assert [path.parts[-4] for path in saved(agent)] == ["explicit", "explicit", "requeue-checkpoints"]
    os.environ["REQUEUE_BRIDGE_CALLBACK"] = "off"
    assert trainer().callbacks == []


def test_a_bad_signal_fails_at_construction():
    with pytest.raises(ValueError, match="such as USR1"):
        RequeueCallback(signal="USR3")


@pytest.mark.parametrize("source", ["agent", "environment", "option"])
def test_the_signal_and_the_handlers(start_agent, source):
    agent = start_agent(*["--warning-signal=USR2"] * (source == "agent")).join()
    os.environ.update(SLURM_JOB_ID="rehearsal", SLURM_NTASKS="1", SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    os.environ["MASTER_PORT"] = "1"
    chosen = signal.SIGUSR2 if source == "environment" else signal.SIGUSR1
    plugin = importlib.import_module(f"{pl.__name__}.plugins.environments").SLURMEnvironment(requeue_signal=chosen)
    callback = RequeueCallback(signal="USR2" if source == "option" else None)
    heard, numbers = [], (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)
    original = signal.signal(signal.SIGUSR2, lambda *_: heard.append(list(Path().rglob("*.ckpt"))))
    before = list(map(signal.getsignal, numbers))
    with pytest.raises(Interrupted):
        trainer(callback, At(2, lambda: signal.raise_signal(signal.SIGUSR2)), plugins=plugin).fit(Model(), loader())
    assert list(map(signal.getsignal, numbers)) == before
    signal.signal(signal.SIGUSR2, original)
    assert heard == [[]]
    assert [path.absolute() for path in Path().rglob("*.ckpt")] == saved(agent)


def test_a_stop_during_set_up_or_the_sanity_check_saves_nothing(agent):
    class SlowSetUp(Model):
        def prepare_data(self):
            signal.raise_signal(signal.SIGUSR1)

    for model, at in ((SlowSetUp(), At(0)), (Model(), At(1))):
        with pytest.raises(Interrupted):
            trainer(at).fit(model, loader(), loader())
        assert (model.seen, saved(agent)) == ([], [])
        agent.next_attempt()
    assert len(agent.records("request")) == 2


@pytest.mark.parametrize("action", ["test", "predict", "validate"])
def test_a_stop_after_the_fit_does_not_train_again(agent, action):
    first, logger = Model(), pl.loggers.CSVLogger(".")
    (fitted := trainer(At(12), logger=logger, limit_val_batches=0.0 if action != "validate" else 1.0)).fit(
        first, loader()
    )
    with pytest.raises(Interrupted):
        getattr(fitted, action)(first, loader())
    table = Path(logger.log_dir, "metrics.csv").read_text()
    assert "test" not in table and "val_epoch" not in table
    agent.next_attempt()
    (again := trainer()).fit(second := Model(), loader())
    assert (second.seen, again.global_step) == ([], 10)
    assert torch.equal(first.net[0].weight, second.net[0].weight)
    assert getattr(again, action)(second, loader())
    assert agent.finish() == 0


def test_a_second_unnamed_fit_is_kept_from_lightnings_own_requeue(agent):
    os.environ.update(SLURM_JOB_ID="rehearsal", SLURM_NTASKS="1", SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    (first := trainer()).fit(Model(), loader())
    first.save_checkpoint("hpc_ckpt_1.ckpt")
    with pytest.raises(Interrupted):
        trainer(At(2)).fit(model := Model(), loader())
    assert len(model.seen) == 2
    assert list(Path().glob("hpc_ckpt*")) == [Path("hpc_ckpt_1.ckpt")]


def test_after_a_finished_stage_the_script_sees_the_same(agent, tmp_path):
    seen = []
    for _ in range(2):
        metrics = (fit := Fit(PLAIN, tmp_path, 0).run()).trainer.callback_metrics
        seen.append((metrics["val"].item(), torch.rand(()).item()))
        agent.next_attempt(99)
    assert seen[0] == seen[1] and fit.model.seen == []


@pytest.mark.parametrize("by", ["handler", "callback"])
def test_answering_the_warning_with_should_stop_does_not_finish_the_stage(agent, by):
    def stop(*_):
        fitted.should_stop = True

    before = signal.signal(signal.SIGUSR1, stop if by == "handler" else lambda *_: None)
    # The second validation batch, or the third training batch.
    callbacks = [At(7)] if by == "handler" else [At(3), At(3, stop)]
    with pytest.raises(Interrupted):
        (fitted := trainer(*callbacks, num_sanity_val_steps=0)).fit(Model(), loader(), loader(4))
    signal.signal(signal.SIGUSR1, before)
    agent.next_attempt()
    (again := trainer()).fit(Model(), loader(), loader(4))
    assert again.global_step == 10


def test_another_model_is_never_given_these_weights(agent, tmp_path, capsys):
    interrupt(agent, Fit(PLAIN, tmp_path, 0, At(5)))
    trainer().fit(model := Manual(), loader())
    assert len(model.seen) == 10
    assert "the model's class was Model and is now Manual" in capsys.readouterr().err


def test_a_stray_checkpoint_of_lightnings_own_is_not_loaded(agent, capsys):
    (other := trainer(RequeueCallback(stage="other"))).fit(Model(), loader())
    other.save_checkpoint("hpc_ckpt_1.ckpt")
    os.environ.update(SLURM_JOB_ID="rehearsal", SLURM_NTASKS="1", SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    trainer().fit(model := Model(), loader())
    assert len(model.seen) == 10
    assert "not loading" in capsys.readouterr().err


def test_the_runs_checkpoint_beats_the_ckpt_path_that_it_began_from(agent):
    (pretrained := trainer(RequeueCallback(stage="pre"), max_epochs=1)).fit(Model(), loader())
    pretrained.save_checkpoint("pretrained.ckpt")
    with pytest.raises(Interrupted):
        trainer(At(2)).fit(Model(), loader(), ckpt_path="pretrained.ckpt")
    agent.next_attempt()
    trainer().fit(model := Model(), loader(), ckpt_path="pretrained.ckpt")
    assert len(model.seen) == 3


def test_a_damaged_checkpoint_falls_back_to_the_one_before(agent, tmp_path, capsys):
    expected, _, _ = undisturbed(PLAIN, tmp_path)
    for attempt in range(2):
        interrupt(agent, Fit(PLAIN, tmp_path / "run", attempt, At(3)))
    older, newer = saved(agent)
    content = bytearray(newer.read_bytes())
    content[len(content) // 2] ^= 1
    newer.write_bytes(content)
    assert Fit(PLAIN, tmp_path / "run", 9).run().outcome() == expected
    assert f"cannot resume from {newer}" in (said := capsys.readouterr().err)
    assert f"from {older}, exactly" in said


def test_with_all_checkpoints_gone_it_does_not_start_from_zero(agent, tmp_path):
    interrupt(agent, Fit(PLAIN, tmp_path, 0, At(5)))
    saved(agent)[0].unlink()
    with pytest.raises(BridgeError, match="gone or damaged"):
        Fit(PLAIN, tmp_path, 0).run()


def test_a_new_output_folder_for_each_attempt(agent, tmp_path):
    options = {"checkpointing": {"monitor": "val", "save_top_k": 2}}
    expected, _, _ = undisturbed(PLAIN, tmp_path, **options)
    for attempt in range(3):
        interrupt(agent, Fit(PLAIN, tmp_path / f"12-00-0{attempt}", attempt, At(4), **options))
    assert Fit(PLAIN, tmp_path / "13-00-00", 9, **options).run().outcome() == expected


def test_the_users_saves_teach_the_margin_before_the_first_stop(agent, tmp_path):
    with pytest.raises(Killed):
        Fit(PLAIN, tmp_path, 0, At(6, kill), checkpointing={"every_n_train_steps": 1}).run()
    assert [record["step"] for record in agent.records("checkpoint") if record["save_seconds"] > 0] == [1, 2, 3]


@pytest.mark.parametrize("workers", [0, 2])
def test_resuming_loads_none_of_the_skipped_samples(agent, workers):
    def data(name):
        return torch.utils.data.DataLoader(Rows(60, loads=name), 2, shuffle=True, num_workers=workers)

    with pytest.raises(Interrupted):
        trainer(At(25), max_epochs=1).fit(first := Model(), data("first"))
    agent.next_attempt()
    trainer(max_epochs=1).fit(Model(), data("second"))
    trained = {index for _, [batch] in first.seen for index in batch}
    assert sorted(map(int, Path("second").read_text().split())) == sorted(set(range(60)) - trained)


def test_another_batch_size_resumes_and_says_so_once(agent, capsys):
    with pytest.raises(Interrupted):
        trainer(At(10), max_epochs=1).fit(Model(), loader(60))
    agent.next_attempt()
    trainer(max_epochs=1).fit(model := Model(), loader(60, batch_size=4))
    assert len(model.seen) == 10
    assert capsys.readouterr().err.count("approximate: the batch size") == 1


def test_a_lightning_whose_loops_are_unknown_still_resumes(agent, monkeypatch, capsys):
    monkeypatch.setitem(internals._SEAMS, "train batch", "fit_loop.renamed")
    with pytest.raises(Interrupted):
        trainer(At(3), accumulate_grad_batches=2).fit(Model(), loader(12))
    agent.next_attempt()
    (again := trainer(accumulate_grad_batches=2)).fit(Model(), loader(12))
    assert again.current_epoch == 2
    assert "resumed at step 2" in (said := capsys.readouterr().err)
    assert said.count("approximate") == 1


def test_the_tuners_trials_are_not_the_run(agent):
    class Tunable(Model):
        lr = 0.1

    def tune_and_fit(*callbacks):
        tuned = trainer(*callbacks, limit_val_batches=0)
        pl.tuner.Tuner(tuned).lr_find(model := Tunable(), loader(), num_training=3, update_attr=False)
        model.seen.clear()
        tuned.fit(model, loader())
        return model

    with pytest.raises(Interrupted):
        tune_and_fit(At(7))
    [record] = agent.records("checkpoint")
    agent.next_attempt()
    assert len(tune_and_fit().seen) == 10 - record["step"] < 10


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return loader()


def test_lightning_cli(agent, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "fit", "--trainer.max_epochs=2", "--trainer.accelerator=cpu"])
    cli = importlib.import_module(f"{pl.__name__}.cli").LightningCLI
    with pytest.raises(Interrupted):
        cli(Model, Data, trainer_defaults={"callbacks": [At(3)]})
    agent.next_attempt()
    assert len(cli(Model, Data).model.seen) == 7
