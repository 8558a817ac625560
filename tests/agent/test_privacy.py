"""What a colleague can do with a run's files, and what git sees of them."""

import json
import os
import struct
import sys
from pathlib import Path

import pytest

from bridge_client import Bridge
from bridge_client._state import parts
from host_agent.core.job import Job, Site
from host_agent.delivery import bundle
from host_agent.ledger.identity import Finder
from host_agent.rehearsal.scheduler import Rehearsal
from tests.rig import tools
from tests.rig.agent import delete_state, run
from tests.rig.wait import until

COLLEAGUE = 20002
# rwx for the owner, the colleague, the group, the mask and all others.
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", tag, 7, COLLEAGUE) for tag in (1, 2, 4, 16, 32))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A group's folder, under a umask that lets the group write."""
    tools.need(os.geteuid() == 0, "acting as another user needs root")
    (folder := tmp_path / "project").mkdir()
    os.chown(folder, 0, COLLEAGUE)
    folder.chmod(0o2775)
    monkeypatch.setenv("HOME", str(tmp_path))
    before = os.umask(0o002)
    yield folder
    os.umask(before)


def as_colleague(folder, *argv):
    return run(*argv, cwd=folder, user=COLLEAGUE, group=COLLEAGUE, extra_groups=[])


def open_files(folder, how="-readable"):
    """By name, so also in a folder that cannot be listed."""
    paths = (path for path in folder.rglob("*") if path.name not in (".gitignore", "agent.log"))
    names = [path.relative_to(folder) for path in paths if how == "-writable" or path.is_file()]
    found = as_colleague(folder, "find", *names, "-maxdepth", "0", how).stdout.split()
    return {name for name in found if not name.startswith("env-")}


def staged(folder):
    git = ("git", f"--git-dir={folder.parent}/git", f"--work-tree={folder}")
    for words in (("init",), ("add", ".")):
        run(*git, *words, cwd=folder, check=True)
    return {
        name for name in run(*git, "ls-files", cwd=folder).stdout.split() if not name.startswith(("env-", "agent."))
    }


def write(path):
    Path(path).write_text("weights")


def train(project, **options):
    """Returns the final model. A colleague looks while each save is under way."""

    def write_and_look(path):
        write(path)
        assert not [name for name in open_files(project) if "partial" in name]

    with Bridge(**options) as bridge:
        bridge.resume_checkpoint()
        bridge.keep_random_state()
        bridge.save_checkpoint(write_and_look, 1)
        return os.path.relpath(bridge.save_checkpoint(write_and_look, 2, final=True), project)


@pytest.mark.parametrize(("umask", "acl"), [(0o022, False), (0o002, False), (0, False), (0o077, True)])
def test_only_the_final_model_is_open(project, start_agent, umask, acl):
    os.umask(umask)
    if acl:
        try:
            os.setxattr(project, "system.posix_acl_default", ACL)
        except OSError as error:
            tools.need(False, f"no ACLs here: {error}", optional=True)
    shows_umask = f"{sys.executable} -c 'import os, random; random.random(); print(\"umask\", os.umask(0))'"
    puppet = f"{shows_umask}; env -0 > env.tmp && mv env.tmp env-1 && read -r status"
    agent = start_agent(folder=project, command=("bash", "-c", puppet), env={"HOME": str(project)}).join()
    final = train(project)
    assert list(project.glob(".requeue-bridge/checkpoints/*/starts/*/*"))
    assert open_files(project) == {final}
    assert agent.finish() == 0 and f"umask {umask}\n" in agent.log
    assert open_files(project) == {final} and open_files(project, "-writable") <= {final}
    (usual := project / "usual").touch()
    assert (project / final).stat().st_mode == usual.stat().st_mode
    assert not [name for name in staged(project) if not name.startswith(".local/") and name != "usual"]


def test_a_save_that_is_called_final_later_is_opened_and_umask_077_opens_nothing(project, start_agent):
    start_agent(folder=project).join()
    with Bridge() as bridge:
        bridge.record_checkpoint(path := bridge.save_checkpoint(write, 1), 1, final=True)
        os.umask(0o077)
        bridge.save_checkpoint(write, 2, final=True)
    assert open_files(project) == {os.path.relpath(path, project)}


