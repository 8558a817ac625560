"""The thread that finishes a periodic save while training goes on, and the copy that it writes."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Callable

from bridge_client._protocol.errors import BridgeError
from bridge_client._ranks.group import Group
from bridge_client._storage.folder import Draft

if TYPE_CHECKING:
    from bridge_client._staging.buffers import Buffers
    from bridge_client._staging.snapshot import Snapshot

# After a crash a save gets twice as long as the last one took, or this. Its other ranks may be dead.
_LEAST_PATIENCE_SECONDS = 10.0
# For a cancelled thread to leave native code, in which Python's exit would abort the process.
_CANCEL_SECONDS = 3.0
_LEAST_LATE_SECONDS = 1800.0


class Background:
    """One save at a time. The threads of all ranks meet in a group of their own, and never wait for a loop.

    So a loop may `wait` anywhere, and all ranks know the same afterwards.
    """

    def __init__(self) -> None:
        self.is_cancelled = False
        self._snapshot: Snapshot | None = None
        self._has_explained = False
        self._buffers: Buffers | None = None
        self._group: Group | None = None
        self._thread: threading.Thread | None = None
        self._began = self._seconds = 0.0
        self._pid = os.getpid()

    @property
    def is_busy(self) -> bool:
        """For any thread but its own."""
        return self._thread not in (None, threading.current_thread()) and self._thread.is_alive()

    def copy(self, group: Group, draft: Draft, save: Callable[[], None]) -> None:
        """Run `save`, but leave to `write` what can wait."""
        if "torch" in sys.modules and not (self._snapshot and self._snapshot.is_in_vain):
            from bridge_client._staging.buffers import Buffers
            from bridge_client._staging.snapshot import Snapshot

            self._buffers = self._buffers or Buffers()
            self._snapshot = Snapshot(self._buffers, draft.partial)
            work: Callable[[], object] = functools.partial(self._snapshot.take, save)
        else:
            work = save
        try:
            why = draft.write(group, work)
        except BaseException:
            if self._snapshot is not None:
                self._snapshot.discard()
            raise
        if why and not self._has_explained:
            self._has_explained = True
            group.say(f"training waits while a periodic save is written, since {why}")

    def write(self) -> None:
        if self._snapshot is not None:
            self._snapshot.write(lambda: self.is_cancelled)

    def start(self, ranks: Group, work: Callable[[Group], None], is_late: Callable[[float], None]) -> None:
        """Training shows progress all the while, so nothing but `is_late` would tell of storage that is stuck."""
        group = self._group = self._group or ranks.beside()
        allowed = max(_LEAST_LATE_SECONDS, 5 * self._seconds)
        timer = threading.Timer(allowed, is_late, [allowed])
        timer.name, timer.daemon = "requeue-bridge-timer", True

        def run() -> None:
            with contextlib.suppress(RuntimeError):
                timer.start()
            work(group)
            timer.cancel()
            atexit.unregister(self._left_open)
            self._seconds = time.monotonic() - self._began

        self._began = time.monotonic()
        self._thread = threading.Thread(target=run, name="save of requeue-bridge", daemon=True)
        # A `Bridge` need not be closed.
        atexit.register(self._left_open)
        try:
            self._thread.start()
        except RuntimeError:
            run()

    def wait(self) -> None:
        if self._thread is not None and self.is_busy:
            self._thread.join()

    def close(self, may_finish: bool = True) -> None:
        if self._thread is not None and self.is_busy:
            patience = max(_LEAST_PATIENCE_SECONDS, 2 * self._seconds) if may_finish else 0.0
            self._thread.join(max(0.0, self._began + patience - time.monotonic()))
        if self._thread is not None and self._group is not None and self.is_busy:
            self.is_cancelled = True
            self._group.fail(BridgeError("its loop ended before its part was written"))
            self._group.abandon()
            self._thread.join(_CANCEL_SECONDS)
        if self._buffers is not None and not self.is_busy:
            self._buffers.release()

    def _left_open(self) -> None:
        if os.getpid() == self._pid:
            self.close()
