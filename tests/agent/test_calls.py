"""Both ways to the agent: its socket, and its mailbox for a process that cannot see that."""

import os
import re
import shlex
import signal
from pathlib import Path

import pytest

from bridge_client import Bridge, BridgeError
from bridge_client._protocol.codes import CallFailed, Code
from bridge_client._protocol.errors import Unreachable
from bridge_client._transport import calls, mail, notes
from tests.agent.test_false_finishes import CRASHES, job
from tests.rig import tools
from tests.rig.agent import run
from tests.rig.night import LOOP, Night, results
from tests.rig.wait import until

SOCKET, MAILBOX = "REQUEUE_BRIDGE_SOCKET", "REQUEUE_BRIDGE_MAILBOX"
ELSEWHERE = f"{SOCKET}=/on-another-node/agent.sock"


@pytest.fixture(params=["socket", "mailbox"])
def caller(request, agent):
    if request.param == "mailbox":
        os.environ[SOCKET] = ELSEWHERE.partition("=")[2]
    return agent


def test_large_requests_and_replies(caller):
    for step in range(20):
        assert calls.record_checkpoint("", {"path": f"/{step}" + "é" * 2000, "note": "n" * 4096, "step": step}).written
    assert [one.step for one in calls.get_status(list_checkpoints=True).checkpoints] == list(range(20))[::-1]
    fit = {"marks": {str(at): "m" * 300 for at in range(100)}}
    assert calls.get_status(stage="large", claim="c", fit=fit, activity="ACTIVITY_STARTING").match.stage == "large"
    assert until(lambda: caller.records("fit"))[0]["marks"] == fit["marks"]


@pytest.mark.parametrize(
    ("variables", "step", "refusal"),
    [
        ({"REQUEUE_BRIDGE_TOKEN": "stale"}, 1, "wrong token; the caller is not part of this attempt"),
        ({"SLURM_JOB_ID": "12345"}, 1, "the caller runs in another job, .*; give it its own agent"),
        ({}, -1, "step is -1; give 0 or more"),
    ],
)
def test_refusals_keep_their_text(caller, variables, step, refusal):
    os.environ.update(variables)
    with pytest.raises(BridgeError, match=f"^the agent refused the call: {refusal}$"):
        calls.request_requeue("", {"step": step})
    assert not caller.records("request")


def test_a_frozen_agent_finds_the_request_that_was_left(caller):
    with Bridge() as bridge:
        caller.process.send_signal(signal.SIGSTOP)
        with pytest.raises(Unreachable, match="deadline exceeded"):
            calls.get_status()
        Path("state").write_text("saved")
        assert not bridge.request_requeue("state", 4)
        caller.process.send_signal(signal.SIGCONT)
    caller.next_attempt()
    assert [record["step"] for record in caller.records("checkpoint")] == [4]


def test_the_mailbox_is_private_shrugs_off_rubbish_and_goes_with_its_launch(agent):
    box = Path(os.environ[MAILBOX])
    assert box.stat().st_mode & 0o777 == 0o700
    (outside := Path("outside").absolute()).write_bytes(before := mail.letter(0, b""))
    (box / "call-link").symlink_to(outside)
    (box / "call-folder").mkdir()
    os.mkfifo(box / "call-pipe")
    (box / "call-large").write_bytes(b"\xff" * 2_000_000)
    (box / "note@..%2Fescaped@node@1").write_text("Cnote")
    for request, code in [(b"\xff" * 50, Code.INVALID_ARGUMENT), (bytes(600_000), Code.RESOURCE_EXHAUSTED)]:
        with pytest.raises(CallFailed) as failure:
            mail.call(str(box), "GetStatus", request, 60)
        assert failure.value.code == code
    assert agent.call("status", env=dict([ELSEWHERE.split("=")])).returncode == 0
    assert outside.read_bytes() == before and not (Path(os.environ[SOCKET]).parents[1] / "escaped").exists()
    agent.next_attempt(99)
    assert not box.exists() and "Traceback" not in agent.log


@pytest.mark.parametrize("code", [*CRASHES, "1 / 0"])
def test_a_crash_that_the_script_hides_is_a_failure(tmp_path, code):
    done = job(tmp_path, code, f"{ELSEWHERE} $TRAIN 2>&1 | cat")
    assert (done.returncode, done.outcomes) == (1, ["failed"]), done.stderr
    assert f"failed: a training process {CRASHES.get(code, 'raised Zero')}" in done.stderr


def test_the_heartbeat_of_a_killed_process_is_not_taken_for_progress(agent):
    """Its file stays, and the process that torchrun starts in its place has the same claim."""
    copy = Path(os.environ[SOCKET]).with_name("heartbeat-00")
    old, new = (notes.Note(copy.name, os.environ[MAILBOX]) for _ in range(2))
    old.write(b"old")
    new.write(b"new")
    os.environ[SOCKET] = "elsewhere/agent.sock"
    calls.get_status()
    written = copy.stat().st_mtime_ns
    calls.get_status()
    assert (copy.read_bytes(), copy.stat().st_mtime_ns) == (b"new", written)


NO_LOCKS = "import fcntl\ndef lockf(*_): raise OSError(38, 'no locks here')\nfcntl.lockf = lockf\n"


@pytest.mark.parametrize(
    ("code", "outcomes"),
    [
        ("train('a'); train('b', warn)", ["requeued", "finished"]),
        ("train(at_step_3=lambda: os.kill(os.getpid(), 9))", ["failed"]),
    ],
)
def test_a_file_system_without_locks(tmp_path, code, outcomes):
    assert job(tmp_path, NO_LOCKS + code, f"{ELSEWHERE} $TRAIN | cat").outcomes == outcomes


@pytest.mark.parametrize("mishap", ["kill", "hang"])
def test_recovery_through_the_mailbox(tmp_path, mishap):
    expected = results(run(*LOOP, "--step-seconds=0", cwd=tmp_path, check=True).stdout)
    night = Night(tmp_path, "--recover --save-every=0.3s --hang-timeout=8s", "env", ELSEWHERE, *LOOP, mishap, "--at=25")
    assert (night.status, night.results, night.launches) == (0, expected, 2), night.log
    assert mishap != "hang" or re.search(r"a hang: no progress for \S+ after step 25 ", night.log), night.log


@pytest.mark.parametrize("python", [tools.PYTHON_39, tools.PYTHON_NEWEST])
def test_another_python_whose_own_packages_are_broken(tmp_path, python):
    for name in ("grpc", "google", "h2"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    count = shlex.quote(str(tools.CHECKOUT / "tests/workloads/count.py"))
    script = f"PYTHONPATH=$PWD:$PYTHONPATH {tools.installed(python)}/bin/python {count}"
    done = run("bridge-agent", "rehearse", "--stop-after=0.2s", "--finish", "--", "sh", "-c", script, cwd=tmp_path)
    assert done.returncode == 0 and re.search("counted to [1-9]", done.stdout), done.stderr
