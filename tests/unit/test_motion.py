"""Whether a process at its exit counts as busy, when others take nearly all of its core."""

import gc
import os
import subprocess
import sys
import threading
import weakref

import pytest

from bridge_client._health.motion import Motion
from tests.rig import tools
from tests.rig.agent import run

SCRIPT = """
import os, sys, threading, time
from bridge_client._health.motion import Motion

def compute():
    while True: pass

def poll():
    while True: time.sleep(1)

def wait():
    threading.Event().wait()

def work():
    os.sched_setaffinity(0, [int(sys.argv[2])])
    os.setpriority(os.PRIO_PROCESS, 0, min(19, os.nice(0) + 8))
    begun.set()
    globals()[sys.argv[1]]()

def judge():
    begun.wait()
    threading.main_thread().join()
    motion = Motion(6)
    for _ in range(7):
        time.sleep(1)
        motion.look()
    os._exit(10 + motion.is_moving)

begun = threading.Event()
threading.Thread(target=work).start()
threading.Thread(target=judge, daemon=True).start()
"""


@pytest.mark.parametrize(("work", "is_busy"), [("compute", True), ("poll", False), ("wait", False)])
def test_a_thread_that_waits_for_a_core_is_at_work(work, is_busy):
    core = min(os.sched_getaffinity(0))
    with subprocess.Popen(["taskset", "-c", str(core), "sh", "-c", "while :; do :; done"]) as rival:
        try:
            done = run(sys.executable, "-c", SCRIPT, work, str(core), cwd=tools.CHECKOUT)
        finally:
            rival.kill()
    assert done.returncode == 10 + is_busy, done.stderr


def test_a_look_keeps_nothing_of_another_thread_alive():
    def look_from_a_thread(held):
        (thread := threading.Thread(target=Motion(1).look)).start()
        thread.join()

    gc.disable()
    try:
        look_from_a_thread(held := threading.Event())
        left = weakref.ref(held)
        del held
        assert left() is None
    finally:
        gc.enable()
