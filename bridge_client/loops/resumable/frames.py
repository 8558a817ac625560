"""The script's frames between its `with` block and our code, and reading and setting their variables."""

from __future__ import annotations

import ctypes
import inspect
import sys
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

from bridge_client._state.code import is_installed, is_plumbing


class Frames:
    """Made as the block is entered."""

    def __init__(self) -> None:
        self._block = next(iter(_callers()), None)
        self._package = _package(self._block) if self._block else ""

    def now(self) -> list[FrameType]:
        """The outermost first. A library's frames, as a progress bar's, are left out, unless the block is in it."""
        found = []
        for frame in _callers():
            if not is_installed(frame.f_code.co_filename) or _package(frame) == self._package:
                found.append(frame)
            if frame is self._block:
                break
        return found[::-1]


def is_a_call(frame: FrameType) -> bool:
    """If not, its variables are a module's."""
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def read(frame: FrameType) -> dict[str, Any]:
    found = dict(frame.f_locals)
    _forget(frame)
    return found


def write(frame: FrameType, values: Mapping[str, Any]) -> None:
    frame.f_locals.update(values)
    if sys.version_info < (3, 13) and is_a_call(frame):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    _forget(frame)


def _forget(frame: FrameType) -> None:
    """Before Python 3.13 a call's `f_locals` is a copy, which would keep a step's tensors alive."""
    if sys.version_info < (3, 13) and is_a_call(frame) and not {"locals", "vars"} & {*frame.f_code.co_names}:
        frame.f_locals.clear()


def _callers() -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return [one for one in frames if not is_plumbing(one.f_code.co_filename, str(one.f_globals.get("__name__")))]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__package__") or frame.f_globals.get("__name__")).partition(".")[0]
