"""Writes down the exception that ends a Python of the job, for the agent to find the first error among them.

The bundle loads this file only in a process that is failing. It imports nothing of ours, since the client's import
would have that failure count against the launch, and the script may well tolerate it. `files.Uncaught` is the layout.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
import traceback
from typing import Any

_FOLDER = "uncaught"
# CUDA puts the cause first in a long message, and NCCL last.
_HEAD_CHARACTERS, _TAIL_CHARACTERS = 300, 200
# As JSON, which may take twelve bytes for a character. An exit record has no more room.
_ERROR_BYTES = 12 * _HEAD_CHARACTERS
# A helper that fails every second of a week must not fill the disk.
_FILES_PER_RANK = 997


def describe(error: BaseException, began_at: float) -> dict[str, Any]:
    """Without the exception itself, which would keep the program's objects alive."""
    cause = error.__cause__ or error.__context__
    distributed: Any = sys.modules.get("torch.distributed")
    in_group = hasattr(distributed, "is_initialized") and distributed.is_initialized()
    # The batch script has a task's number too.
    given = os.environ.get("RANK") or os.environ.get("SLURM_PROCID", "") * ("SLURM_STEP_ID" in os.environ)
    return {
        "error": text_of(error),
        "cause": "" if cause is None else text_of(cause),
        "rank": distributed.get_rank() if in_group else int(given) if given.isdecimal() else None,
        "node": os.environ.get("SLURMD_NODENAME") or os.uname().nodename,
        "in_group": in_group,
        "began_at": began_at,
        "failed_at": time.time(),
    }


def text_of(error: BaseException) -> str:
    text = " ".join("".join(traceback.format_exception_only(type(error), error)).split())
    if len(text) > _HEAD_CHARACTERS + _TAIL_CHARACTERS:
        text = f"{text[:_HEAD_CHARACTERS]} ... {text[-_TAIL_CHARACTERS:]}"
    return text if len(json.dumps(text)) <= _ERROR_BYTES else text[:_HEAD_CHARACTERS]


def write(reports: str, described: dict[str, Any]) -> None:
    """Raises `OSError` where the launch is over, or its folder cannot be written from here."""
    folder = os.path.join(reports, _FOLDER)
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    path = f"{folder}/{described['node']}-{described['rank']}-{os.getpid() % _FILES_PER_RANK}"
    # Never empty in between: the launcher may kill this process at any moment.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w", encoding="ascii") as file:
        file.write(json.dumps({**described, "ended_at": time.time()}))
        file.truncate()
