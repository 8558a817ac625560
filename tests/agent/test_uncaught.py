"""The first error is named from any Python of the job, also one that has no client."""

import json
import shlex
import stat
import sys
from pathlib import Path

import pytest

from tests.rig import tools
from tests.rig.agent import OFFLINE, TORCHRUN, run
from tests.rig.night import Night, logged
from tests.rig.selection import full

DDP = tools.CHECKOUT / "tests/workloads/no_client.py"
PYTHONS = [tools.PYTHON_39 / "bin/python", tools.PYTHON_NEWEST / "bin/python"]
# The way in which each program ends, and what it leaves for the agent.
ENDINGS = {
    "raise KeyError(3)": "KeyError: 3",
    "sys.excepthook = lambda *_: print('mine')\nraise KeyError(3)": "KeyError: 3",
    "sys.path = [os.path.dirname(os.__file__)]; os.chdir('/'); os.environ.clear()\nraise KeyError(3)": "KeyError: 3",
    "import threading\ntry: {}[3]\nexcept KeyError: sys.exit(1)": "KeyError: 3",
    "raise OSError('caf\\xe9\\n\\udcff ' + 'x' * 9999)": "OSError: caf\xe9 \udcff " + "x" * 284 + " ... " + "x" * 200,
    "try: {}[3]\nexcept KeyError: sys.exit(2)": None,
    "try: {}[3]\nexcept KeyError: pass\nsys.exit(1)": None,
    "import threading\ndef f():\n try: {}[3]\n except KeyError: sys.exit(1)\nthreading.Thread(None, f).start()": None,
    "import threading\nthreading.Thread(None, {}.popitem).start()": None,
    "raise KeyboardInterrupt": None,
    "print(sys.excepthook is sys.__excepthook__, {'json', 'traceback', 'threading'} & {*sys.modules})": None,
}


def shell(folder, script, options=""):
    return Night(folder, options, "bash", "-c", script.replace("PYTHON", sys.executable), before=logged())


def said(done):
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    "command",
    [
        (*TORCHRUN, "--redirects=3", "--log-dir=logs", DDP, "helper"),
        (sys.executable, DDP, "spawn", "fork"),
        full((*TORCHRUN, DDP, "slow_exit")),
    ],
    ids=["torchrun", "multiprocessing", "an exit that hangs"],
)
def test_the_log_the_ledger_and_the_alert_name_the_rank_that_raised(tmp_path, command):
    night = Night(tmp_path, "--alert=cat>alert", *command, before=(*logged(), *OFFLINE))
    [failure], alert = night.failures, json.loads((tmp_path / "alert").read_text())
    assert (night.status, failure["rank"], failure["text"]) == (1, 1, "ValueError: a bad sample"), night.log
    assert (alert["rank"], alert["error"]) == (1, failure["text"])
    assert f"first error: rank 1 on {failure['node']}: ValueError: a bad sample" in night.log


@pytest.mark.parametrize("python", PYTHONS, ids=["oldest", "newest"])
def test_a_script_ends_as_it_does_alone_and_leaves_only_the_exception_that_ended_it(start_agent, python):
    agent = start_agent()
    environ = agent.whole_environ
    folder = Path(environ["REQUEUE_BRIDGE_REPORTS"], "uncaught")
    for ending, expected in ENDINGS.items():
        command = (tools.installed(python), "-c", f"import os, sys\n{ending}")
        assert said(run(*command, env=environ, umask=0)) == said(run(*command)), ending
        left = list(folder.glob("*"))
        assert [json.loads(path.read_text())["error"] for path in left] == [expected] * bool(expected), ending
        for path in left:
            assert [stat.S_IMODE(one.stat().st_mode) for one in (folder, path)] == [0o700, 0o600]
            path.unlink()
    assert agent.finish() == 0


@pytest.mark.parametrize(
    "change", ["REQUEUE_BRIDGE_REPORTS=gone/too", "REQUEUE_BRIDGE_REPORTS=/proc", "SLURM_JOB_ID=7"]
)
def test_nothing_is_written_or_said_with_no_folder_or_in_another_job(start_agent, tmp_path, change):
    command = ("env", change, sys.executable, "-c", "{}[3]")
    assert run(*command, env=start_agent().whole_environ).stderr == run(*command).stderr
    assert not list(tmp_path.rglob("uncaught"))


@pytest.mark.parametrize(
    ("rest", "status", "named"),
    [
        ("true", 0, []),
        ("exit 3", 3, []),
        ("PYTHON -c '{}[3]' 2> /dev/null", 1, ["KeyError: 3"]),
        ("kill -KILL $$", 137, ["it was killed by SIGKILL"]),
    ],
)
def test_a_helpers_error_that_the_script_tolerates_explains_nothing(tmp_path, rest, status, named):
    night = shell(tmp_path, f"PYTHON -c 1/0 2> /dev/null; {rest}", "--recover")
    assert (night.status, [one["text"] for one in night.failures], night.launches) == (status, named, 1), night.log


@pytest.mark.parametrize(
    ("call", "named"),
    [("check_call(child)", "ZeroDivisionError: division by zero"), ("call(child); {}[3]", "KeyError: 3")],
)
def test_a_childs_error_counts_only_if_its_parent_passes_it_on(tmp_path, call, named):
    code = f"import subprocess, sys; child = [sys.executable, '-c', '1/0']; subprocess.{call}"
    assert [one["text"] for one in shell(tmp_path, f"PYTHON -c {shlex.quote(code)}").failures] == [named]
