"""The tensors in a `state_dict`, which is a tree of dictionaries and lists."""

from __future__ import annotations

import copy
from typing import Any, Callable

import torch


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
