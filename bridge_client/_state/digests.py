"""Digests of batches, data sets and other values: cheap at any size, and the same in every process.

No code of the value's own runs, so that no file is opened and no random number drawn.
"""

from __future__ import annotations

import collections
import enum
import hashlib
import itertools
import math
import os
import types
from collections.abc import Mapping
from typing import Any

import torch

from bridge_client._protocol.fingerprints import digest
from bridge_client._startup import start
from bridge_client._state import names

SCALARS = (type(None), bool, int, float, complex, str, bytes)
WHOLE_ELEMENTS = 1 << 17
_ITEMS = 32
_MAX_OBJECTS = 2000
_MAX_DEPTH = 8
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)
# What these hold belongs to the process, and not to the data.
LIVE = ("threading", "_thread", "multiprocessing", "concurrent", "logging", "socket", "queue", "random", "tqdm")


def spread(count: int, most: int = _ITEMS) -> list[int]:
    """Up to `most` + 1 places among `count`, with the first and the last."""
    return sorted({*range(0, count, max(1, -(-count // most))), count - 1}) if count else []


def is_from(package: str, value: object) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) or all(hasattr(type(value), one) for one in ("__array_interface__", "shape"))


def of_array(array: Any) -> str:
    """Of a large array only a grid is read, so that one on disk stays there."""
    shape = tuple(array.shape)
    if isinstance(array, torch.Tensor):
        if array.layout != torch.strided or array.is_meta or array.is_quantized:
            return str(shape)
        array = array.detach()
    if math.prod(shape) > WHOLE_ELEMENTS:
        side = max(2, int(1024 ** (1 / len(shape))))
        array = array[tuple(slice(None, None, max(1, size // side)) for size in shape)]
    if isinstance(array, torch.Tensor):
        array = array.cpu()
        content = repr(array.tolist()).encode() if array.numel() < 512 else bytes_of(array)
    else:
        content = repr(Digester().of(array.tolist())).encode() if array.dtype.kind in "OUS" else array.tobytes()
    return f"{shape}{hashlib.sha256(content).hexdigest()[:16]}"


def bytes_of(tensor: torch.Tensor) -> bytes:
    content = bytearray(tensor.numel() * tensor.element_size())
    torch.frombuffer(content, dtype=tensor.dtype).copy_(tensor.reshape(-1))
    return bytes(content)


def local_part(tensor: Any) -> Any:
    """This rank's shard, or all of a tensor that has none."""
    # ZeRO-3 keeps it beside an empty parameter.
    tensor = getattr(tensor, "ds_tensor", tensor)
    return getattr(tensor, "to_local", tensor.detach)().detach()


def sample(tensor: Any) -> str:
    """A few numbers of this rank's part, or nothing of one that is not dense."""
    if (local := local_part(tensor)).layout != torch.strided or local.is_meta:
        return ""
    # An odd stride does not stay in one column.
    return repr(local.reshape(-1)[:: local.numel() // 8 | 1].tolist())


def of_weights(module: torch.nn.Module) -> list[str]:
    """A few numbers of each parameter, which is enough to notice that they are other weights."""
    ready = (parameter for parameter in module.parameters() if not torch.nn.parameter.is_lazy(parameter))
    return list(filter(None, map(sample, ready)))


def of(value: object) -> str:
    return digest(Digester().of(value))


def only_the_batch(batch: Any) -> Any:
    """A collator's own kind of mapping holds more than the batch."""
    return dict(batch) if isinstance(batch, Mapping) else batch


class Digester:
    """Leaves out what may be a path, a time or an id, which can change between attempts while the data does not."""

    def __init__(self) -> None:
        # By field, the first value of which the digest lacks some or all.
        self.left_out: dict[str, Any] = {}
        self._fields: list[str] = []
        self._left = _MAX_OBJECTS
        self._inside: set[int] = set()

    def of(self, value: Any) -> Any:
        if isinstance(value, (str, os.PathLike)):
            text = str(value)
            kept = start.masked(os.path.basename(text)[:200] if "/" in text and " " not in text else text[:200])
            if kept != text:
                self.left_out.setdefault(".".join(self._fields), text)
            return kept
        if isinstance(value, (*SCALARS, range, enum.Enum)):
            return "a time" if names.is_time(value) else repr(value)
        kind, self._left = type(value), self._left - 1
        if isinstance(value, _CODE):
            return getattr(value, "__name__", "")
        if self._left < 0 or len(self._inside) > _MAX_DEPTH or id(value) in self._inside:
            return kind.__name__
        if is_array(value):
            return of_array(value)
        self._inside.add(id(value))
        try:
            return self._of_parts(value)
        finally:
            self._inside.discard(id(value))

    def _of_parts(self, value: Any) -> Any:
        kind, home = type(value), type(value).__module__ or ""
        if isinstance(value, (list, tuple, collections.deque)):
            # A subset's indices may differ from another's in one place.
            if 0 < len(value) <= WHOLE_ELEMENTS and {*map(type, value)} == {int}:
                return hash(tuple(value))
            return len(value), [self.of(value[at]) for at in spread(len(value))]
        if isinstance(value, dict):
            return len(value), self._of_fields(dict(itertools.islice(value.items(), _ITEMS)))
        if isinstance(value, (set, frozenset)):
            return len(value)
        if home.startswith("pandas") and hasattr(value, "to_numpy") and hasattr(value, "__len__"):
            return len(value), of_array(getattr(value, "iloc", value)[spread(len(value))].to_numpy())
        if isinstance(value, torch.nn.Module) or names.extends_lightning(kind) or home.partition(".")[0] in LIVE:
            return kind.__name__
        fields = getattr(value, "__dict__", {})
        return kind.__name__, self._of_fields(
            {name: one for name, one in fields.items() if "cache" not in name.lower()}
        )

    def _of_fields(self, fields: dict[Any, Any]) -> list[Any]:
        found = []
        for name, item in fields.items():
            self._fields.append(name if isinstance(name, str) and name.isidentifier() else "")
            if isinstance(item, (*SCALARS, os.PathLike)) and item is not None and _is_idle(name, item):
                self.left_out.setdefault(".".join(self._fields), item)
            elif item is not None:
                found.append((self.of(name), self.of(item)))
            self._fields.pop()
        return found


def _is_idle(name: object, value: object) -> bool:
    return name == "rank" or names.means_nothing(str(name), value)


def is_plain(value: object, depth: int = 0) -> bool:
    """Data, which a copy can stand in for. Of a long list, some items are looked at."""
    kind = type(value)
    if kind in SCALARS or kind is range or (is_array(value) and not isinstance(value, torch.nn.Parameter)):
        return True
    if depth > _MAX_DEPTH:
        return False
    if isinstance(value, dict) and kind.__module__ in ("builtins", "collections"):
        return all(is_plain(item, depth + 1) for item in itertools.islice(value.items(), _ITEMS))
    if isinstance(value, (list, tuple, set, collections.deque)) and kind.__module__ in ("builtins", "collections"):
        return all(is_plain(item, depth + 1) for item in itertools.islice(value, _ITEMS))
    return kind.__module__.startswith("pandas")
