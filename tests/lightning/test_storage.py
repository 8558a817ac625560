"""Where and how checkpoints and logs are written."""

import os
import tempfile
import time
import zipfile
from pathlib import Path

import fsspec
import pytest
import torch

from bridge_client import BridgeError, Interrupted
from bridge_client._protocol import checkpoints
from bridge_client.lightning import RequeueCallback
from tests.lightning.fits import PLAIN, Killed, interrupt, kill, trainer, undisturbed
from tests.rig import tools
from tests.rig.agent import run
from tests.rig.wait import until
from tests.workloads.models import QUIET, At, Fit, Model, loader, pl

plugins = pl.plugins.io


@pytest.fixture
def small_disk(tmp_path):
    tools.need(os.geteuid() == 0, "mounting a small disk needs root")
    (disk := tmp_path / "disk").mkdir()
    tools.call("mount", "-t", "tmpfs", "-o", "size=1M", "tmpfs", disk)
    yield disk
    tools.call("umount", "--lazy", disk)


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(2**21))


def fit(at, **options):
    trainer = pl.Trainer(callbacks=[At(at), RequeueCallback(**options)], max_epochs=2, logger=False, **QUIET)
    trainer.callbacks = [callback for callback in trainer.callbacks if callback not in trainer.checkpoint_callbacks]
    trainer.fit(model := Model(), loader())
    return model


def test_a_full_disk_is_a_clear_error_and_leaves_the_older_checkpoint(agent, small_disk):
    with pytest.raises(Interrupted):
        fit(3, dirpath=small_disk)
    agent.next_attempt()
    with pytest.raises(BridgeError, match=r"No space left.*Earlier checkpoints are untouched"):
        fill(small_disk)
        fit(3, dirpath=small_disk)
    assert len(list(small_disk.rglob("*ckpt"))) == 1
    agent.next_attempt(99)
    (small_disk / "filler").unlink()
    assert len(fit(0, dirpath=small_disk).seen) == 7


def test_a_read_only_folder_is_an_error_when_fit_starts(agent, small_disk):
    tools.call("mount", "-o", "remount,ro", small_disk)
    with pytest.raises(BridgeError, match=f"Read-only.*--container-mounts={small_disk}:{small_disk}"):
        fit(0, dirpath=small_disk)
    assert not agent.records("training")


def test_saving_needs_no_room_in_tmpdir(agent, small_disk, monkeypatch):
    fill(small_disk)
    monkeypatch.setattr(tempfile, "tempdir", str(small_disk))
    with pytest.raises(Interrupted):
        fit(3)
    assert len(agent.records("checkpoint")) == 1


def test_an_fsspec_url(agent, tmp_path):
    url = f"memory://bucket/{tmp_path.name}"
    for _ in range(3):
        with pytest.raises(Interrupted):
            fit(2, dirpath=url)
        agent.next_attempt()
    assert len(fit(0, dirpath=url).seen) == 4
    system, inner = fsspec.core.url_to_fs(url)
    assert len(system.find(inner)) == 2


class Slow(plugins.TorchCheckpointIO):
    def save_checkpoint(self, *arguments, **keywords):
        time.sleep(0.2)
        super().save_checkpoint(*arguments, **keywords)


def test_an_asynchronous_save_is_whole_before_the_request(agent, tmp_path):
    def options():
        return {"plugins": plugins.AsyncCheckpointIO(Slow()), "checkpointing": {"every_n_train_steps": 3}}

    expected, _, _ = undisturbed(PLAIN, tmp_path, **options())
    interrupt(agent, Fit(PLAIN, tmp_path / "run", 0, At(4), **options()))
    assert torch.load(agent.records("checkpoint")[-1]["path"], weights_only=True)["global_step"] == 2
    with pytest.raises(Killed):
        Fit(PLAIN, tmp_path / "run", 1, At(3, kill), **options()).run()
    agent.next_attempt(99)
    until(Path(agent.records("checkpoint")[-1]["path"]).exists)
    last = Fit(PLAIN, tmp_path / "run", 2, **options()).run()
    assert len(last.model.seen) == 7
    assert last.outcome() == expected


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_damage_to_a_save_of_the_scripts_own_is_found(agent, tmp_path, monkeypatch, capsys, is_asynchronous):
    def options():
        plugin = plugins.AsyncCheckpointIO() if is_asynchronous else None
        return {"plugins": plugin, "checkpointing": {"every_n_train_steps": 2, "save_top_k": -1}}

    # The model is tiny. And PyTorch can be told to leave out its CRCs, though then no asynchronous save is used.
    monkeypatch.setattr(checkpoints, "_END_BYTES", 64)
    if not is_asynchronous:
        monkeypatch.setattr(torch.serialization, "get_crc32_options", lambda: False)
    with pytest.raises(Killed):
        Fit(PLAIN, tmp_path / "run", 0, At(11, kill), **options()).run()
    agent.next_attempt(99)
    older, newer = (Path(record["path"]) for record in agent.records("checkpoint")[-2:])
    until(lambda: zipfile.is_zipfile(newer))
    weights = max(torch.load(newer, weights_only=False)["state_dict"].values(), key=torch.numel).numpy().tobytes()
    newer.write_bytes(newer.read_bytes().replace(weights, bytes(len(weights))))
    Fit(PLAIN, tmp_path / "run", 1, **options()).run()
    assert f"from {older}" in capsys.readouterr().err


@pytest.mark.parametrize("root", [".", "output"])
def test_git_sees_neither_the_checkpoints_nor_the_link_to_them(agent, tmp_path, root):
    trainer(RequeueCallback(), default_root_dir=root).fit(Model(), loader())
    assert list(tmp_path.glob(f"{root}/requeue-checkpoints/*/main/*-final.ckpt"))
    for words in (("init",), ("add", ".")):
        tools.call("git", *words)
    assert run("git", "ls-files").stdout.split() == ["agent.log", "env-1"]
