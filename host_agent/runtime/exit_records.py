"""Reads how the workload's training processes have ended, which a script's own status may hide.

If a script hides both its status and srun's lines, two failures go unseen: a first attempt that fails before it makes a
loop, and `raise SystemExit(1)` outside training. `sys.exit(1)` is seen.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path

from bridge_client._protocol import files
from bridge_client._protocol.errors import INTERRUPTED_STATUS
from host_agent.core.events import Died


def deaths(private: Path, script_has_ended: bool) -> Iterator[Died]:
    """Each is told once."""
    folder = private / files.EXIT_RECORDS
    for name in sorted(os.listdir(folder)) if folder.is_dir() else []:
        with contextlib.suppress(OSError, ValueError, TypeError), open(folder / name, "r+b", 0) as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_alive = False
            except OSError:
                if not script_has_ended:
                    continue
                is_alive = True
            record = files.ExitRecord(**json.loads(file.read(files.JSON_BYTES)))
            os.unlink(folder / name)
            if record.is_bad:
                in_loop, has_failed = record.in_loop or record.loop_broke, record.is_fatal
                # One that has failed, and only is slow to go, has not been left behind.
                left_running = is_alive and not has_failed
                how = _how(record, is_alive)
                yield Died(how, record.claim, in_loop, record.signal, record.is_warning, left_running)


def _how(record: files.ExitRecord, is_alive: bool) -> str:
    if record.is_fatal:
        return f"raised {record.error}" if record.error else f"exited with status {record.status or INTERRUPTED_STATUS}"
    if is_alive:
        return "was still in its loop when the script ended"
    return "was killed in its loop, or left it without a word"
