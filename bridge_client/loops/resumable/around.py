"""Finds an iterator around one of ours that counts for itself, and so would begin at 0 in a resume.

Such a one, as in `zip(run.steps(n), rates)`, lies on the interpreter's stack, where no variable shows it.
"""

from __future__ import annotations

import gc
import inspect
import itertools
from types import FrameType, GeneratorType

from bridge_client.loops.resumable.frames import Frames

_COUNTING = (enumerate, zip, itertools.islice, itertools.zip_longest, itertools.accumulate)


class Around:
    def __init__(self, frames: Frames) -> None:
        self._frames = frames
        # By the calling lines, since a search goes through all objects.
        self._found: dict[tuple[object, ...], str] = {}

    def counter(self, is_direct: bool) -> str:
        """Its name, or nothing. The loop is running; `is_direct` says that a `for` statement has asked for it."""
        frames = self._frames.all()
        running = [one for one in frames if one.f_code.co_flags & inspect.CO_GENERATOR]
        if is_direct and all(str(one.f_globals.get("__name__")).startswith("bridge_client.") for one in running):
            return ""
        if (lines := tuple((one.f_code, one.f_lasti) for one in frames)) not in self._found:
            self._found[lines] = _search(running)
        return self._found[lines]


def _search(running: list[FrameType]) -> str:
    for outer in (one for one in gc.get_objects() if type(one) in _COUNTING):
        held = gc.get_referents(outer)
        held += [inner for one in held if type(one) is tuple for inner in one]
        if any(type(one) is GeneratorType and one.gi_frame in running for one in held):
            return type(outer).__name__
    return ""
