"""Takes a value apart into named texts, which are the same in two processes just where the value is.

It knows nothing of what a checkpoint keeps, and so can show what one loses. It calls none of the value's methods.
"""

from __future__ import annotations

import argparse
import collections
import enum
import hashlib
import os
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from bridge_client._protocol.fingerprints import digest
from bridge_client._protocol.traces import ARRAY, OF_THE_ATTEMPT, OPAQUE, UNREADABLE
from bridge_client._state import code, digests, generators, names

Leaves = Iterator[tuple[str, str]]
# Of one container, and of one value as a whole.
_MAX_ITEMS, _MAX_OBJECTS, _MAX_DEPTH = 2048, 20_000, 16
# An array above this that is no model's is likely data, and may lie on a disk. It is compared by a sample.
_MAX_BYTES = 1 << 28
# What they hold is shown by the batches. They may cache what this process has happened to load.
_DATA = (torch.utils.data.Dataset, torch.utils.data.DataLoader, torch.utils.data.Sampler)
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
_NUMBERS = (bool, int, float, complex)


def of_tensor(tensor: Any) -> str:
    """Of every bit of this rank's part, summed where it is: a copy to the host would take minutes for a large model."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return ARRAY
    local = digests.local_part(tensor)
    local = local.dequantize() if local.is_quantized else local if local.layout == torch.strided else local.to_dense()
    # FSDP frees the memory behind a tensor that it is not using.
    if type(local) is torch.Tensor and not local.untyped_storage().nbytes():
        return ARRAY
    if not local.shape:
        return _of_scalar(local.item())
    words = {1: torch.uint8, 2: torch.int16}.get(local.element_size(), torch.int32)
    sums = [
        (piece * torch.arange(1, len(piece) + 1, device=piece.device)).sum()
        for piece in local.contiguous().reshape(-1).view(words).split(1 << 22)
    ]
    return ARRAY + digest(tuple(local.shape), torch.stack(sums).tolist())


def of_layer(layer: Any, skipped: Collection[str] = ()) -> dict[str, Any]:
    """A module's plain attributes, but for the private ones where a library's class may keep its caches."""
    # Those of the trainer's own base class are `skipped` by name.
    kinds = (kind for kind in type(layer).__mro__ if not names.is_lightnings(kind.__module__))
    makers = (kind for kind in kinds if "__init__" in vars(kind) and not issubclass(torch.nn.Module, kind))
    has_caches = not all(map(code.is_own, makers))
    return {
        name: value
        for name, value in vars(layer).items()
        if not (name in _OF_ANY_MODULE or name in skipped or (has_caches and name.startswith("_")))
    }


class Outline:
    """`known` are the ids of objects that are noted elsewhere."""

    def __init__(self, known: Collection[int]) -> None:
        self._known = known
        self._inside: set[int] = set()
        self._left = 0

    def of(self, name: str, value: Any) -> dict[str, str]:
        """None, an empty container and a handle all give nothing, so that none of them differs from another."""
        self._left = _MAX_OBJECTS
        try:
            return dict(self._leaves(name, value))
        except Exception as error:
            return {name: UNREADABLE + type(error).__name__}

    def _leaves(self, name: str, value: Any) -> Leaves:
        self._left -= 1
        if value is None or id(value) in self._known or id(value) in self._inside:
            return
        if isinstance(value, (*digests.SCALARS, os.PathLike, enum.Enum, range)):
            yield name, _of_scalar(value)
        elif isinstance(value, torch.Tensor):
            # A view of a parameter follows from the weights.
            if not isinstance(value._base, torch.nn.Parameter):
                is_data = value.is_cpu and value.numel() * value.element_size() > _MAX_BYTES
                is_sampled = is_data and type(value) is torch.Tensor
                yield name, ARRAY + digests.of_array(value) if is_sampled else of_tensor(value)
        elif digests.is_array(value):
            yield name, _of_array(value)
        elif generators.is_generator(value):
            yield name, of_generator(value)
        elif self._left > 0 and len(self._inside) < _MAX_DEPTH:
            self._inside.add(id(value))
            try:
                yield from self._parts(name, value)
            finally:
                self._inside.discard(id(value))

    def _parts(self, name: str, value: Any) -> Leaves:
        if isinstance(value, (set, frozenset)):
            value = sorted(_of_scalar(one) if isinstance(one, digests.SCALARS) else "" for one in value)
        if isinstance(value, (list, tuple, collections.deque)):
            yield from self._items(name, list(value))
        elif isinstance(value, (dict, collections.UserDict)):
            yield from self._entries(name, value if isinstance(value, dict) else value.data)
        else:
            for field, one in self._fields(value).items():
                yield from self._leaves(f"{name}.{field}", one)

    def _items(self, name: str, items: list[Any]) -> Leaves:
        # As one, so that a list of durations belongs to the attempt together with its length.
        if items and all(type(one) in _NUMBERS for one in items):
            yield name, OPAQUE + digest(items)
            return
        found = [
            leaf for at in digests.spread(len(items), _MAX_ITEMS) for leaf in self._leaves(f"{name}[{at}]", items[at])
        ]
        if found:
            yield f"the length of {name}", repr(len(items))
        yield from found

    def _entries(self, name: str, entries: dict[Any, Any]) -> Leaves:
        items = list(dict.items(entries))
        if len(items) > _MAX_ITEMS:
            yield f"the length of {name}", repr(len(items))
        for at in digests.spread(len(items), _MAX_ITEMS):
            key, value = items[at]
            yield from self._leaves(f"{name}[{key!r}]" if _is_a_name(key) else f"{name}[entry {at}]", value)

    def _fields(self, value: Any) -> Mapping[str, Any]:
        if isinstance(value, torch.nn.Module):
            return {**value._parameters, **value._buffers, **value._modules, **of_layer(value)}
        if isinstance(value, torch.optim.Optimizer):
            groups = [{**group, "params": None} for group in value.param_groups]
            states = [value.state.get(one) for group in value.param_groups for one in group["params"]]
            return {"param_groups": groups, "state": states}
        kind = type(value)
        is_a_record = issubclass(kind, (types.SimpleNamespace, argparse.Namespace))
        # Any other object of a library is a handle: a file, a connection, a progress bar.
        if isinstance(value, _DATA) or not (is_a_record or code.is_own(kind) or hasattr(kind, "load_state_dict")):
            return {}
        members = (one for base in kind.__mro__ if "__slots__" in vars(base) for one in vars(base).values())
        slots = (one for one in members if type(one) is types.MemberDescriptorType)
        return {**{one.__name__: getattr(value, one.__name__, None) for one in slots}, **getattr(value, "__dict__", {})}


def of_generator(source: Any) -> str:
    return ARRAY + digest(generators.listed(generators.read(source)))


def _of_scalar(value: Any) -> str:
    if _is_a_path(value) or names.is_time(value):
        return OF_THE_ATTEMPT + digest(str(value))
    if isinstance(value, float):
        # Not NumPy's spelling.
        return float.__repr__(value)
    # A text could be a key.
    return repr(value) if isinstance(value, _NUMBERS) else OPAQUE + digest(value)


def _of_array(array: Any) -> str:
    if not array.shape:
        return _of_scalar(array.item())
    if array.nbytes > _MAX_BYTES or array.dtype.kind == "O":
        return ARRAY + digests.of_array(array)
    return ARRAY + digest(array.shape, hashlib.sha256(array.tobytes()).hexdigest())


def _is_a_path(value: object) -> bool:
    return names.is_path(value) and (os.path.isabs(str(value)) or " " not in str(value))


def _is_a_name(key: object) -> bool:
    """An object, its `id` or a path may be another in each process."""
    if isinstance(key, tuple):
        return all(map(_is_a_name, key))
    if isinstance(key, str):
        # A metric's name may have slashes too, but no file's ending.
        return len(key) < 200 and not (_is_a_path(key) and (os.path.isabs(key) or os.path.splitext(key)[1]))
    return isinstance(key, (int, float)) and abs(key) < 1e9
