"""Keeps forks, such as a DataLoader's, away from gRPC, which can hang either side of one."""

from __future__ import annotations

import contextlib
import glob
import logging  # noqa: F401
import os
import threading
import time
from collections.abc import Iterator

# A thread that began during a call and lives longer than this is somebody else's.
_PATIENCE_SECONDS = 1.0

_calling = threading.Lock()
# A fork also takes the lock of `logging`, which gRPC needs during a call. The hook registered last runs first, so
# `logging` is imported above: the fork then waits for the call before it takes that lock.
os.register_at_fork(before=_calling.acquire, after_in_parent=_calling.release, after_in_child=_calling.release)


@contextlib.contextmanager
def kept_out() -> Iterator[None]:
    """Around the whole life of a channel. gRPC's threads outlast it by a moment, and are waited for too."""
    with _calling:
        before = _native_threads()
        try:
            yield
        finally:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            # Twice, since a listing can miss a thread while another ends.
            while (_native_threads() | _native_threads()) - before and time.monotonic() < deadline:
                time.sleep(0.001)


def _native_threads() -> set[str]:
    pythons = {f"/proc/self/task/{thread.native_id}" for thread in threading.enumerate()}
    return set(glob.glob("/proc/self/task/*")) - pythons
