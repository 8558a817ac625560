"""Where a script keeps variables: in its running frames, and in the modules, classes and closures that those name."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType, FunctionType
from typing import Any, Callable, NamedTuple

from bridge_client._state import code, digests, reach
from bridge_client.loops.resumable import frames
from bridge_client.loops.resumable.frames import Frames


class Scope(NamedTuple):
    values: dict[str, Any]
    write: Callable[[dict[str, Any]], object]
    # Where it is a running one, whose code tells which variables are live.
    frame: FrameType | None = None


def running(of: Frames) -> dict[str, Scope]:
    """By label, the outermost first."""
    found: dict[str, Scope] = {}
    for frame in of.now():
        label, module = _label(frame.f_globals), frame.f_globals
        if label not in found or not frames.is_a_call(frame):
            found[label] = Scope(_public(module), module.update, None if frames.is_a_call(frame) else frame)
        if frames.is_a_call(frame):
            label = f"{frame.f_code.co_name}()"
            label += "'" * sum(other.rstrip("'") == label for other in found)
            found[label] = Scope(frames.read(frame), functools.partial(frames.write, frame), frame)
    return found


class Further:
    """The user's own that these scopes name. Only their numbers count: a flag or a table there is mostly a cache's."""

    def __init__(self, scopes: Mapping[str, Scope]) -> None:
        self._homes: dict[str, Any] = {}
        for label, scope in scopes.items():
            for name, one in scope.values.items():
                found = (item for item in _homes(f"{name} of {label}", one) if item[0] not in scopes)
                self._homes.update(found)

    def now(self) -> dict[str, Scope]:
        return {label: _scope(home) for label, home in self._homes.items()}


def _homes(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = value if issubclass(type(value), (type, FunctionType)) else type(value)
    if inspect.ismodule(value) and code.is_own_module(value):
        yield _label(vars(value)), value
    elif isinstance(kind.__module__, str) and code.is_own(kind):
        if (module := sys.modules.get(kind.__module__)) is not None:
            yield _label(vars(module)), module
        if isinstance(kind, type):
            yield f"the class {kind.__qualname__}", kind
        elif kind.__closure__:
            yield name, dict(zip(kind.__code__.co_freevars, kind.__closure__))


def _scope(home: Any) -> Scope:
    is_a_closure = isinstance(home, dict)

    def write(values: dict[str, Any]) -> None:
        for name, one in values.items():
            setattr(home[name], "cell_contents", one) if is_a_closure else setattr(home, name, one)

    values = dict(reach.in_cells(home.items())) if is_a_closure else _public(vars(home))
    return Scope(
        {name: one for name, one in values.items() if type(one) in (int, float) or digests.is_array(one)}, write
    )


def _label(module: Mapping[str, Any]) -> str:
    name = module.get("__name__")
    return "the script" if name in ("__main__", "__mp_main__") else f"the module {name}"


def _public(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: one for name, one in list(values.items()) if not name.startswith("__")}
