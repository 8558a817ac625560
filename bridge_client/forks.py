"""Keeps forks, such as a DataLoader's, away from gRPC, which can hang either side of one.

Each call has a channel of its own. A fork waits for the call, and then for gRPC's threads, which outlast
the channel by a moment.
"""

from __future__ import annotations

import contextlib
import glob
import os
import threading
import time
from collections.abc import Iterator

# A thread that began during a call and lives longer than this is somebody else's.
_PATIENCE_SECONDS = 2.0

_calling = threading.Lock()
_began: dict[str, float] = {}


def _threads() -> set[str]:
    return set(glob.glob("/proc/self/task/*"))


@contextlib.contextmanager
def kept_out() -> Iterator[None]:
    with _calling:
        before = _threads()
        try:
            yield
        finally:
            pythons = {f"/proc/self/task/{thread.native_id}" for thread in threading.enumerate()}
            _began.update(dict.fromkeys(_threads() - before - pythons, time.monotonic()))
            _lingering()


def _lingering() -> bool:
    for thread, since in list(_began.items()):
        if not os.path.exists(thread) or time.monotonic() - since > _PATIENCE_SECONDS:
            del _began[thread]
    return bool(_began)


def _before_fork() -> None:
    _calling.acquire()
    while _lingering():
        time.sleep(0.001)


os.register_at_fork(before=_before_fork, after_in_parent=_calling.release, after_in_child=_calling.release)
