"""A process that has finished, and waits at its exit for a child."""

import sys

import pytest

from tests.rig.night import Night
from tests.rig.selection import full_except

HEAD = """import atexit, multiprocessing as mp, os, socket, subprocess, sys, threading, time
from bridge_client import Bridge
with Bridge() as bridge:
    bridge.stop_requested()
print("result kept", flush=True)
def block():
    threading.Event().wait()
def poll():
    while True:
        time.sleep(0.5)
"""
FOR_EVER = {
    "multiprocessing": ("mp.Process(target=block).start()\nsys.exit(3)", 3),
    "an executor": ("import concurrent.futures as cf\ncf.ProcessPoolExecutor(1).submit(block)", 0),
    "a child that polls": ("mp.Process(target=poll).start()", 0),
    "a thread": ("threading.Thread(target=subprocess.run, args=[['sleep', '3600']]).start()", 0),
    "a shell's loop": ("atexit.register(os.system, 'while :; do sleep 1; done')", 0),
    "a status that we do not hear": ("mp.Process(target=block).start()\nraise SystemExit(3)", 3),
    "a queue": ("mp.Process(target=block).start()\nthreading.Thread(target=mp.Queue().get).start()", 0),
}
# It moves a few bytes at a time, for longer than an idle child is waited for.
UPLOAD = """
def upload():
    server = socket.create_server(("127.0.0.1", 0))
    with socket.create_connection(server.getsockname()) as sender:
        for _ in range(60):
            sender.send(bytes({}))
            time.sleep(0.5)
    print("result late", flush=True)
    done.put(0)
done = mp.SimpleQueue()
"""
POLLS = """
def wait():
    while child.is_alive():
        time.sleep(1)
threading.Thread(target=wait).start()
"""
AT_WORK = {
    "multiprocessing": f"{UPLOAD.format(10)}mp.Process(target=upload).start()",
    "a thread that polls": f"{UPLOAD.format(10)}(child := mp.Process(target=upload)).start()\n{POLLS}",
    "a queue": f"{UPLOAD.format(1000)}mp.Process(target=upload).start()\nthreading.Thread(target=done.get).start()",
}


def night_of(folder, tail):
    (folder / "script.py").write_text(f"{HEAD}{tail}\n")
    # The pipe would stay open in a child that was left behind.
    script = f"set -o pipefail; {sys.executable} script.py | cat"
    return Night(folder, "--recover --hang-timeout=3s", "bash", "-c", script)


@pytest.mark.parametrize("name", full_except(FOR_EVER, "multiprocessing", "an executor"))
def test_a_wait_for_an_idle_child_is_ended_with_the_status(tmp_path, name):
    tail, status = FOR_EVER[name]
    night = night_of(tmp_path, tail)
    assert (night.status, night.results, night.launches) == (status, {"kept"}, 1), night.log
    assert "hung at its exit" in night.log


@pytest.mark.parametrize("name", full_except(AT_WORK, "multiprocessing"))
def test_a_childs_slow_upload_is_waited_for(tmp_path, name):
    night = night_of(tmp_path, AT_WORK[name])
    assert (night.status, night.results, night.launches) == (0, {"kept", "late"}, 1), night.log
    assert "hung" not in night.log


@pytest.mark.full
def test_a_child_that_spins_does_not_keep_a_process_that_has_crashed(tmp_path):
    """As Lightning's other ranks do under NCCL, which are children of the first."""
    crash = """if os.environ["REQUEUE_BRIDGE_LAUNCH"] == "1":
    subprocess.Popen(["nice", "sh", "-c", "while :; do :; done"], stdout=subprocess.DEVNULL)
    atexit.register(block)
    raise KeyError"""
    night = night_of(tmp_path, crash)
    assert (night.status, night.launches) == (0, 2), night.log
