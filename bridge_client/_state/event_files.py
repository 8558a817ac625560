"""TensorBoard's event files: which of them a writer has open, and taking back what was written after some time.

`purge_step` would not do. It drops every curve from one step on, though each may count its steps in its own way, and
one of TensorBoard's readers passes over the first such event.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import struct
from typing import Any, BinaryIO

from bridge_client._protocol import checkpoints

# A record's length and its CRC; then an event, which begins with the tag of its wall time, and that time.
_HEAD = struct.Struct("<Q4xBd")
_FRAME_BYTES, _WALL_TIME = 16, 0x09


def of(writer: Any) -> list[str]:
    """Of a `SummaryWriter` of PyTorch or tensorboardX. One that is closed has none."""
    inner = (getattr(one, "event_writer", None) for one in (getattr(writer, "all_writers", None) or {}).values())
    names = (getattr(getattr(one, "_ev_writer", one), "_file_name", None) for one in inner)
    return [checkpoints.locate(name) for name in names if name]


def set_aside(path: str, after: float) -> None:
    """Move the later events to a file beside it that TensorBoard does not read. They may show why training failed."""
    if checkpoints.is_url(path):
        return
    folder, name = os.path.split(path)
    with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
        if (end := _end(file, after)) < file.seek(0, os.SEEK_END):
            file.seek(end)
            with open(os.path.join(folder, name.replace("tfevents", "undone")), "ab") as aside:
                shutil.copyfileobj(file, aside)
            file.truncate(end)


def _end(file: BinaryIO, time: float) -> int:
    """Of the whole records up to that time."""
    size, end = file.seek(0, os.SEEK_END), 0
    while file.seek(end) + _HEAD.size <= size:
        length, tag, written = _HEAD.unpack(file.read(_HEAD.size))
        if end + length + _FRAME_BYTES > size or (tag == _WALL_TIME and written > time):
            break
        end += length + _FRAME_BYTES
    return end
