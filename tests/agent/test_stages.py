"""No loop is given the checkpoint of another that shares its stage."""

import sys

import pytest

from bridge_client import Bridge, BridgeError
from tests.agent.test_bridge import save
from tests.rig.agent import OFFLINE, PUPPET, TORCHRUN, run

LOOP = """
import os, pathlib, sys, bridge_client
with bridge_client.Bridge() as bridge:
    found = bridge.resume_checkpoint()
    print(found and pathlib.Path(found.path).read_text(), flush=True)
    bridge.save_checkpoint(lambda path: pathlib.Path(path).write_text(sys.argv[1]), 1)
    if os.getenv("TORCHELASTIC_RESTART_COUNT") == "0":
        os._exit(1)
"""


def loop(agent, model):
    return run(sys.executable, "-c", LOOP, model, env=agent.environ)


def test_a_second_loop_in_one_process(agent, capsys):
    for expected in (None, 1):
        with Bridge() as first:
            assert getattr(first.resume_checkpoint(), "step", None) == expected
            save(first, 1)
        with Bridge() as second:
            assert (second.resume_checkpoint(), second.save_checkpoint(pytest.fail, 2)) == (None, None)
        assert "neither resumes, records nor requeues" in capsys.readouterr().err
        agent.next_attempt(99)


def test_two_commands_that_come_in_another_order(agent):
    assert [loop(agent, model).stdout for model in "AB"] == ["None\n", "None\n"]
    agent.next_attempt(99)
    assert [loop(agent, model).stdout for model in "BA"] == ["None\n", "A\n"]
    agent.next_attempt(99)
    assert "may be another model's" in loop(agent, "C").stderr


def test_two_of_one_command_at_once_cannot_be_told_apart(agent, monkeypatch):
    monkeypatch.setattr("sys.argv", ["-c", "A"])
    with Bridge() as bridge:
        save(bridge, 1)
        assert loop(agent, "A").stdout == "None\n"
    agent.next_attempt(99)
    with pytest.raises(BridgeError, match="may be another model's"), Bridge():
        pass


def test_a_changed_command_line_resumes_with_a_warning(agent):
    loop(agent, "monday")
    agent.next_attempt(99)
    done = loop(agent, "tuesday")
    assert done.stdout == "monday\n"
    assert "another command line" in done.stderr


def test_a_rank_that_torchrun_restarts_keeps_its_stage(agent, tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    done = run(*OFFLINE, *TORCHRUN[:-1], "--max-restarts=1", "loop.py", "A", env=agent.environ)
    assert done.stdout == "None\nA\n"


def test_a_loop_without_a_stage_that_sigterm_ends_has_not_finished_the_run(start_agent):
    agent = start_agent(command=("bash", "-c", f"trap 'exit 0' TERM; {PUPPET}"))
    for model in "AB":
        loop(agent, model)
    agent.process.terminate()
    agent.wait()
    assert agent.records("end")[-1]["outcome"] == "terminated"
