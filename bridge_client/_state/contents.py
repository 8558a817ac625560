"""Digests that read all of a value, where those of `digests` read a few of its parts."""

from __future__ import annotations

import os
import secrets
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from bridge_client._protocol.fingerprints import digest
from bridge_client._startup import start
from bridge_client._state import digests
from bridge_client._state.architecture import saved_tensors

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A prime, so that no tensor's own rows line up with these.
_WIDTH = 2039
# A sum on the CPU first makes a copy that is up to eight times as large.
_PIECE = _WIDTH << 11
# Of one array in a batch. The GPU may be waiting.
_MOST_NUMBERS = 1 << 16
_MAX_DEPTH = 6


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


def of_batch(batch: Any) -> str:
    return digest(_content(batch, 0))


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
        flat = flat[:: len(flat) // _MOST_NUMBERS | 1]
        is_text = not isinstance(value, torch.Tensor) and value.dtype.kind in "OUS"
        return tuple(value.shape), _content(flat.tolist(), depth + 1) if is_text else digests.of_array(flat)
    if depth > _MAX_DEPTH or isinstance(value, (type, torch.nn.Module)):
        return None
    if isinstance(value, (list, tuple, Mapping)):
        return [_content(one, depth + 1) for one in (value.items() if isinstance(value, Mapping) else value)]
    if hasattr(type(value), "to_numpy"):
        return _content(value.to_numpy(), depth + 1)
    if hasattr(type(value), "tobytes"):
        return zlib.crc32(value.tobytes())
    return type(value).__name__, _content(getattr(value, "__dict__", None), depth + 1)
