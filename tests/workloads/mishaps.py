"""What may befall a rank in the night. `--at 5,9` strikes once at each of these steps."""

import argparse
import atexit
import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("mishap", nargs="?", default="nothing")
parser.add_argument("--at", default="5")
parser.add_argument("--rank", type=int, default=0)
parser.add_argument("--on", help="strike on this node, whatever its rank")
parser.add_argument("--always", action="store_true", help="each time that the step comes")
parser.add_argument("--text", default="the night's error")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--step-seconds", type=float, default=0.05)
parser.add_argument("--strategy", default="auto")
parser.add_argument("--end", default="nothing", help="a mishap after training")
options = parser.parse_args()


def say(text):
    os.write(1, f"{text}\n".encode())


def strike(step, rank):
    time.sleep(0 if os.path.exists("hurry") else options.step_seconds)
    here = socket.gethostname() == options.on if options.on else rank == options.rank
    if here and str(step) in options.at.split(",") and (options.always or not os.path.exists(f"struck-{step}")):
        Path(f"struck-{step}").touch()
        globals()[options.mishap]()


def nothing():
    pass


def exception():
    raise RuntimeError(options.text)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def abort():
    os.abort()


def swell():
    hoard = [b"x" * 400_000_000]
    hang()
    return hoard


def run_out_of_quota():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def exit():
    sys.exit(3)


def exit_with_1():
    sys.exit(1)


def exit_at_once():
    os._exit(3)


def hang():
    threading.Event().wait()


def hang_with_the_gil():
    library, lock = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    library.pthread_mutex_lock(lock)
    library.pthread_mutex_lock(lock)


def wait_for_a_subprocess():
    subprocess.run(["sleep", "240"], check=True)


def wait_for_a_slow_thread():
    done = threading.Event()
    threading.Timer(240, done.set).start()
    done.wait()


def work_with_the_gil():
    ctypes.PyDLL(None).system(b"sleep 240")


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def wait_for_go():
    while not os.path.exists("go"):
        time.sleep(0.1)


def hang_at_exit():
    atexit.register(hang)


def hang_at_exit_with_the_gil():
    atexit.register(hang_with_the_gil)


def leave_a_thread():
    threading.Thread(target=hang).start()


def exception_and_hang_at_exit():
    hang_at_exit_with_the_gil()
    exception()


def exception_and_leave_a_thread():
    leave_a_thread()
    exception()


def exception_and_leave_a_listener():
    """In a session of its own. Each launch needs that port."""
    subprocess.Popen(["sleep", "3600"], pass_fds=[listener.fileno()], start_new_session=True)
    exception()


def tidy_up():
    if options.text == "and a teardown that hangs" and sys.exc_info()[0]:
        hang()


def end():
    globals()[options.end]()


if port := os.environ.get("MISHAP_PORT"):
    listener = socket.create_server(("127.0.0.1", int(port)))
with contextlib.suppress(KeyError):
    say(f"launch {os.environ['REQUEUE_BRIDGE_ATTEMPT']}.{os.environ['REQUEUE_BRIDGE_LAUNCH']}")
