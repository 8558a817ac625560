"""Digests that read all of a value, where those of `digests` read a few of its parts."""

from __future__ import annotations

import contextlib
import gc
import inspect
import os
import pickle
import secrets
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch
from torch.utils.data import Dataset

from bridge_client._protocol.fingerprints import digest
from bridge_client._startup import start
from bridge_client._state import code, digests
from bridge_client._state.architecture import saved_tensors
from bridge_client._state.attributes import closer_signature

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A prime, so that no tensor's own rows line up with these.
_WIDTH = 2039
# A sum on the CPU first makes a copy that is up to eight times as large.
_PIECE = _WIDTH << 11
# Of one array in a batch. The GPU may be waiting.
_MOST_NUMBERS = 1 << 16
_MAX_DEPTH = 6
# Of one value, without its arrays. Each evaluation reads them as it begins.
_MOST_BYTES = 16 << 20
_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinMethodType, types.ModuleType)
# A batch may point back at these.
_NO_CONTENT = (*_CODE, torch.nn.Module, Dataset)


def checksum(tensor: Any) -> str:
    """Of all of this rank's part, worked out where that lies. One that cannot be read is like no other."""
    return secrets.token_hex(8) if (found := checksum_if_readable(tensor)) is None else found


def checksum_if_readable(tensor: Any) -> str | None:
    if torch.nn.parameter.is_lazy(tensor):
        return ""
    local = digests.local_part(tensor)
    if local.layout != torch.strided:
        local = local.to_sparse_coo().coalesce()
        return digest(checksum(local.indices()), checksum(local.values()))
    is_dense = type(local) is torch.Tensor and not local.is_quantized
    if not is_dense or local.is_meta or local.is_conj() or local.element_size() not in _INTEGERS:
        return None
    bits = local.reshape(-1).view(_INTEGERS[local.element_size()])
    if len(bits) <= digests.WHOLE_ELEMENTS:
        return digest(str(local.dtype), digests.of_array(local))
    return digest(str(local.dtype), tuple(local.shape), list(map(_of_rows_and_columns, bits.split(_PIECE))))


def _of_rows_and_columns(bits: Any) -> str:
    """One sum would not tell where each number is, and ranks may each mark as many entries of a large table."""
    table = torch.nn.functional.pad(bits, (0, -len(bits) % _WIDTH)).view(-1, _WIDTH)
    # Those of the columns may overflow, which spares a second such copy.
    return digests.of_array(torch.cat([table.sum(1), table.sum(0, dtype=table.dtype).long()]))


def checksums(model: Any) -> dict[str, str]:
    return {name: checksum(tensor) for name, tensor in saved_tensors(model).items()}


def in_this_process(value: Any, is_apart: Callable[[Any], bool]) -> object:
    """Changes when any part of the value does, outside those that are `is_apart`. None for one that is too large."""
    try:
        _Reader(summed := _Summed(), is_apart).dump(value)
    except Exception:
        return None
    return summed.crc


class _Summed:
    crc = size = 0

    def write(self, data: Any) -> None:
        self.crc, self.size = zlib.crc32(data, self.crc), self.size + memoryview(data).nbytes
        if self.size > _MOST_BYTES:
            raise OverflowError


class _Reader(pickle.Pickler):
    """Pickle walks containers at native speed, and sees into most native classes."""

    def __init__(self, file: _Summed, is_apart: Callable[[Any], bool]) -> None:
        super().__init__(file, 5)
        self._is_apart = is_apart

    def reducer_override(self, value: Any) -> Any:
        if value is str or value is list:
            return NotImplemented
        if issubclass(type(value), torch.Tensor):
            return str, (checksum_if_readable(value),)
        if type(value).__name__ == "ndarray" and not value.dtype.hasobject:
            return str, (closer_signature(value),)
        if issubclass(type(value), _CODE) or self._is_apart(value):
            return str, ([id(value), *_native_numbers(value)],)
        try:
            parts = _reduced(value)
        except Exception:
            # A database shows no more of what it would lose than this. One that shows nothing may have changed.
            held = [one for one in gc.get_referents(value) if not isinstance(one, type)]
            parts = [getattr(value, "in_transaction", None), *(held or [secrets.token_hex(8)])]
        # As a state, which unlike the arguments may lead back to the value.
        return list, (), parts


def _native_numbers(value: Any) -> Iterator[object]:
    """Those that a library's native object shows of itself, such as the size of an index. No Python code runs."""
    kinds = filter(code.is_a_librarys, type(value).__mro__)
    for name, member in (one for kind in kinds for one in vars(kind).items()):
        with contextlib.suppress(Exception):
            if inspect.isgetsetdescriptor(member) or (isinstance(member, property) and inspect.isbuiltin(member.fget)):
                yield number if isinstance(number := member.__get__(value), (int, float)) else None
            elif name == "__len__" and inspect.ismethoddescriptor(member):
                yield member.__get__(value)()


def of_batch(batch: Any) -> str:
    """One that cannot be read is like no other."""
    try:
        return digest(_content(batch, 0))
    except Exception:
        return secrets.token_hex(8)


def _content(value: Any, depth: int) -> Any:
    if isinstance(value, (str, os.PathLike)):
        # A copy of the data on a node's own disk has the job's id in its paths.
        return start.masked(str(value)) if str(value).startswith("/") else str(value)
    if isinstance(value, digests.SCALARS):
        return value
    if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_nested):
        return _content(value.unbind(), depth) if value.is_nested else checksum(value)
    if digests.is_array(value):
        flat = value.reshape(-1)
        # An odd stride does not stay in one column, and so many numbers reach every sample.
        flat = flat[:: count // _MOST_NUMBERS | 1] if (count := flat.shape[0]) > _MOST_NUMBERS else flat
        if isinstance(value, torch.Tensor):
            return tuple(value.shape), count and zlib.crc32(digests.bytes_of(flat.detach()))
        is_text = value.dtype.kind in "OUS"
        return tuple(value.shape), _content(flat.tolist(), depth + 1) if is_text else digests.of_array(flat)
    if depth > _MAX_DEPTH or isinstance(value, _NO_CONTENT):
        return None
    if isinstance(value, Mapping):
        return [(_content(key, depth + 1), _content(one, depth + 1)) for key, one in value.items()]
    if isinstance(value, (list, tuple, set, frozenset)):
        found = [_content(one, depth + 1) for one in value]
        return found if isinstance(value, (list, tuple)) else sorted(map(ascii, found))
    # Any class may have a method of such a name, with another meaning.
    with contextlib.suppress(Exception):
        if hasattr(type(value), "to_numpy"):
            return _content(value.to_numpy(), depth + 1)
        if hasattr(type(value), "tobytes"):
            return zlib.crc32(value.tobytes())
    # Slots and native classes show their content only to pickle.
    return type(value).__name__, _content(getattr(value, "__dict__", None) or _reduced(value), depth + 1)


def _reduced(value: Any) -> list[Any]:
    _, *parts = value.__reduce_ex__(4)
    return [list(part) if isinstance(part, Iterator) else part for part in parts]
