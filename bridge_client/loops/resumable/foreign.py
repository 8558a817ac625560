"""Objects of libraries that have no `state_dict`, such as a meter, a distribution or an environment."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Container
from typing import Any

import torch

from bridge_client._state import code, digests, held, reach
from bridge_client._state.attributes import copy_of, is_a_source, leaves
from bridge_client._state.pickling import Bounded, Pickler, loads

_MAX_OBJECTS = 500
# By name: a digest, and the fields where those are plain data.
Changes = dict[str, tuple[str, "bytes | None"]]


class Foreign:
    """`saved` are the ids of what is kept in another way. `objects` are always by name."""

    def __init__(self, model: Any, saved: Container[int], objects: dict[str, Any]) -> None:
        self._model, self._saved = model, saved
        self._at_first = {name: self._digest(one) for name, one in objects.items()}

    def changes(self, objects: dict[str, Any], most: int) -> Changes:
        found: Changes = {}
        for name, one in objects.items():
            if (digest := self._digest(one)) is not None and digest != self._at_first.get(name):
                fields = getattr(one, "__dict__", None)
                found[name] = digest, copy_of(fields, most) if fields and digests.is_plain(fields) else None
        return found

    def put(self, objects: dict[str, Any], changes: Changes) -> list[str]:
        """Returns those that differ. Of one with more than plain data, only its library could say how to restore it."""
        differing = [name for name in objects if name in changes and self._digest(objects[name]) != changes[name][0]]
        for name in differing:
            if (fields := changes[name][1]) is not None and hasattr(objects[name], "__dict__"):
                vars(objects[name]).update(loads(fields))
        return [name for name in differing if self._digest(objects[name]) != changes[name][0]]

    def copy(self, value: object, most: int) -> bytes | None:
        """Of a whole object, unless a copy would be cut off from the process or from the model."""
        if is_a_source(value) or not self._is_self_contained(value):
            return None
        memory = held.memory_of(self._model)

        def refuse(one: object) -> None:
            if isinstance(one, torch.Tensor) and (hasattr(one, "to_local") or held.address(one) in memory):
                raise pickle.PicklingError

        (pickler := _Pickler(buffer := Bounded(most))).look = refuse
        with contextlib.suppress(Exception):
            pickler.dump(value)
            return buffer.getvalue()
        return None

    def _digest(self, value: object) -> str | None:
        """Of one that may hold state. Those of Python and of the frameworks hold settings and caches."""
        # Not within the user's own objects, whose attributes are looked at one by one.
        is_one = any(map(_is_foreign, leaves(value) if type(value) in (list, tuple, dict) else [value]))
        return digests.of(value) if is_one and self._is_self_contained(value) else None

    def _is_self_contained(self, value: object) -> bool:
        """A logger leads to a file or a thread, and a helper of the model's to the model."""
        found = [one for _, one in reach.walk(value)]
        return len(found) < _MAX_OBJECTS and not any(id(one) in self._saved or _is_a_handle(one) for one in found)


class _Pickler(Pickler):
    look: Any

    def persistent_id(self, value: object) -> None:
        self.look(value)


def _is_foreign(value: Any) -> bool:
    is_an_object = hasattr(value, "__dict__") and not (callable(value) or held.has_a_state(value) or is_a_source(value))
    return is_an_object and code.is_a_librarys(type(value)) and not digests.is_plain(value)


def _is_a_handle(value: object) -> bool:
    kind = type(value)
    is_of_the_process = str(kind.__module__).partition(".")[0] in {*digests.LIVE} - {"random"}
    return is_of_the_process or issubclass(kind, (io.IOBase, torch.nn.Module)) or reach.is_running(value)
