"""TensorBoard shows one run, with the curves of a fit that nothing disturbed."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from bridge_client._state import event_files
from tests.lightning.fits import PLAIN, Killed, alone, interrupt, kill
from tests.rig import tools
from tests.rig.logs import curves
from tests.rig.selection import full
from tests.workloads.models import At, Fit, pl, rows


class ByEpoch(pl.Callback):
    """A curve whose steps are not the trainer's."""

    def on_train_epoch_end(self, trainer, module):
        trainer.logger.log_metrics({"by epoch": 1.0}, 1000 * trainer.current_epoch)


def fit(folder, *callbacks, name=PLAIN, version=None, **options):
    loggers = [pl.loggers.TensorBoardLogger(folder, version=version), pl.loggers.CSVLogger(folder, "csv")]
    return Fit(name, Path(folder), 0, ByEpoch(), *callbacks, logger=loggers, **options)


def shown(folder):
    [events], [table] = Path(folder, "lightning_logs").iterdir(), Path(folder).glob("csv/*/metrics.csv")
    return curves(events), rows(table)


def expected(**options):
    with alone():
        fit("undisturbed", **options).run()
    return shown("undisturbed")


def crash(agent, one):
    with pytest.raises(Killed):
        one.run()
    agent.next_attempt(99)


def test_stops_leave_one_history(agent):
    for _ in range(2):
        interrupt(agent, fit("run", At(4)))
    fit("run").run()
    assert shown("run") == expected()


@pytest.mark.parametrize("name", [PLAIN, "accumulation"])
@pytest.mark.parametrize("saves", [{"every_n_train_steps": 2}, {}], ids=["in a step", "after an epoch"])
def test_the_steps_after_a_save_are_shown_once_and_its_own_is_kept(agent, name, saves):
    options = {"name": name, "checkpointing": saves, "max_epochs": 3}
    for at in (18, 2):
        crash(agent, fit("run", At(at, kill), **options))
    fit("run", **options).run()
    assert shown("run") == expected(**options)
    assert list(Path("run").glob("lightning_logs/*/events.out.undone.*"))


@pytest.mark.parametrize("version", [None, "given"])
def test_a_crash_before_the_first_checkpoint(agent, version):
    crash(agent, fit("run", At(9, kill), version=version))
    fit("run", version=version).run()
    assert shown("run") == expected()


def test_a_script_that_resumes_from_a_save_of_its_own_keeps_its_earlier_steps(agent):
    def launch(*callbacks):
        one = fit("run", *callbacks, version="given")
        one.trainer.fit(one.model, one.train, one.val, ckpt_path="own.ckpt" if os.path.exists("own.ckpt") else None)

    class SavesAndDies(pl.Callback):
        def on_train_batch_start(self, trainer, *arguments):
            if trainer.global_step == 7 and not os.path.exists("own.ckpt"):
                trainer.save_checkpoint("own.ckpt")
                kill()

    with pytest.raises(Killed):
        launch(SavesAndDies())
    agent.next_attempt(99)
    launch(SavesAndDies())
    assert [step for step, _ in curves("run/lightning_logs/given")["loss_step"]][:7] == list(range(7))


def test_each_fit_has_its_own_version_and_a_finished_one_loses_nothing(agent):
    def script(at):
        for stage in ("first", "second"):
            one = fit("run", At(at * (stage == "second"), kill), stage=stage).run()
            one.trainer.logger.log_metrics({f"after launch {agent.attempt}": 1.0})
            one.trainer.logger.finalize("success")

    with pytest.raises(Killed):
        script(4)
    agent.next_attempt(99)
    script(0)
    first, second = map(curves, sorted(Path("run/lightning_logs").iterdir()))
    assert first["loss_step"] == second["loss_step"] == expected()[0]["loss_step"]
    assert {"after launch 1", "after launch 2"} <= first.keys()


def test_logs_that_cannot_be_mended_do_not_end_training(agent, capsys):
    crash(agent, fit("run", At(9, kill), checkpointing={}))
    [events] = Path("run").rglob("*tfevents*")
    events.with_name(events.name.replace("tfevents", "undone")).mkdir()
    assert fit("run", checkpointing={}).run().trainer.global_step == 10
    assert "warning: the logs could not be kept (IsADirectoryError" in capsys.readouterr().err


def test_logs_that_were_deleted_begin_anew(agent):
    interrupt(agent, fit("run", At(4)))
    shutil.rmtree("run/lightning_logs")
    fit("run").run()
    assert [step for step, _ in shown("run")[0]["loss_step"]] == list(range(2, 10))


@pytest.mark.parametrize("package", ["torch.utils.tensorboard", full("tensorboardX")])
def test_later_events_and_a_torn_one_are_set_aside(tmp_path, monkeypatch, package):
    if package == "tensorboardX":
        tools.installed(tools.LIBRARIES)
        monkeypatch.setattr("sys.path", [*sys.path, str(tools.LIBRARIES)])
    with pytest.importorskip(package).SummaryWriter(str(tmp_path)) as writer:
        [path] = map(Path, event_files.of(writer))
        for step in range(4):
            writer.add_scalar("loss", 1.0, step, walltime=1e10 + step)
    path.write_bytes(whole := path.read_bytes()[:-3])
    for last in (2e10, 1e10 + 1):
        event_files.set_aside(str(path), last)
    assert curves(tmp_path) == {"loss": [(0, 1.0), (1, 1.0)]}
    assert sum(one.stat().st_size for one in tmp_path.iterdir()) == len(whole)
