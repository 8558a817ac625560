"""`bridge-agent` and `bridge-requeue` as a user types them, with no Slurm."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.rig import tools
from tests.rig.agent import records, run
from tests.rig.scratch import FREEZER
from tests.rig.wait import until

EXAMPLES = tools.CHECKOUT / "examples"
ONCE = ("bridge-agent", "rehearse", "--stop-after=never")


@pytest.mark.parametrize(
    ("words", "variables", "status", "remedy"),
    [
        ("bridge-agent run -- true", {}, 125, "sbatch"),
        ("bridge-agent run", {}, 2, "COMMAND"),
        ("bridge-agent run --warning-signal USR3 -- true", {}, 2, "such as USR1"),
        ("bridge-agent run --min-margin 90 -- true", {}, 2, "give it a unit"),
        ("bridge-agent run -- true", {"REQUEUE_BRIDGE_EXIT_GRACE": "soon"}, 2, "give it a unit"),
        ("bridge-agent run --via air -- true", {}, 2, "auto, requeue or follow-up"),
        ("bridge-agent run --run-id ../x -- true", {}, 2, "letters"),
        ("bridge-agent run --max-requeues -1 -- true", {}, 2, "range"),
        ("bridge-agent rehearse -- nonesuch", {}, 127, "PATH"),
        ("bridge-agent rehearse --state-dir /proc/state -- true", {}, 125, "writable folder"),
        ("bridge-agent history", {}, 1, "--state-dir"),
        ("bridge-requeue", {}, 69, "bridge-agent run"),
        ("bridge-requeue due", {"REQUEUE_BRIDGE_SOCKET": "nonesuch/agent.sock"}, 69, "all nodes share"),
        ("bridge-requeue record", {}, 2, "--checkpoint"),
        ("bridge-requeue --step 1.5", {}, 2, "whole number"),
        ("bridge-requeue --checkpoint nonesuch", {}, 2, "write it first"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, words, variables, status, remedy):
    done = run(*words.split(), cwd=tmp_path, env=variables)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    assert sum(remedy in line for line in done.stderr.splitlines()) == 1, done.stderr


@pytest.mark.parametrize(("make", "status", "cause"), [(Path.mkdir, 127, "not found"), (Path.touch, 126, "denied")])
def test_a_command_that_cannot_start_gets_the_status_a_shell_gives(tmp_path, make, status, cause):
    """A folder of the command's name denies the search as an unreadable folder on PATH does, and also to root."""
    make(tmp_path / "solver")
    path = f"{tmp_path}:{Path(sys.executable).parent}"
    done = run("bridge-agent", "rehearse", "--", "solver", cwd=tmp_path, env={"PATH": path})
    assert done.returncode == status, done.stderr
    assert cause in done.stderr
    assert "no client" not in done.stderr


@pytest.mark.parametrize(("ending", "status"), [("exit 0", 0), ("exit 3", 3), ("kill -KILL $$", 137)])
def test_input_output_and_status_pass_through(tmp_path, ending, status):
    done = run(*ONCE, "--", "bash", "-c", f"cat; echo problem >&2; {ending}", input="text\n", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "text\n")
    assert "\nproblem\n" in done.stderr


def test_due_status_record_and_request(agent):
    Path("state").touch()
    assert agent.call("due").returncode == 1
    assert agent.call("record", "--checkpoint", "state", "--step", 7).returncode == 0
    agent.warn()
    assert agent.call("due").returncode == 0
    assert [agent.call().returncode for _ in range(2)] == [0, 0]
    agent.next_attempt(1)
    status = json.loads(agent.call("status", "--json").stdout)
    assert (status["attempt"], status["stop_due"], status["step"]) == (2, False, 7)
    assert status["checkpoint"] == os.path.abspath("state")
    assert json.loads(agent.call("status", "--json", "--stage", "other").stdout)["checkpoint"] is None
    assert (len(agent.records("request")), agent.finish()) == (1, 0)