def test_the_users_own_folders_keep_their_modes_and_stay_in_git(project, start_agent):
    own = {f"{folder}/mine" for folder in ("runs/x", "runs/board", "jobs", "checkpoints/x", "saves/x", "saves")}
    for name in own:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).touch()
    modes = {path: path.stat().st_mode for path in (project, *project.rglob("*"))}
    agent = start_agent("--state-dir=.", "--run-id=x", folder=project).join()
    final = train(project, dirpath=project / "saves")
    assert agent.finish() == 0
    assert {path: path.stat().st_mode for path in modes} == modes
    assert staged(project) == own and open_files(project) == {final, *own}


@pytest.mark.parametrize("state", [".requeue-bridge", "state"])
def test_what_an_earlier_release_left_open_is_closed_by_any_later_run(project, start_agent, state):
    agent = start_agent(f"--state-dir={state}", folder=project).join()
    final = train(project, dirpath=project / "requeue-checkpoints")
    assert agent.finish() == 0
    for path in list(project.rglob(".gitignore")):
        path.unlink()
    tools.call("chmod", "-R", "g+rwX,o+rX", project)
    assert len(open_files(project)) > 100
    (project / "env-1").unlink()
    later = start_agent(f"--state-dir={state}", folder=project).join()
    until(lambda: not (project / state / "runs/.tightening").exists())
    assert later.finish() == 0
    assert open_files(project) == {final} and open_files(project, "-writable") <= {final, "state"}
    assert not staged(project)


def test_our_state_in_the_frameworks_own_checkpoint_is_private(project):
    (project / "checkpoint-3").mkdir()
    write(project / "checkpoint-3/model.safetensors")
    parts.write_rank(f"{project}/checkpoint-3/requeue-bridge", 0, b"attributes")
    assert open_files(project) == staged(project) == {"checkpoint-3/model.safetensors"}


def test_a_state_folder_that_is_written_again_is_private_again(project, start_agent):
    agent = start_agent(folder=project).join()
    with Bridge() as bridge:
        bridge.resume_checkpoint()
        until(lambda: agent.records("training"))
        bridge.save_checkpoint(write, 1)
        delete_state(project)
        bridge.save_checkpoint(write, 2)
    assert agent.records("start") and agent.finish() == 0
    assert open_files(project) == open_files(project, "-writable") == staged(project) == set()


@pytest.mark.parametrize("harm", [lambda path: path.chmod(0o664), lambda path: os.chown(path, COLLEAGUE, -1)])
def test_a_bundle_that_another_user_could_have_changed_is_not_run(project, harm):
    first = bundle.build(project, {})
    run(sys.executable, "-c", "import bridge_client.cli", cwd=first / "python", check=True)
    assert bundle.build(project, {}) == first
    harm(first / "python/sitecustomize.py")
    assert first != bundle.build(project, {}) == bundle.build(project, {})


def test_a_jobs_marker_has_no_argument_and_an_old_one_still_leads_to_its_run(tmp_path):
    def begin(restarts):
        job = Job("7", ("7",), 0, "/", 100 * restarts, restarts=restarts, command="train.sh --key=hunter2")
        found = Finder(job, Site(), Rehearsal(), None, {}).begin(tmp_path)
        found.file.unlink()
        return found

    first, second = begin(0), begin(1)
    assert "hunter2" not in first.marker.read_text()
    second.marker.write_text(json.dumps({"run": first.run.id, "restarts": 1, "command": "train.sh --key=hunter2"}))
    assert first.run.id == second.run.id == begin(2).run.id


def test_clean_leaves_nothing_of_the_run(project, start_agent):
    agent = start_agent("--run-id=x", "--no-hooks", folder=project).join()
    train(project, dirpath=project / "saves")
    assert agent.finish() == 0
    run("bridge-agent", "clean", "--everything", "--yes", "x", cwd=project, check=True)
    left = {str(path.relative_to(project)) for path in (*project.glob("*/*"), *project.glob("*/*/*"))}
    assert left == {f".requeue-bridge/{name}" for name in (".gitignore", "runs", "jobs", "checkpoints")}
