"""`status`, `save`, `stop`, `history` and `clean` on a live rehearsal. tests/cluster has what needs Slurm."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from bridge_client import Bridge
from host_agent import cli
from tests.rig.agent import BIN, run
from tests.rig.tools import CHECKOUT, need
from tests.rig.wait import until

WEEK = (sys.executable, CHECKOUT / "tests/workloads/week.py")


@pytest.fixture
def start(start_agent):
    def start(*options, command=WEEK):
        agent = start_agent("--run-id=week", *options, command=command)
        agent.wait_for("training from" if command[1] == WEEK[1] else "attempt 1")
        return agent

    return start


def tell(*words, **options):
    """With no Slurm on the PATH, whatever this machine has."""
    return run("bridge-agent", *words, timeout=120, env={"PATH": str(BIN)}, **options)


def status_once(holds):
    return until(
        lambda: holds(row := json.loads(tell("status", "week", "--json").stdout)) and row, 60, lambda: "status"
    )


def test_status_follows_a_run_from_its_start_to_its_end(start):
    agent = start("--save-every=off")
    first = status_once(lambda row: row["steps_per_second"])
    assert (first["state"], first["stage"], first["checkpoint"]) == ("training", "main", None)
    assert first["unsaved_steps"] == first["step"] > 0 and 0 < first["steps_per_second"] < 30

    saved = tell("save", "week")
    step = int(Path(path := saved.stdout.split()[-1]).read_text())
    assert step >= first["step"] and agent.records("checkpoint")[-1]["path"] == path
    later = status_once(lambda row: row["step"] > step)
    assert (later["checkpoint"], later["unsaved_steps"]) == (path, later["step"] - step)
    assert later["unsaved_seconds"] <= later["checkpoint_age_seconds"]
    text = tell("status", "week").stdout
    assert all(
        words in text
        for words in ("training", "steps/s", "a crash would lose", "periodic saves:", path, "age of this status")
    )
    assert [row["run"] for row in json.loads(tell("status", "--json").stdout)] == ["week"]

    agent.process.send_signal(signal.SIGSTOP)
    assert status_once(lambda row: row["news_age_seconds"] > 2)["state"] == "training"
    agent.process.send_signal(signal.SIGCONT)
    Path("finish").touch()
    assert agent.wait() == 0 and len(agent.records("checkpoint")) == 2
    assert status_once(bool)["state"] == "finished" and "no run of yours is alive" in tell("status").stdout
    assert "has ended (finished)" in tell("save", "week").stderr and "has finished" in tell("resume", "week").stderr
    whole = json.loads(tell("history", "week", "--json").stdout)
    assert whole["final_model"] == agent.records("checkpoint")[-1]["path"] and 0 < whole["goodput"] < 1
    assert whole["disk_bytes"] >= os.path.getsize(path) + os.path.getsize(whole["final_model"])
    assert tell("history", "week").stdout.splitlines()[-2] == f"final model: {whole['final_model']}"


def test_a_stop_saves_and_does_not_continue(start):
    agent = start("--recover", "--alert=touch alerted")
    status_once(lambda row: row["step"])
    done = tell("stop", "week")
    assert (done.returncode, agent.wait(), [one["outcome"] for one in agent.records("end")]) == (0, 124, ["stopped"])
    assert int(Path(done.stdout.split()[-1]).read_text()) == agent.records("request")[0]["step"] > 0
    assert "had already ended (stopped)" in tell("stop", "week").stdout and not Path("alerted").exists()
    assert "REQUEUE_BRIDGE_RUN_ID=week" in tell("resume", "week").stderr
    # The command was for that job alone.
    start().wait_for(f"training from {agent.records('request')[0]['step']}")
    assert tell("save", "week").returncode == 0


def test_a_crash_during_a_stop_is_not_recovered_from(start):
    agent = start("--recover", "--hang-timeout=off")
    assert tell("save", "week").returncode == 0
    Path("no-room").touch()
    done = tell("stop", "week")
    assert done.returncode == 1 and "it did not save" in done.stderr and status_once(bool)["lost_seconds"] > 0.2
    assert (agent.wait(), agent.records("relaunch"), agent.records("end")[0]["outcome"]) == (124, [], "stopped")


def test_a_run_that_hangs_cannot_save_but_can_be_stopped(start):
    agent = start("--hang-timeout=3s", "--exit-grace=0s")
    assert tell("save", "week").returncode == 0
    Path("hang").touch()
    assert status_once(lambda row: row["state"] == "hung")["lost_seconds"] >= 3
    assert "the loop hangs" in tell("save", "week").stderr
    assert "it did not save" in tell("stop", "week").stderr and agent.wait() == 124


@pytest.mark.parametrize("command", ["save", "stop"])
def test_a_command_says_what_it_waits_for_and_for_how_long(start, command):
    start("--save-every=off")
    status_once(lambda row: row["step"])
    Path("stuck").touch()
    with open("said", "w") as said:
        waiting = subprocess.Popen([BIN / "bridge-agent", command, "week"], stderr=said, env={"PATH": str(BIN)})
    line = r"waiting for the save to be written; it last got on \S+ ago at step \d+ \(\d+s so far\)"
    until(lambda: re.search(line, Path("said").read_text()), 60, Path("said").read_text)
    Path("stuck").unlink()
    assert waiting.wait(60) == 0


def test_after_the_loop_a_save_is_its_final_checkpoint(start):
    Path("finish").touch()
    agent = start(command=("bash", "-c", '"$@"; echo afterwards; read -r _', "-", *WEEK))
    agent.wait_for("afterwards")
    assert tell("save", "week").stdout.endswith("-final.ckpt\n")


def test_a_loop_that_asks_seldom_is_counted_by_its_checkpoints(start):
    start(command=(*WEEK, "--seldom"))
    status_once(lambda row: row["step"] and row["step"] > 20)
    step = int(Path(tell("save", "week").stdout.split()[-1]).read_text())
    assert status_once(lambda row: row["step"] > step + 50 and row["unsaved_seconds"] > 1)["steps_per_second"] > 21


def test_a_stop_ends_a_script_that_has_no_loop(start):
    agent = start("--exit-grace=0s", command=("sleep", "3600"))
    assert "it has no checkpoint" in tell("stop", "week").stdout and agent.wait() == 124


def test_a_shell_script_saves_and_stops(start):
    agent = start("--exit-grace=1s", command=("bash", CHECKOUT / "examples/loop.sh", "100000"))
    saved, stopped = (int(Path(tell(command, "week").stdout.split()[-1]).read_text()) for command in ("save", "stop"))
    assert saved < stopped and agent.wait() == 124


@pytest.mark.parametrize(
    ("word", "cause"), [("--never-asks", "save_requested()"), ("no-room", "recorded no checkpoint")]
)
def test_nobody_waits_for_a_save_that_will_not_come(start, word, cause):
    Path(word).touch()
    agent = start(command=(*WEEK, word))
    done = tell("save", "week")
    assert (done.returncode, done.stdout, cause in done.stderr) == (1, "", True), done.stderr
    assert agent.process.poll() is None and not list(Path().glob(".requeue-bridge/runs/week/desk/*-*"))


def test_a_command_counts_only_if_it_is_the_owners(start):
    need(os.getuid() == 0, "only root can make another user's file")
    agent = start()
    status_once(lambda row: row["step"])
    folder = Path(".requeue-bridge/runs/week/desk")
    assert folder.stat().st_mode & 0o77 == 0
    Path("command").touch()
    os.chown("command", 12345, 12345)
    Path("command").rename(folder / f"stop-{agent.records('start')[0]['job']}")
    assert tell("save", "week").returncode == 0 and "stop due" not in agent.log


def test_clean_shows_first_and_spares_what_is_needed(start):
    agent = start()
    older, newer = (Path(tell("save", "week").stdout.split()[-1]) for _ in range(2))
    assert "is alive" in tell("clean", "--yes").stdout and "is alive" in tell("clean", "week", "--yes").stderr
    newest = Path(tell("stop", "week").stdout.split()[-1])
    assert agent.wait() == 124 and older.exists()
    (own := newest.parents[1] / "notes.txt").touch()

    shown = tell("clean").stdout
    assert str(newer) in shown and str(newest) not in shown and "nothing was deleted" in shown and newer.exists()
    whole = newest.read_text()
    newest.write_text("torn")
    assert str(newer) not in tell("clean", "--yes").stdout and not older.exists()
    newest.write_text(whole)
    for answer in (b"n\n", b"y\n"):
        assert newer.exists()
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        assert "Delete these?" in tell("clean", stdin=terminal).stdout
    assert (newer.exists(), newest.exists(), own.exists()) == (False, True, True)

    shutil.copytree(".requeue-bridge", "copy/.requeue-bridge", symlinks=True)
    for words in (("clean", "--everything", "--yes"), ("resume",)):
        assert "only a copy" in tell(*words, "week", cwd="copy").stderr
    assert tell("clean", "--everything", "--yes").returncode == 2 and newest.exists()
    assert tell("clean", "--everything", "--yes", "week").returncode == 0
    assert not list(Path(".requeue-bridge").glob("*/week"))


def test_clean_leaves_the_checkpoint_that_a_resume_would_fall_back_on(agent):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model/data.pkl", os.urandom(1 << 20))

    with Bridge() as bridge:
        older, newer = (bridge.save_checkpoint(write, step) for step in (1, 2))
    assert agent.finish(3) == 3 and older in tell("clean").stdout
    with open(newer, "r+b") as file:
        os.pwrite(file.fileno(), bytes(4096), 1 << 19)
    assert "nothing to free" in tell("clean", "--yes").stdout and os.path.exists(older)


def test_clean_leaves_the_last_weights_beside_a_final_model_that_has_the_best(agent):
    with Bridge(keep=3) as bridge:
        bridge._session.best_is("best")
        saves = ((1, False), (2, False), (2, True))
        paths = [bridge.save_checkpoint(lambda path: Path(path).write_text("x"), at, final=end) for at, end in saves]
    assert agent.finish() == 0 and tell("clean", "--yes").returncode == 0
    assert list(map(os.path.exists, paths)) == [False, True, True]


def test_a_script_with_no_loop_is_told_what_to_add(start_agent):
    agent = start_agent()
    assert agent.call("status").returncode == 0 and agent.finish() == 0
    assert "NOT protected" in agent.log
    assert all(words in agent.log for words in ("with Resumable(", "docs/own-loop.md", "docs/own-checkpoints.md"))


def test_each_help_has_an_example():
    commands = {name: cli.agent.get_command(None, name) for name in cli.agent.list_commands(None)}
    for name, command in {"": cli.agent, **commands}.items():
        assert f"bridge-agent {name}" in command.help.partition("Example")[2], name
    assert "Example" in run("bridge-requeue", "--help").stdout
