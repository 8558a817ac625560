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
import types
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from bridge_client._patches import is_ours
from bridge_client._state import code, digests, reach
from bridge_client._state.pickling import UNPICKLABLE, dumps

# By name: whether it is still the object that it was, and its pickle. None for one that cannot be copied.
Copies = dict[str, Optional[tuple[bool, bytes]]]
_ITEMS, _MAX_DEPTH = 128, 8
_MAX_READ_BYTES, _MAX_SUMMED_BYTES, _MAX_HASHED, _MAX_NODES = 32 << 20, 1 << 30, 1 << 20, 2000
# In one list or dictionary.
MAX_HELPERS = 64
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
        items = itertools.islice(dict.items(value) if isinstance(value, dict) else value, _ITEMS >> 3 * depth)
        return len(_inside(value)), [signature(item, depth + 1) for item in items]
    return id(value)


def closer_signature(value: Any) -> Any:
    """Also notices a few changed numbers in a long list or a large array, as in a table of each sample's loss."""

    def closely(one: Any) -> Any:
        if isinstance(one, torch.Tensor):
            return 0 if one.is_inference() else one._version
        if type(one).__name__ == "ndarray":
            return _of_numbers(one)
        if type(one).__module__.startswith("pandas") and hasattr(one, "to_numpy"):
            return digests.of(one)
        if isinstance(one, _CONTAINERS):
            with contextlib.suppress(TypeError):
                return hash(tuple(items)) if _ITEMS < len(items := _inside(one)) <= _MAX_HASHED else len(items)
            return len(items)
        # Whether an iterator has moved, nothing shows.
        return object() if reach.is_running(one) else signature(one, 1)

    nodes = [value]
    for node in nodes:
        if isinstance(node, _CONTAINERS) and len(nodes) < _MAX_NODES:
            nodes += (items := list(itertools.islice(_inside(node), _ITEMS)))
            # Fewer are each watched as a helper.
            nodes += [vars(one) for one in items if len(items) > MAX_HELPERS and is_the_users(one)]
        elif len(nodes) < _MAX_NODES:
            nodes += _slots(node)
    return signature(value), list(map(closely, nodes))


class _Method(NamedTuple):
    """Of the owner itself. Checkpoints name this class."""

    name: str


class Attributes:
    """Those of one object, against what they were when this was made; or all of them, of one that `is_new`."""

    def __init__(
        self, owner: object, skipped: frozenset[str] = frozenset(), signature: Any = signature, is_new: bool = False
    ) -> None:
        self.owner = owner
        self._skipped, self._signature = skipped, signature
        fields = () if is_new else self.fields().items()
        self._first = {name: (id(value), signature(value)) for name, value in fields}
        self.first_scalars = {name: value for name, value in fields if type(value) in (bool, int, float, type(None))}
        # Of those that the hooks for the start of training and of the epoch have left.
        self._of_the_hooks: dict[str, int] = {}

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

    def stay_changed(self, names: Iterable[str]) -> None:
        """Also once they are as they were at first."""
        self._first.update((name, (self._first[name][0], object())) for name in self._first.keys() & {*names})

    def is_of_the_hooks(self, name: str) -> bool:
        return self._of_the_hooks.get(name) == id(self._get(name))

    def gone(self) -> list[str]:
        return sorted(self._first.keys() - self.fields().keys())

    def is_new(self, name: str) -> bool:
        return name not in self._first

    def hooks_have_run(self) -> None:
        self._of_the_hooks = {name: id(value) for name, value in vars(self.owner).items()}

    def copies(self, changed: dict[str, Any], most: int, is_copied: Callable[[Any], bool]) -> Copies:
        """Up to `most` bytes each. With each goes whether others may hold it too, once the script has made it again."""
        found: Copies = {}
        for name, value in changed.items():
            # A strategy sets `forward` anew for each step.
            if inspect.ismethod(value) and value.__self__ is self.owner and value.__name__ != name:
                is_there = getattr(type(self.owner), value.__name__, None) is value.__func__
                found[name] = (False, dumps(_Method(value.__name__), most)) if is_there else None
            elif not (inspect.ismethod(value) or is_ours(value)):
                copy = copy_of(value, most) if is_copied(value) else None
                is_shared = self.is_the_first(name) or self.is_of_the_hooks(name)
                found[name] = None if copy is None else (is_shared, copy)
        return found

    def is_the_first(self, name: str) -> bool:
        """Whether the attribute is still the object that it was, which others may also hold."""
        return name in self._first and id(self._get(name)) == self._first[name][0]

    def has_held(self, value: object) -> bool:
        fields = vars(self.owner)
        return any(fields.get(name) is value and first == id(value) for name, (first, _) in self._first.items())

    def put(self, name: str, value: Any, in_place: bool) -> None:
        present = self._get(name)
        if isinstance(value, _Method):
            value = getattr(self.owner, value.name)
        in_place &= isinstance(value, type(present)) and (self.is_the_first(name) or not digests.is_array(present))
        if in_place and refill(present, value):
            return
        if in_place and digests.is_array(present) and present.shape == value.shape and hasattr(value, "__setitem__"):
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


