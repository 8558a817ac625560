"""One process's report: a file in the run's folder, which the agent can read whatever node the process is on.

It begins with the exit record and the latest sample, as JSON of a fixed length. After that come the stacks, as
`faulthandler` writes them.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
import threading
import time

from bridge_client._protocol.files import JSON_BYTES, ExitRecord, Sample

# Ignored by default, so the agent may send it to any process of the workload.
STACK_SIGNAL = signal.SIGURG


class Report:
    """No failure here may reach the program."""

    def __init__(self, folder: str, record: ExitRecord) -> None:
        self.sample = Sample()
        self._record = record
        self._path = f"{folder}/{record.node}-{time.time_ns()}-{record.pid}"
        self._descriptor: int | None = None
        self._answers_signal = False
        self._lock = threading.RLock()

    def write(self, at_once: bool = False) -> None:
        """A network file system shows it to other nodes when the process ends, unless it is wanted `at_once`."""
        with self._lock, contextlib.suppress(OSError):
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
                os.lseek(self._descriptor, JSON_BYTES, os.SEEK_SET)
            head = json.dumps([vars(self._record), vars(self.sample)])
            os.pwrite(self._descriptor, head.ljust(JSON_BYTES).encode(), 0)
            if at_once:
                os.fsync(self._descriptor)

    def write_stacks(self, sample: Sample) -> None:
        self.sample = sample
        with self._lock, contextlib.suppress(OSError):
            if self._descriptor is not None:
                os.ftruncate(self._descriptor, os.lseek(self._descriptor, JSON_BYTES, os.SEEK_SET))
                faulthandler.dump_traceback(self._descriptor)
                self.write(at_once=True)

    def answer_signal(self, wanted: bool) -> None:
        """That handler needs no GIL. A program that uses the signal keeps it."""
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
