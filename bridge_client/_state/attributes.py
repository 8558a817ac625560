"""Plain attributes that change during a fit: noticing which did, and giving them to another process's objects."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import enum
import inspect
import io
import itertools
import os
import pickle
import types
import zlib
from collections.abc import Iterator
from typing import Any, Callable, Optional

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from bridge_client._patches import is_ours
from bridge_client._state import code, digests
from bridge_client._state.pickling import dumps

# By name: whether it is still the object that it was, and its pickle. None for one that cannot be copied.
Copies = dict[str, Optional[tuple[bool, bytes]]]
_ITEMS, _MAX_DEPTH = 128, 8
_MAX_READ_BYTES, _MAX_HASHED = 32 << 20, 1 << 20
_BUFFER = "the buffer "
_CONTAINERS = (dict, list, tuple, set, collections.deque)
_NO_RECORDS = (torch.nn.Module, torch.Tensor, enum.Enum, io.IOBase)


def signature(value: Any, depth: int = 0) -> Any:
    """Changes when the value does, within one process. Of a long list, some items are looked at."""
    if isinstance(value, (*digests.SCALARS, range)):
        return repr(value)
    if digests.is_array(value):
        return digests.of_array(_local(value)) if depth == 0 else id(value)
    if isinstance(value, (list, tuple, collections.deque)) and depth < 3:
        places = digests.spread(len(value), _ITEMS >> 3 * depth)
        return len(value), [signature(value[at], depth + 1) for at in places]
    if isinstance(value, (dict, set)) and depth < 3:
        items = itertools.islice(value.items() if isinstance(value, dict) else value, _ITEMS >> 3 * depth)
        return len(value), [signature(item, depth + 1) for item in items]
    return id(value)


def closer_signature(value: Any) -> Any:
    """Also notices a few changed numbers in a long list or a large array, as in a table of each sample's loss."""

    def closely(one: Any) -> Any:
        if isinstance(one, torch.Tensor):
            return 0 if one.is_inference() else one._version
        if digests.is_array(one) and type(one).__name__ == "ndarray" and one.nbytes <= _MAX_READ_BYTES:
            return zlib.adler32(one.tobytes())
        if type(one) in (list, dict) and _ITEMS < len(one) <= _MAX_HASHED:
            with contextlib.suppress(TypeError):
                return hash(tuple(one.values() if type(one) is dict else one))
        return None

    inner = itertools.islice(value.values() if isinstance(value, dict) else value, _ITEMS) if _holds(value) else ()
    return signature(value), closely(value), list(map(closely, inner))


class Attributes:
    """Those of one object, against what they were when this was made; or all of them, of one that `is_new`."""

    def __init__(
        self, owner: object, skipped: frozenset[str] = frozenset(), signature: Any = signature, is_new: bool = False
    ) -> None:
        self.owner = owner
        self._skipped, self._signature = skipped, signature
        fields = () if is_new else self.fields().items()
        self._first = {name: (id(value), signature(value)) for name, value in fields}
        self.first_scalars = {name: value for name, value in fields if type(value) in (bool, int, float)}

    def fields(self) -> dict[str, Any]:
        """With a module's buffers that its `state_dict` leaves out."""
        own = vars(self.owner)
        fields = {name: one for name, one in own.items() if name not in self._skipped and not _shows_a_parameter(one)}
        fields.update(
            (_BUFFER + name, own["_buffers"].get(name)) for name in own.get("_non_persistent_buffers_set", ())
        )
        return fields

    def changed(self) -> dict[str, Any]:
        first, signature = self._first, self._signature
        return {
            name: one for name, one in self.fields().items() if name not in first or signature(one) != first[name][1]
        }

    def copies(self, most: int, is_copied: Callable[[Any], bool]) -> Copies:
        """Of those that have changed, up to `most` bytes each."""
        # A strategy sets `forward` anew for each step.
        changed = {name: one for name, one in self.changed().items() if not (inspect.ismethod(one) or is_ours(one))}
        copies = {name: copy_of(value, most) if is_copied(value) else None for name, value in changed.items()}
        return {name: None if copy is None else (self.is_the_first(name), copy) for name, copy in copies.items()}

    def is_the_first(self, name: str) -> bool:
        """Whether the attribute is still the object that it was, which others may also hold."""
        return name in self._first and id(self._get(name)) == self._first[name][0]

    def put(self, name: str, value: Any, in_place: bool) -> None:
        present = self._get(name)
        in_place &= isinstance(value, type(present))
        if in_place and isinstance(present, (list, collections.deque, dict, set)):
            present.clear()
            (present.update if isinstance(present, (dict, set)) else present.extend)(value)
        elif in_place and digests.is_array(present) and present.shape == value.shape and hasattr(value, "__setitem__"):
            with torch.no_grad():
                present[...] = value
        elif name.startswith(_BUFFER) and isinstance(self.owner, torch.nn.Module):
            self.owner.register_buffer(name.removeprefix(_BUFFER), value, persistent=False)
        else:
            vars(self.owner)[name] = value

    def _get(self, name: str) -> Any:
        fields = vars(self.owner)
        return (
            fields.get("_buffers", {}).get(name.removeprefix(_BUFFER)) if name.startswith(_BUFFER) else fields.get(name)
        )


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """What containers, and objects of the user's own classes, hold. Of a long list, the first items."""
    is_a_record = dataclasses.is_dataclass(type(value)) or (is_the_users(value) and not isinstance(value, _NO_RECORDS))
    if depth > _MAX_DEPTH or not (is_a_record or isinstance(value, _CONTAINERS)):
        yield value
        return
    items = value if isinstance(value, _CONTAINERS) else getattr(value, "__dict__", {})
    for item in itertools.islice(items.values() if isinstance(items, dict) else items, _ITEMS >> 2 * min(depth, 2)):
        yield from leaves(item, depth + 1)


def is_data(value: Any) -> bool:
    """Whether a copy can stand in for it. A sharded tensor belongs to its process group."""
    kinds = (enum.Enum, os.PathLike, torch.device, torch.dtype)
    return all((digests.is_plain(one) or isinstance(one, kinds)) and _local(one) is one for one in leaves(value))


def is_the_users(value: object) -> bool:
    is_a_bag = type(value) in (types.SimpleNamespace, argparse.Namespace)
    return is_a_bag or (hasattr(value, "__dict__") and code.is_own(type(value)))


def is_a_source(value: Any, depth: int = 0) -> bool:
    """A data set or a loader, or some of them. The script makes those, and their place is a part of its own."""
    if _holds(value) and depth < 2:
        return is_a_source(next(iter(value.values() if isinstance(value, dict) else value), None), depth + 1)
    kind = type(value)
    is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not isinstance(value, _NO_RECORDS)
    is_a_table = is_indexed and not (isinstance(value, _CONTAINERS) or digests.is_plain(value))
    # By `isinstance`, since accelerate's loaders only pose as PyTorch's.
    return is_a_table or isinstance(value, (Dataset, DataLoader, Sampler))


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


def _holds(value: object) -> bool:
    return isinstance(value, (dict, list, tuple))


def _local(value: Any) -> Any:
    """Reading a sharded tensor whole would be an exchange between ranks."""
    return value.to_local() if isinstance(value, torch.Tensor) and hasattr(value, "to_local") else value


def _shows_a_parameter(value: object) -> bool:
    """Such a view follows from the weights. FSDP frees the memory behind its own between steps."""
    return type(value) is torch.Tensor and isinstance(value._base, torch.nn.Parameter)
