"""`--alert`: what it hears, and that it can do no harm."""

import json
import sys
import time
from pathlib import Path

import pytest

from host_agent import log
from host_agent.core.events import Alert
from host_agent.runtime import alerts
from tests.rig.agent import run
from tests.rig.tools import CHECKOUT
from tests.rig.wait import until

WEEK = (sys.executable, CHECKOUT / "tests/workloads/week.py")
ONCE = ("bridge-agent", "rehearse", "--stop-after=never", "--finish")
HOSTILE = "\"; touch made; $(touch made) `touch made` '"


def heard():
    return [json.loads(line) for line in Path("alerts").read_text().splitlines()] if Path("alerts").exists() else []


def test_a_night_is_told_as_data(start_agent):
    # Its own error must not pass for the workload's.
    command = "cat >> alerts; printf 'Traceback (most recent call last):\\nKeyError: 1\\n'; exit 3"
    agent = start_agent("--run-id=week", "--recover", "--hang-timeout=3s", f"--alert={command}", command=WEEK)
    agent.wait_for("training from")
    path = run("bridge-agent", "save", "week").stdout.split()[-1]
    Path("text").write_text(HOSTILE)
    Path("text").rename("crash")
    until(heard, 60, lambda: agent.log)
    run("bridge-agent", "save", "week")
    Path("hang").touch()
    until(lambda: heard()[1:], 60, lambda: agent.log)
    Path("hang").unlink()
    until(lambda: heard()[2:], 60, lambda: agent.log)
    Path("finish").touch()
    assert agent.wait() == 0
    crash, hang, _, end = events = heard()
    assert [one["event"] for one in events] == ["recovered", "hung", "recovered", "finished"]
    assert (crash["error"], crash["checkpoint"], crash["run"]) == (f"ValueError: {HOSTILE}", path, "week")
    assert hang["step"] >= int(Path(path).read_text() if Path(path).exists() else 0) and "no progress" in hang["why"]
    assert (end["status"], end["error"]) == (0, None) and not Path("made").exists()
    assert agent.log.count("the --alert command failed with status 3 (KeyError: 1)") == 4


def test_a_planned_stop_sends_no_alert_and_giving_up_does(start_agent):
    agent = start_agent("--requeue-on-exit=99", env={"REQUEUE_BRIDGE_ALERT": "cat >> alerts"})
    agent.exit(99)
    assert agent.finish(3) == 3
    assert [(one["event"], one["outcome"], one["status"], one["attempt"]) for one in heard()] == [
        ("gave_up", "failed", 3, 2)
    ]


@pytest.mark.parametrize(
    ("command", "remedy"), [("no-such-mailer me", "cannot run no-such-mailer"), ("echo '", "quotes")]
)
def test_a_command_that_cannot_work_is_named_at_the_start(tmp_path, command, remedy):
    done = run(*ONCE, f"--alert={command}", "--", "bash", "-c", "sleep 0.2; echo began >&2", cwd=tmp_path)
    assert done.returncode == 0 and remedy in done.stderr.partition("began")[0]


def test_a_command_that_hangs_is_ended_with_its_children(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(alerts, "LIMIT_SECONDS", 1.0)
    monkeypatch.setattr(log, "say", said.append)
    sender = alerts.Alerts(f"trap '' TERM; sleep 3600 & echo $! > {tmp_path}/pid; wait", tmp_path)
    # More than a pipe holds, and never read.
    sender.send(Alert({"error": "x" * 1_000_000, "time": time.time()}))
    until(lambda: said, 60, lambda: "the command to be ended")
    child = Path(f"/proc/{(tmp_path / 'pid').read_text().strip()}/cmdline")
    until(lambda: not (child.exists() and child.read_text()), 60, lambda: "its child to end")
    assert "was ended after 1s" in said[0]
