"""Finds a module's hyperparameters, whether or not it calls `save_hyperparameters()`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import inspect
import itertools
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bridge_client._state import names

_MAX_SECTIONS = 48
_MAX_LEAVES = 5000


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Of a value that is a section of a configuration."""
    if isinstance(value, functools.partial):
        return {"function": value.func, **value.keywords}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
        return dict(enumerate(value)) if 0 < len(value) < _MAX_SECTIONS and isinstance(value[0], Mapping) else None
    section = isinstance(value, (argparse.Namespace, types.SimpleNamespace)) or dataclasses.is_dataclass(type(value))
    if section or type(value).__name__.lower().endswith(("config", "cfg", "args", "params", "options", "settings")):
        return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return None


def items(section: Mapping[Any, Any]) -> dict[Any, Any]:
    found = {}
    for key in list(itertools.islice(section, _MAX_LEAVES)):
        # OmegaConf raises for a value that is missing, or that it cannot resolve here.
        with contextlib.suppress(Exception):
            found[key] = section[key]
    return found


def leaves(section: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    return itertools.islice(_leaves(section, prefix, {id(section)}), _MAX_LEAVES)


def _leaves(section: Mapping[Any, Any], prefix: str, inside: set[int]) -> Iterator[tuple[str, Any]]:
    for key, value in items(section).items():
        name = f"{prefix}{key}"
        if (fields := fields_of(value)) is not None and name.count(".") < 8 and id(value) not in inside:
            yield from _leaves(fields, f"{name}.", inside | {id(value)})
        else:
            yield name, value


def arguments(owner: object) -> dict[str, Any]:
    """The arguments of its constructor that it has kept as attributes."""
    return {name: vars(owner)[name] for name in _parameters(type(owner)) if name in vars(owner)}


def _parameters(kind: type) -> list[str]:
    own = (
        one for one in kind.__mro__ if not (names.is_lightnings(one.__module__) or one.__module__.startswith("torch."))
    )
    codes = (getattr(vars(one).get("__init__"), "__code__", None) for one in own)
    return [name for code in codes if code for name in code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]]


def optimizer_settings(module: Any) -> dict[str, Any]:
    """The rates and choices that `configure_optimizers` will read, which cannot be called this early."""
    function = inspect.unwrap(module.configure_optimizers)
    code = getattr(function, "__code__", None)
    if code is None:
        return {}
    read = {*code.co_names, *code.co_freevars}
    keys = read | {constant for constant in code.co_consts if isinstance(constant, str)}
    scopes = function.__globals__, inspect.getclosurevars(function).nonlocals if code.co_freevars else {}, vars(module)
    found = {name: scope[name] for scope in scopes for name in sorted(read & scope.keys())}
    return {
        name: value
        for name, value in leaves(found)
        if isinstance(value, (float, str)) and name.rpartition(".")[2] in keys
    }
