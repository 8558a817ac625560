"""The user's code that some objects lead to, and the variables outside those objects that it names.

A hook may gather its results in a global list as well as in an attribute, and read a threshold from either.
"""

from __future__ import annotations

import dis
import functools
import itertools
import os
from collections.abc import Container, Iterable
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from bridge_client._protocol.fingerprints import digest
from bridge_client._state import code, digests, reach
from bridge_client._state.attributes import MAX_HELPERS, is_a_source, is_the_users
from bridge_client._state.held import Items

_MAX_OBJECTS = 100_000
_ABSENT = object()


class Named:
    """`idle` are the names of methods that will not run."""

    def __init__(self, roots: Iterable[object], idle: Container[str]) -> None:
        # Of attributes and keys, without leading underscores.
        self.names: set[str] = set()
        # By function, a digest of its code.
        self.code: dict[str, str] = {}
        self._variables = Items()
        self._homes: dict[str, tuple[Any, str]] = {}
        self._idle, self._found, seen = idle, list(roots), set()
        for value in itertools.islice(self._found, _MAX_OBJECTS):
            if id(value) not in seen:
                seen.add(id(value))
                self._follow(value)
        self._found = []

    def variables(self) -> Items:
        """The same object each time, with their present values as its attributes."""
        values = {label: _read(*home) for label, home in self._homes.items()}
        vars(self._variables).clear()
        vars(self._variables).update((label, one) for label, one in values.items() if one is not _ABSENT)
        return self._variables

    def write_back(self) -> None:
        for label, value in vars(self._variables).items():
            home, name = self._homes[label]
            if _read(home, name) is not value:
                home.update({name: value}) if type(home) is dict else setattr(home, name, value)

    def _follow(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._found += filter(None, [vars(value).get("__wrapped__")])
            if code.is_own(value) and "__wrapped__" not in vars(value):
                self._function(value)
        elif issubclass(kind, type):
            for base in filter(code.is_own, value.__mro__):
                self._class(base)
        elif kind in (MethodType, BuiltinMethodType):
            self._found.append(getattr(value, "__func__", None))
            self._bound(getattr(value, "__name__", "a method"), {"object": value.__self__})
        elif kind is functools.partial:
            self._found.append(value.func)
            self._bound("a partial", {**dict(enumerate(value.args)), **value.keywords})
        elif kind in (list, tuple, dict):
            self._found += itertools.islice(value.values() if kind is dict else value, MAX_HELPERS)
        elif issubclass(kind, torch.nn.Module):
            fields = vars(value)
            self._found += kind, *value.children(), *fields["_forward_hooks"].values()
            self._found += *fields["_forward_pre_hooks"].values(), *(fields.values() if code.is_own(kind) else ())
        elif kind not in digests.SCALARS and is_the_users(value) and not is_a_source(value):
            self._found += kind, *vars(value).values()

    def _class(self, kind: type) -> None:
        for name, member in vars(kind).items():
            inner = member.fget if type(member) is property else getattr(member, "__func__", member)
            if type(inner) is FunctionType:
                self._found += [inner] * (name != "__init__" and name not in self._idle)
            elif not name.startswith("__") and digests.is_plain(member):
                self._variable(name, kind, name)

    def _function(self, function: FunctionType) -> None:
        body = function.__code__
        names, of_the_module = _names(body)
        self.names.update(name.lstrip("_") for name in names)
        label = function.__qualname__
        self.code[label] = digest(self.code.get(label), code.without_lines(body))
        for name, cell in zip(body.co_freevars, function.__closure__ or ()):
            self._variable(name, cell, "cell_contents")
        given = zip(reversed(body.co_varnames[: body.co_argcount]), reversed(function.__defaults__ or ()))
        self._bound(function.__name__, {**dict(given), **(function.__kwdefaults__ or {})})
        for name in of_the_module:
            self._variable(name, function.__globals__, name)
            if type(module := function.__globals__.get(name)) is ModuleType and code.is_own_module(module):
                for inner in sorted(names & vars(module).keys()):
                    self._variable(f"{name}.{inner}", vars(module), inner)

    def _bound(self, holder: str, values: dict[Any, Any]) -> None:
        """No name leads to these, so they can change only in place."""
        for key, value in values.items():
            if value is None or issubclass(type(value), torch.nn.Module):
                self._found.append(value)
            else:
                self._variable(f"{holder}'s {key}", {"": value}, "")

    def _variable(self, label: str, home: Any, name: str) -> None:
        value = _read(home, name)
        self._found.append(value)
        if issubclass(type(value), (type, FunctionType, ModuleType)) or value is os.environ:
            return
        while (known := self._homes.setdefault(label, (home, name)))[0] is not home or known[1] != name:
            label += "'"


def _read(home: Any, name: str) -> Any:
    if type(home) is not CellType:
        return (home if type(home) is dict else vars(home)).get(name, _ABSENT)
    return dict(reach.in_cells([(name, home)])).get(name, _ABSENT)


@functools.lru_cache(maxsize=4096)
def _names(body: CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """All that it could look up, also by `getattr`; and its global variables."""
    inner = [_names(one) for one in body.co_consts if isinstance(one, CodeType)]
    texts = (one for one in body.co_consts if isinstance(one, str) and one.isidentifier())
    used = {step.argval for step in dis.get_instructions(body) if step.opname.endswith("_GLOBAL")}
    names = frozenset(body.co_names).union(texts, *(one[0] for one in inner))
    return names, tuple(sorted(used.union(*(one[1] for one in inner))))
