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
        self._block = next((one for one, _ in traceback.walk_stack(sys._getframe(1)) if not _is_plumbing(one)), None)
        self._package = _package(self._block) if self._block else ""

    def now(self) -> list[FrameType]:
        """The outermost first. A library's frames, as a progress bar's, are left out, unless the block is in it."""
        own = (one for one in reversed(self.all()) if not _is_plumbing(one))
        return [one for one in own if not is_installed(one.f_code.co_filename) or _package(one) == self._package]

    def all(self) -> list[FrameType]:
        """From the caller's to the block's."""
        found = [sys._getframe(1)]
        while found[-1] is not self._block and (outer := found[-1].f_back) is not None:
            found.append(outer)
        # Not the caller's, which would hold a list that holds it.
        return found[1:]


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


def _is_plumbing(frame: FrameType) -> bool:
    return is_plumbing(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__package__") or frame.f_globals.get("__name__")).partition(".")[0]
