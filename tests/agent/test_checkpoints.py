"""Checkpoints on disks that fail, and those that a loop writes itself."""

import builtins
import errno
import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest

from bridge_client import Bridge, BridgeError
from bridge_client._storage import catalog
from tests.rig import tools
from tests.rig.agent import delete_state
from tests.rig.wait import until


def save(*steps, **options):
    with Bridge(**options) as bridge:
        found = bridge.resume_checkpoint()
        return found, [Path(bridge.save_checkpoint(lambda path: Path(path).write_text("x"), step)) for step in steps]


def resumed():
    with Bridge() as bridge:
        return bridge.resume_checkpoint().step


def fail_reads(patch, where, path, times):
    owner = builtins if where == "open" else os
    real, left = getattr(owner, where), iter(range(times))

    def failing(name, *arguments, **keywords):
        if str(name) == str(path) and next(left, None) is not None:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(name, *arguments, **keywords)

    patch.setattr(owner, where, failing)
    patch.setattr(catalog, "_PAUSES", (0.01,) * 6)


@pytest.mark.parametrize("where", ["open", "stat"])
def test_a_passing_error_of_the_disk_is_waited_out(agent, monkeypatch, where):
    _, paths = save(1, 2)
    agent.next_attempt(99)
    fail_reads(monkeypatch, where, paths[-1], 3)
    assert resumed() == 2


def test_what_could_not_be_read_is_never_pruned(agent, monkeypatch):
    _, paths = save(10, 20)
    agent.next_attempt(99)
    with monkeypatch.context() as patch:
        fail_reads(patch, "open", paths[-1], 1000)
        assert save(11, 12, 13)[0].step == 10
    agent.next_attempt(99)
    save(14, 15, 16)
    assert [path.stem[-2:] for path in sorted(paths[0].parent.glob("*.ckpt"))] == ["10", "20", "15", "16"]


def test_keep_may_be_more_than_the_agent_offers(agent):
    for steps in (range(1, 71), range(71, 106)):
        _, paths = save(*steps, keep=100)
        agent.next_attempt(99)
    assert sorted(int(path.stem[-8:]) for path in paths[0].parent.glob("*.ckpt")) == list(range(6, 106))


def test_a_folder_that_cannot_rename_is_refused_at_the_start(agent, tmp_path):
    tools.need(os.geteuid() == 0, "chattr needs root")
    (folder := tmp_path / "bucket" / os.environ["REQUEUE_BRIDGE_RUN"] / "main").mkdir(parents=True)
    try:
        tools.call("chattr", "+a", folder)
    except RuntimeError as error:
        tools.need(False, f"no folder can be made append-only here: {error}", optional=True)
    try:
        with pytest.raises(BridgeError, match="bucket cannot rename"), Bridge(dirpath=tmp_path / "bucket"):
            pass
    finally:
        tools.call("chattr", "-a", folder)


def write_own(path, text):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", text * 1000)


HARMS = {
    "torn": lambda path: os.truncate(path, 500),
    "emptied": lambda path: os.truncate(path, 0),
    "overwritten": lambda path: write_own(path, "another job's"),
}


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize("harm", HARMS)
def test_a_loops_own_checkpoint_is_checked(agent, tmp_path, harm, as_folder):
    with Bridge() as bridge:
        for step in (1, 2):
            write_own(file := tmp_path / f"{step}/model.pt", f"step {step}")
            bridge.record_checkpoint(file.parent if as_folder else file, step)
    agent.next_attempt(99)
    HARMS[harm](file)
    assert resumed() == json.loads(agent.call("status", "--json").stdout)["step"] == 1


def test_so_is_one_that_was_torn_before_it_was_recorded(agent, tmp_path):
    for step in (1, 2):
        write_own(file := tmp_path / f"{step}.pt", "weights")
        os.truncate(file, 500) if step == 2 else None
        assert agent.call("record", "--checkpoint", file, "--step", step).returncode == 0
    agent.next_attempt(99)
    assert resumed() == 1


def test_it_may_be_written_again_and_copied_and_its_folder_may_grow(agent, tmp_path):
    folder = tmp_path / "last"
    with Bridge() as bridge:
        for step in (1, 2):
            write_own(folder / "model.pt", f"step {step}")
            (folder / "train.log").write_text("so far")
            (folder / "best.json").write_text("0.5")
            bridge.record_checkpoint(folder, step)
    (folder / "train.log").write_text("so far, and more")
    (folder / "best.json").write_text("0.25")
    write_own(folder / "export.zip", "much larger" * 10)
    shutil.copytree(folder.rename(tmp_path / "backup"), folder, copy_function=shutil.copyfile)
    agent.next_attempt(99)
    assert resumed() == 2


def test_a_state_folder_that_is_deleted_in_mid_run_is_written_again(agent, tmp_path):
    save(1)
    agent.next_attempt(99)
    with Bridge() as bridge:
        bridge.resume_checkpoint()
        until(lambda: len(agent.records("training")) == 2)
        bridge.save_checkpoint(lambda path: Path(path).write_text("x"), 2)
        before = agent.records()
        delete_state(tmp_path)
        bridge.save_checkpoint(lambda path: Path(path).write_text("x"), 3)
    assert agent.records()[: len(before)] == before
    agent.wait_for("was deleted in mid-run")
    agent.next_attempt(99)
    assert (resumed(), os.environ["REQUEUE_BRIDGE_RUN"]) == (3, before[0]["run"])


def test_a_checkpoint_that_another_user_has_planted_is_not_loaded(agent):
    tools.need(os.geteuid() == 0, "acting as another user needs root")
    _, [mine] = save(1)
    agent.next_attempt(99)
    (planted := mine.with_name("attempt-0001-step-00000099.ckpt")).write_text("x")
    os.chown(planted, 20002, 20002)
    assert resumed() == 1
    agent.next_attempt(99)
    os.chown(mine.parent, 20002, 20002)
    with pytest.raises(BridgeError, match="belongs to another user"):
        resumed()
