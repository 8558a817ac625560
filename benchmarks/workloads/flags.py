"""The faults that a victim brings upon itself when it finds their file. One rank gets each."""

import contextlib
import os
import socket
import threading
import time


def step(seconds):
    time.sleep(0 if os.path.exists("hurry") else seconds)
    if os.path.exists(f"bad-{socket.gethostname()}"):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    with contextlib.suppress(FileNotFoundError):
        os.remove("exception")
        raise RuntimeError("the night's error")
    with contextlib.suppress(FileNotFoundError):
        os.remove("hang")
        threading.Event().wait()
