"""`bridge-requeue once`."""

import json
import os
import signal
import subprocess

import pytest

from tests.rig.agent import CLEAN, run
from tests.rig.wait import until


def once(agent, *words, name="prepare", script='echo "$@" >> ran', **more):
    return agent.call("once", name, "--", "sh", "-c", script, "-", *words, **more)


def ran(agent):
    return (agent.folder / "ran").read_text().splitlines()


def test_a_command_that_has_succeeded_stays_done_and_any_other_is_run(agent):
    for _ in range(2):
        for words in (["a b"], ["a", "b"], ["$(x); --help"]):
            assert once(agent, *words).returncode == 0
        assert once(agent, "a b", name="ünï \n%s").returncode == 0
        assert once(agent, "a b", env={"SLURM_PROCID": "1"}).returncode == 0
        assert once(agent, script="echo failed >> ran; exit 3").returncode == 3
        agent.next_attempt(99)
    assert ran(agent) == ["a b", "a b", "$(x); --help", "a b", "a b", "failed", "failed"]
    assert "done already" in once(agent, "a b").stderr and "--help" not in json.dumps(agent.records())


def test_another_run_does_it_again(start_agent):
    for _ in range(2):
        agent = start_agent()
        once(agent, "x")
        assert agent.finish() == 0 and "NOT protected" not in agent.log
        (agent.folder / "env-1").unlink()
    assert ran(agent) == ["x", "x"]


def test_it_stands_in_for_the_command_also_with_no_agent(agent, tmp_path):
    for env in ({}, agent.environ):
        done = run("bridge-requeue", "once", "x", "--", "sh", "-c", "cat; kill -9 $$", input="given", env=env)
        assert (done.returncode, done.stdout, done.stderr) == (137, "given", "")
        done = run("bridge-requeue", "once", "x", "--", "no such program", env=env)
        assert done.returncode == 127 and "bash -c" in done.stderr


def test_a_script_needs_no_first_line_and_a_redirection_that_empties_its_output_is_named(agent, tmp_path):
    (script := tmp_path / "prepare").write_text("echo data")
    script.chmod(0o755)
    line = f"bridge-requeue once x -- {script} > {tmp_path}/out"
    assert not run("sh", "-c", line, env=agent.environ).stderr and (tmp_path / "out").read_text() == "data\n"
    assert "has emptied its file" in run("sh", "-c", line, env=agent.environ).stderr


@pytest.mark.parametrize("words", [[], ["x"], ["x", "ls"], ["x", "ls", "-l"], ["--", "ls"], ["x" * 81, "--", "ls"]])
def test_a_wrong_command_line_names_its_fault(words):
    done = run("bridge-requeue", "once", *words)
    assert done.returncode == 2 and ("NAME -- COMMAND" in done.stderr or "80 bytes" in done.stderr)


def test_one_that_exits_with_0_when_it_is_told_to_stop_is_not_done(agent):
    script = 'trap "exit 0" TERM; echo x >> ran; while [ ! -e go ]; do sleep 0.05; done'
    words = "bridge-requeue", "once", "prepare", "--", "sh", "-c", script
    with subprocess.Popen(words, env={**CLEAN, **agent.environ}) as process:
        until(lambda: os.path.exists("ran"), 30, "it to begin")
        process.send_signal(signal.SIGTERM)
    (agent.folder / "go").touch()
    assert process.returncode == run(*words, env=agent.environ).returncode == 0 and ran(agent) == ["x", "x"]


def test_nor_is_one_that_hides_a_request_for_a_requeue(agent):
    for _ in range(2):
        assert "runs it again" in once(agent, script="echo x >> ran; bridge-requeue; true").stderr
        agent.next_attempt()
    assert ran(agent) == ["x", "x"]


def test_each_that_completes_is_progress_and_something_to_continue_from(start_agent):
    agent = start_agent("--max-stalled-attempts=1").join()
    for part in "122":
        once(agent, part)
        agent.warn()
        agent.exit(143)
    assert agent.wait() == 124
    assert [end["outcome"] for end in agent.records("end")] == ["requeued", "requeued", "stalled"]


def test_the_time_that_it_takes_does_not_count_as_unprotected(start_agent):
    agent = start_agent("--start-within=3s").join()
    assert once(agent, script="sleep 4").returncode == 0 and "NOT protected" not in agent.log
    agent.wait_for("NOT protected")
