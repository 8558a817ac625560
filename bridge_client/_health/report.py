"""One process's report: a file in the run's folder, which the agent can read whatever node the process is on.

It begins with JSON of a fixed length. After that come the stacks, as `faulthandler` writes them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import json
import os
import signal
import socket
import threading
import time

from bridge_client._protocol import environment
from bridge_client._protocol.files import HEAD_BYTES, Facts

# Ignored by default, so the agent may send it to any process of the workload.
STACK_SIGNAL = signal.SIGURG


class Report:
    """No failure here may reach the script."""

    def __init__(self, folder: str) -> None:
        task, rank = environment.task()
        rank = rank if "RANK" in os.environ else task
        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self.facts = Facts(int(rank) if rank.isdecimal() else 0, node, os.getpid())
        self._path = f"{folder}/{node}-{time.time_ns()}-{os.getpid()}"
        self._descriptor: int | None = None
        self._answers_signal = False
        self._lock = threading.RLock()

    def write(self, at_once: bool = False) -> None:
        """A network file system shows it to other nodes when the process ends, unless it is wanted `at_once`."""
        with self._lock, contextlib.suppress(OSError):
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
                os.lseek(self._descriptor, HEAD_BYTES, os.SEEK_SET)
            os.pwrite(self._descriptor, json.dumps(dataclasses.asdict(self.facts)).ljust(HEAD_BYTES).encode(), 0)
            if at_once:
                os.fsync(self._descriptor)

    def write_stacks(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._descriptor is not None:
                os.ftruncate(self._descriptor, os.lseek(self._descriptor, HEAD_BYTES, os.SEEK_SET))
                faulthandler.dump_traceback(self._descriptor)
                self.write(at_once=True)

    def answer_signal(self, wanted: bool) -> None:
        """That handler needs no GIL. A script that uses the signal keeps it."""
        if wanted and self._descriptor is not None and signal.getsignal(STACK_SIGNAL) == signal.SIG_DFL:
            faulthandler.register(STACK_SIGNAL, self._descriptor)
            self._answers_signal = True
        elif not wanted and self._answers_signal:
            faulthandler.unregister(STACK_SIGNAL)
            self._answers_signal = False

    def close(self) -> None:
        self.answer_signal(False)
        descriptor, self._descriptor, self._path = self._descriptor, None, ""
        if descriptor is not None:
            os.close(descriptor)
