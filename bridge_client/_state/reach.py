"""What a loader can draw on: its data set and transforms, and the closures and globals of the user's code in those."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from bridge_client._state import code, digests, generators
from bridge_client._state.names import is_lightnings

_MAX_OBJECTS, _MAX_ITEMS = 4000, 128
_LEAVES = frozenset((*digests.SCALARS, range, torch.Tensor, torch.nn.Parameter, types.ModuleType))
_SEQUENCES = (list, tuple, collections.deque)


def walk(root: object) -> list[tuple[str, Any]]:
    """The nearest first, each with a path that is the same in every process. None of their own code runs."""
    found, seen = [("", root)], {id(root)}
    for path, value in found:
        for name, inner in _held(value):
            if type(inner) not in _LEAVES and id(inner) not in seen:
                seen.add(id(inner))
                found.append((f"{path}.{name}", inner))
        if len(found) > _MAX_OBJECTS:
            break
    return found


def owned_generators(reached: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {f"{path} ({generators.kind_of(one)})": one for path, one in reached if generators.is_generator(one)}


def is_running(value: object) -> bool:
    """Whether it is an iterator that has its place where nothing can read or set it. A file is mostly sought in."""
    kind = type(value)
    if kind is types.GeneratorType:
        return value.gi_frame is not None  # type: ignore[attr-defined]
    is_opaque = kind.__module__ in ("builtins", "itertools", "torch.utils.data.dataloader")
    return is_opaque and issubclass(kind, Iterator) and not issubclass(kind, io.IOBase)


def in_cells(cells: Iterable[tuple[str, types.CellType]]) -> Iterator[tuple[str, Any]]:
    for name, cell in cells:
        # It may be empty.
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents


def _held(value: Any) -> Iterable[tuple[object, Any]]:
    kind: Any = type(value)
    if issubclass(kind, _SEQUENCES) and kind.__module__ in ("builtins", "collections"):
        return enumerate(value) if len(value) <= _MAX_ITEMS else ()
    if issubclass(kind, dict):
        items = list(dict.items(value)) if dict.__len__(value) <= _MAX_ITEMS else []
        return [(key, one) for key, one in items if type(key) in (str, int)]
    if kind is types.FunctionType:
        return _of_a_function(value)
    if kind in (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod):
        return [(name, getattr(value, name, None)) for name in ("__self__", "__func__")]
    if kind is functools.partial:
        return [(name, getattr(value, name)) for name in ("func", "args", "keywords")]
    if issubclass(kind, type):
        # Not those that Python and its libraries add, such as annotations.
        members = [(name, one) for name, one in vars(value).items() if callable(one) or not name.startswith("__")]
        return [*members, ("bases", value.__bases__)] if _is_own(value) else ()
    if _is_out_of_bounds(kind) or is_running(value):
        return ()
    # A loader's workers are in `_iterator`.
    fields = [item for item in list(getattr(value, "__dict__", {}).items()) if item[0] != "_iterator"]
    return [*fields, ("class", kind)] if _is_own(kind) else fields


def _of_a_function(function: Any) -> Iterator[tuple[str, Any]]:
    yield from in_cells(zip(function.__code__.co_freevars, function.__closure__ or ()))
    if _is_own(function):
        yield "defaults", function.__defaults__
        scope = function.__globals__
        yield from ((name, scope[name]) for name in _names(function.__code__) if name in scope)


@functools.lru_cache(maxsize=1024)
def _names(body: types.CodeType) -> tuple[str, ...]:
    inner = (name for one in body.co_consts if isinstance(one, types.CodeType) for name in _names(one))
    return (*body.co_names, *inner)


def _is_own(kind: Any) -> bool:
    return isinstance(kind.__module__, str) and code.is_own(kind)


@functools.lru_cache(maxsize=1024)
def _is_out_of_bounds(kind: Any) -> bool:
    """A trainer leads to everything, and what a thread or a queue holds belongs to the process."""
    home = str(kind.__module__)
    is_foreign = is_lightnings(home) and not issubclass(kind, torch.utils.data.Sampler)
    is_foreign |= home.partition(".")[0] in (*digests.LIVE, "bridge_client", "weakref")
    return is_foreign or issubclass(kind, (types.ModuleType, torch.Tensor))
