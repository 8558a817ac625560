"""Reads how the workload's training processes have ended, which a script's own status may hide."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path

from bridge_client._protocol import files
from host_agent.core.events import Died


def deaths(private: Path, script_has_ended: bool) -> Iterator[Died]:
    """Each is told once."""
    folder = private / files.EXIT_RECORDS
    for name in sorted(os.listdir(folder)) if folder.is_dir() else []:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError), open(folder / name, "r+b", 0) as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                unsaid, alive = "was killed in its loop, or left it without a word", False
            except OSError:
                if not script_has_ended:
                    continue
                unsaid, alive = "was still in its loop when the script ended", True
            word = json.loads(file.read(files.EXIT_RECORD_BYTES))
            os.unlink(folder / name)
            if word["how"] or word["open"] or word["signal"]:
                how, claim = str(word["how"] or unsaid), str(word["claim"])
                yield Died(how, claim, bool(word["in_loop"]), int(word["signal"]), bool(word["is_warning"]), alive)
