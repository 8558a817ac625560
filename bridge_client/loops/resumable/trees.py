"""The tensors in a `state_dict`, which is a tree of dictionaries and lists."""

from __future__ import annotations

import copy
import secrets
from typing import Any, Callable

import torch

from bridge_client._protocol.fingerprints import digest
from bridge_client._state import digests

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A prime, so that no tensor's own rows line up with these.
_WIDTH = 2039
# A sum on the CPU first makes a copy that is up to eight times as large.
_PIECE = _WIDTH << 11


def mapped(tree: Any, change: Callable[[str, Any], Any], kind: Any = torch.Tensor, path: str = "") -> Any:
    """A copy with `change(path, leaf)` in place of each leaf of this `kind`."""
    if isinstance(tree, kind):
        return change(path, tree)
    if type(tree) in (list, tuple):
        return type(tree)(mapped(one, change, kind, f"{path}/{at}") for at, one in enumerate(tree))
    if not (isinstance(tree, dict) and type(tree).__module__ in ("builtins", "collections")):
        return tree
    # With the `_metadata` of a module's.
    made = copy.copy(tree)
    for key, one in tree.items():
        made[key] = mapped(one, change, kind, f"{path}/{key}")
    return made


def tensors(tree: Any) -> dict[str, Any]:
    """By path."""
    found: dict[str, Any] = {}
    mapped(tree, found.setdefault)
    return found


def is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "to_local")


def checksum(tensor: Any) -> str:
    """Of all of this rank's part, worked out where that lies. One that cannot be read is like no other."""
    if torch.nn.parameter.is_lazy(tensor):
        return ""
    local = digests.local_part(tensor)
    is_dense = type(local) is torch.Tensor and local.layout == torch.strided and not local.is_quantized
    if not is_dense or local.is_meta or local.is_conj() or local.element_size() not in _INTEGERS:
        return secrets.token_hex(8)
    bits = local.reshape(-1).view(_INTEGERS[local.element_size()])
    return digest(str(local.dtype), digests.of_array(local), list(map(_of_rows_and_columns, bits.split(_PIECE))))


def _of_rows_and_columns(bits: Any) -> str:
    """One sum would not tell where each number is, and ranks may each mark as many entries of a large table."""
    table = torch.nn.functional.pad(bits, (0, -len(bits) % _WIDTH)).view(-1, _WIDTH)
    # Those of the columns may overflow, which spares a second such copy.
    return digests.of_array(torch.cat([table.sum(1), table.sum(0, dtype=table.dtype).long()]))
