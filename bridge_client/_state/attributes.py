"""Plain attributes that change during a fit: noticing which did, and giving them to another process's objects."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import inspect
import itertools
import os
import pickle
from typing import Any, Optional

import torch

from bridge_client._state import digests
from bridge_client._state.pickling import dumps

# By name: whether it is still the object that it was, and its pickle. None for one that cannot be copied.
Copies = dict[str, Optional[tuple[bool, bytes]]]
_ITEMS, _MAX_DEPTH = 128, 8


def signature(value: Any, depth: int = 0) -> Any:
    """Changes when the value does, within one process. Of a long list, some items are looked at."""
    if isinstance(value, (*digests.SCALARS, range)):
        return repr(value)
    if digests.is_array(value):
        return digests.of_array(value) if depth == 0 else id(value)
    if isinstance(value, (list, tuple, collections.deque)) and depth < 3:
        places = digests.spread(len(value), _ITEMS >> 3 * depth)
        return len(value), [signature(value[at], depth + 1) for at in places]
    if isinstance(value, (dict, set)) and depth < 3:
        items = itertools.islice(value.items() if isinstance(value, dict) else value, _ITEMS >> 3 * depth)
        return len(value), [signature(item, depth + 1) for item in items]
    return id(value)


class Attributes:
    """Those of one object, against what they were when this was made."""

    def __init__(self, owner: object, skipped: frozenset[str] = frozenset()) -> None:
        self.owner = owner
        self._skipped = skipped
        self._first = {name: (id(value), signature(value)) for name, value in self.fields().items()}

    def fields(self) -> dict[str, Any]:
        fields = vars(self.owner).items()
        return {name: value for name, value in fields if name not in self._skipped and not _shows_a_parameter(value)}

    def changed(self) -> dict[str, Any]:
        first = self._first
        return {
            name: one for name, one in self.fields().items() if name not in first or signature(one) != first[name][1]
        }

    def copies(self, most: int) -> Copies:
        """Of those that have changed, up to `most` bytes each."""
        # A strategy sets `forward` anew for each step.
        changed = {name: value for name, value in self.changed().items() if not inspect.ismethod(value)}
        copies = {name: copy_of(value, most) if is_data(value) else None for name, value in changed.items()}
        return {name: None if copy is None else (self.is_the_first(name), copy) for name, copy in copies.items()}

    def is_the_first(self, name: str) -> bool:
        """Whether the attribute is still the object that it was, which others may also hold."""
        return name in self._first and id(vars(self.owner)[name]) == self._first[name][0]

    def put(self, name: str, value: Any, in_place: bool) -> None:
        present: Any = vars(self.owner).get(name)
        in_place &= isinstance(value, type(present))
        if in_place and isinstance(present, (list, collections.deque, dict, set)):
            present.clear()
            (present.update if isinstance(present, (dict, set)) else present.extend)(value)
        elif in_place and digests.is_array(present) and present.shape == value.shape and hasattr(value, "__setitem__"):
            with torch.no_grad():
                present[...] = value
        else:
            vars(self.owner)[name] = value


def is_data(value: Any, depth: int = 0) -> bool:
    """Whether a copy can stand in for it: plain values, also in containers of the script's own classes."""
    if digests.is_plain(value) or isinstance(value, (enum.Enum, os.PathLike, torch.device, torch.dtype)):
        return True
    if dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", None)
    if depth > _MAX_DEPTH or not isinstance(value, (dict, list, tuple, set, collections.deque)):
        return False
    items = itertools.islice(value.items() if isinstance(value, dict) else value, _ITEMS)
    return all(is_data(item, depth + 1) for item in items)


def copy_of(value: object, most: int) -> bytes | None:
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return dumps(value, most)
    return None


def put_tensor(tensor: Any, saved: Any) -> None:
    # A buffer may have grown. Else in place, since others may share its memory.
    if (tensor.shape, tensor.dtype) == (saved.shape, saved.dtype):
        tensor.data.copy_(saved)
    else:
        tensor.data = saved.to(tensor.device)


def _shows_a_parameter(value: object) -> bool:
    """Such a view follows from the weights. FSDP frees the memory behind its own between steps."""
    return type(value) is torch.Tensor and isinstance(value._base, torch.nn.Parameter)
