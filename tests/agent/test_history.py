"""`history` among many runs."""

import json
import os
import shutil
import time

import pytest
from click.testing import CliRunner

from host_agent.commands import cli
from host_agent.core import records
from host_agent.ledger import jsonl
from tests.rig.agent import run


def add_run(state, name, job, version=1, time="2026-01-01T00:00:00.000Z"):
    start = {"time": time, "run": name, "attempt": 1, "job": job, "name": "n", "restarts": 0, "logs": {}, "version": ""}
    (state / "runs" / name).mkdir(parents=True)
    (state / "runs" / name / "attempt-0001.jsonl").write_text(json.dumps({"v": version, "type": "start", **start}))
    (state / "jobs" / f"my-site-{job}").mkdir(parents=True, exist_ok=True)
    (state / "jobs" / f"my-site-{job}" / f"{time}-0").write_text(json.dumps({"run": name}))


@pytest.fixture
def state(tmp_path):
    for name, job in {"a": "7", "b": "17", "c": "70_0", "d": "70_1", "e": "700"}.items():
        add_run(tmp_path / ".requeue-bridge", name, job)
    add_run(tmp_path / ".requeue-bridge", "newer", "8", version=2)
    return tmp_path / ".requeue-bridge"


def shown(state, wanted=None):
    words = ["--json", f"--state-dir={state}", *filter(None, [wanted])]
    return json.loads(CliRunner().invoke(cli.history, words, catch_exceptions=False).output)


def test_a_background_save_is_as_old_as_the_step_that_it_holds(state):
    (path := state / "saved").write_text("x")
    now = records.time_of(time.time())
    saved = records.Checkpoint(now, "", str(path), step=5, save_seconds=601.0, stall_seconds=1.0)
    with open(state / "runs/a/attempt-0001.jsonl", "a") as ledger:
        ledger.write(f"\n{jsonl.encode(saved)}\n")
    [row] = json.loads(run("bridge-agent", "checkpoints", "a", "--json", cwd=state.parent).stdout)
    assert row["age_seconds"] >= 600


@pytest.mark.parametrize("markers", [True, False])
def test_a_job_and_an_array_are_found_by_their_ids(state, markers):
    add_run(state, "reused", "17", time="2026-02-01T00:00:00.000Z")
    if not markers:
        shutil.rmtree(state / "jobs")
    assert [shown(state, job)["run"] for job in ("7", "17", "70_1")] == ["a", "reused", "d"]
    assert [row["run"] for row in shown(state, "70")] == ["c", "d"]


def test_no_other_run_is_read_for_that(state, monkeypatch):
    listed, real = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path.name) or real(path))
    assert shown(state, "7")["run"] == "a"
    assert set(listed) == {"jobs", "a", "desk"}


def test_a_run_of_a_newer_format_hides_no_other(state):
    assert {row["run"]: row["state"] for row in shown(state)}["newer"] == "unreadable"
    listing, one = (run("bridge-agent", "history", *words, cwd=state.parent) for words in ((), ("8",)))
    assert listing.returncode == 0 and "70_1" in listing.stdout and "upgrade requeue-bridge" in listing.stdout
    assert one.returncode and "upgrade requeue-bridge" in one.stderr
