"""A process that looks gone, and still holds its files. A lock stands in for its GPU."""

import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from bridge_client._protocol import environment
from host_agent.core.job import Job
from host_agent.runtime import processes
from host_agent.scheduler.nodes import Nodes
from tests.rig.agent import CLEAN, run
from tests.rig.wait import until

HOLD = "import ctypes, fcntl, threading, time; file = open('gpu', 'w'); fcntl.flock(file, fcntl.LOCK_EX)"
DEFUNCT = f"{HOLD}; threading.Thread(target=time.sleep, args=[600]).start(); ctypes.CDLL(None).pthread_exit(0)"
# The kernel takes its environment first, then frees its memory page by page, and closes its files last.
LARGE = (
    f"{HOLD}; ctypes.CDLL(None).prctl(41, 1, 0, 0, 0); hoard = b'x' * 1_500_000_000; print(flush=True); time.sleep(600)"
)


def is_free(folder):
    with open(folder / "gpu") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.fixture
def start(tmp_path):
    started = []

    def start(code, job="7"):
        environ = {**CLEAN, environment.SOCKET: str(tmp_path / "socket"), "SLURM_JOB_ID": job}
        started.append(
            subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, env=environ, stdout=subprocess.PIPE)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def clear(folder):
    return Nodes(None, Job("7", ("7",), os.getuid(), "/", 0), folder / "socket").clear()


@pytest.mark.parametrize("job", ["7", "8"], ids=["ours", "of a job that was submitted from inside"])
def test_a_defunct_process_with_a_live_thread(start, tmp_path, job):
    pid = start(DEFUNCT, job).pid
    until(lambda: ") Z " in Path(f"/proc/{pid}/stat").read_text())
    assert processes.is_alive(pid) and not is_free(tmp_path)
    assert clear(tmp_path) == []
    assert is_free(tmp_path) == (job == "7") != processes.is_alive(pid)


@pytest.mark.parametrize("is_killed", [False, True], ids=["by us", "already"])
def test_a_killed_process_that_still_has_its_files(start, tmp_path, is_killed):
    (process := start(LARGE)).stdout.readline()
    if is_killed:
        process.send_signal(signal.SIGKILL)
    assert clear(tmp_path) == [] and is_free(tmp_path)


def test_the_next_launch_does_not_meet_a_defunct_process_of_the_last(tmp_path):
    """Without its environment, only its parents show whose it is."""
    (tmp_path / "defunct.py").write_text(DEFUNCT)
    script = f"""flock -n gpu true || exit 9
        ((REQUEUE_BRIDGE_LAUNCH > 1)) && exit 0
        env -i {sys.executable} defunct.py &
        until grep -q ') Z ' /proc/$!/stat; do sleep 0.1; done
        {sys.executable} {Path(__file__).parents[1]}/workloads/night_loop.py exception"""
    options = "--finish", "--recover", "--stop-after=never"
    done = run("bridge-agent", "rehearse", *options, "--", "bash", "-c", script, cwd=tmp_path)
    assert "recovering: launch 2" in done.stderr + done.stdout and "status 9" not in done.stderr + done.stdout, done