def test_a_refused_request_still_records_its_checkpoint(start_agent):
    agent = start_agent("--max-requeues=0")
    done = agent.call("--checkpoint", ".", "--step", 3)
    assert (done.returncode, "--max-requeues=0" in done.stderr) == (1, True)
    assert (agent.finish(75), agent.records("checkpoint")[0]["step"]) == (124, 3)


def test_users_text_stays_text(agent):
    name = "a \"b\" 'c' $(touch made)\nbridge-agent: forged \x1b[2J"
    Path(name).touch()
    agent.warn()
    agent.call("due")
    agent.call("--checkpoint", name, "--note", name, "--stage", name)
    agent.next_attempt()
    [record] = agent.records("checkpoint")
    assert (record["path"], record["note"], record["stage"]) == (os.path.abspath(name), name, name)
    run_id = agent.environ["REQUEUE_BRIDGE_RUN"]
    shown = [agent.log, agent.call("status", "--stage", name).stdout]
    for text in (*shown, run("bridge-agent", "history", run_id).stdout):
        assert "\\nbridge-agent: forged \\x1b[2J" in text
        assert "\x1b" not in text
    assert json.loads(run("bridge-agent", "history", run_id, "--json").stdout)["checkpoint"] == record["path"]
    assert not Path("made").exists()


@pytest.mark.parametrize(
    "command",
    [
        ["--", sys.executable, EXAMPLES / "loop.py"],
        ["--", "bash", EXAMPLES / "loop.sh"],
        ["--notify-signal=USR2", "--requeue-on-exit=42", "--", "bash", EXAMPLES / "solver.sh"],
    ],
    ids=["loop.py", "loop.sh", "solver.sh"],
)
def test_rehearsing_the_examples(tmp_path, command):
    done = run("bridge-agent", "rehearse", "--stop-after=1s", *command, 100_000, cwd=tmp_path)
    assert (done.returncode, "rehearsal passed" in done.stderr) == (0, True), done.stderr
    assert "Not checked: whether" in done.stderr or "Not checked: the step" in done.stderr
    starts = [int(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith(("starting", "solving"))]
    assert starts[0] == 0 < starts[1]
    assert [record["step"] for record in records(tmp_path, "checkpoint")][:1] in ([], starts[1:])


def test_a_rehearsal_that_proves_nothing_fails(tmp_path):
    for command, advice in (
        (["true"], "no client connected"),
        ([sys.executable, EXAMPLES / "loop.py", 1], "--stop-after"),
    ):
        done = run("bridge-agent", "rehearse", "--", *command, cwd=tmp_path)
        assert (done.returncode, advice in done.stderr) == (1, True), done.stderr


def test_the_host_never_imports_lightning_or_torch(tmp_path):
    done = run(*ONCE, "--", "true", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    modules = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "grpc" in modules
    assert not modules & {"torch", "lightning", "pytorch_lightning", "numpy"}


def test_a_process_that_will_not_die_is_named(start_agent):
    tools.need(os.geteuid() == 0 and FREEZER.is_dir(), "freezing a process needs root and the freezer of cgroup v1")
    group = FREEZER / f"requeue-test-frozen-{os.getpid()}"
    group.mkdir()
    try:
        agent = start_agent(command=("bash", "-c", "sleep 3600 & echo $! > tmp; mv tmp pid; read -r"))
        until(Path("pid").exists)
        pid = int(Path("pid").read_text())
        (group / "cgroup.procs").write_text(str(pid))
        (group / "freezer.state").write_text("FROZEN")
        until(lambda: "FROZEN" in (group / "freezer.state").read_text())
        agent.process.send_signal(signal.SIGTERM)
        agent.wait()
        assert f"process {pid} (sleep) outlives SIGKILL in state D" in agent.log
    finally:
        (group / "freezer.state").write_text("THAWED")
        until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()