def refill(present: Any, value: Any, depth: int = 0) -> bool:
    """Give a container or a helper what `value` holds, and keep the inner ones too. False for any other."""
    if type(value) is not type(present) or depth > _MAX_DEPTH:
        return False
    if isinstance(present, dict):
        items = {
            key: present[key] if key in present and refill(present[key], one, depth + 1) else one
            for key, one in value.items()
        }
        present.clear()
        # Not `update`, which in a Counter adds.
        for key, one in items.items():
            present[key] = one
    elif isinstance(present, (list, collections.deque, set)):
        # Others may hold the helpers in a list too, as a progress line does its meters.
        if type(present) is list and len({*map(id, present)}) == len(value) and all(map(is_the_users, value)):
            value = [old if refill(old, new, depth + 1) else new for old, new in zip(present, value)]
        present.clear()
        (present.update if isinstance(present, set) else present.extend)(value)
    else:
        is_a_helper = is_the_users(present) and not isinstance(present, (*_NO_RECORDS, tuple))
        return is_a_helper and refill(vars(present), vars(value), depth + 1)
    return True


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """What containers, and objects of the user's own classes, hold. Of a long list, the first items."""
    is_a_record = dataclasses.is_dataclass(type(value)) or (is_the_users(value) and not isinstance(value, _NO_RECORDS))
    if depth > _MAX_DEPTH or not (is_a_record or isinstance(value, _CONTAINERS)):
        yield value
        return
    items = value if isinstance(value, _CONTAINERS) else getattr(value, "__dict__", None) or _slots(value)
    for item in itertools.islice(_inside(items), _ITEMS >> 2 * min(depth, 2)):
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
    if isinstance(value, (dict, list, tuple)) and depth < 2:
        return is_a_source(next(iter(_inside(value)), None), depth + 1)
    kind = type(value)
    is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not isinstance(value, _NO_RECORDS)
    is_a_table = is_indexed and not (isinstance(value, _CONTAINERS) or digests.is_plain(value) or is_the_users(value))
    # By `isinstance`, since accelerate's loaders only pose as PyTorch's.
    return is_a_table or isinstance(value, (Dataset, DataLoader, Sampler))


def copy_of(value: object, most: int) -> bytes | None:
    with contextlib.suppress(*UNPICKLABLE):
        return dumps(value, most)
    return None


def put_tensor(tensor: Any, saved: Any) -> None:
    # A buffer may have grown. Else in place, since others may share its memory.
    if (tensor.shape, tensor.dtype) == (saved.shape, saved.dtype):
        tensor.data.copy_(saved)
    else:
        tensor.data = saved.to(tensor.device)


def _inside(container: Any) -> Collection[Any]:
    """Not by a dictionary's own methods: a library's lazy one imports a module for each item."""
    return dict.values(container) if isinstance(container, dict) else container


def _of_numbers(array: Any) -> object:
    """Notices one changed row of a NumPy array, as in a replay buffer; and of one too large to copy, many."""
    if array.nbytes <= _MAX_READ_BYTES:
        return zlib.adler32(array.tobytes())
    is_read = array.nbytes <= _MAX_SUMMED_BYTES and array.flags.c_contiguous and not array.dtype.hasobject
    total = int(array.reshape(-1).view("u1")[: array.nbytes & ~7].view("u8").sum()) if is_read else 0
    return total, zlib.adler32(array.flat[:: array.size >> 16 | 1].tobytes())


def _slots(value: object) -> list[Any]:
    kinds = [one for one in type(value).__mro__ if "__slots__" in vars(one) and code.is_own(one)]
    names = (name for kind in kinds for name, one in vars(kind).items() if inspect.ismemberdescriptor(one))
    return [getattr(value, name, None) for name in names]


def _local(value: Any) -> Any:
    """Reading a sharded tensor whole would be an exchange between ranks."""
    return value.to_local() if isinstance(value, torch.Tensor) and hasattr(value, "to_local") else value


def _shows_a_parameter(value: object) -> bool:
    """Such a view follows from the weights. FSDP frees the memory behind its own between steps."""
    return type(value) is torch.Tensor and isinstance(value._base, torch.nn.Parameter)
