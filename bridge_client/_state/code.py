"""The user's own code: which that is, and whether it has changed."""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, Callable

from bridge_client._protocol.fingerprints import digest
from bridge_client._startup import start
from bridge_client._state.names import is_lightnings

PART = "the digest of the code"
_STANDARD = os.path.dirname(os.__file__) + os.sep
_MAX_FILES = 2000
# Lightning's hooks.
_AFTER_TRAINING = re.compile(r"(on_)?(test|predict)_")
_PLUMBING = ("bridge_client", start.MODULE, "torch", "transformers", "accelerate")


@functools.cache
def is_installed(path: str) -> bool:
    return bool(re.search(r"/(site|dist)-packages/", path))


@functools.cache
def is_plumbing(path: str, module: str) -> bool:
    standard = path.startswith((_STANDARD, "<frozen")) and not is_installed(path)
    return standard or is_lightnings(module) or module.partition(".")[0] in _PLUMBING


def is_own(kind: Any) -> bool:
    """Of a class or a function."""
    return kind.__module__ == "__main__" or is_own_module(sys.modules.get(kind.__module__))


def is_own_module(module: object) -> bool:
    path, name = _file_and_name(module)
    return bool(path) and not is_installed(path) and not is_plumbing(path, name)


def is_a_librarys(kind: Any) -> bool:
    """Neither the user's, nor Python's, nor a framework's."""
    path, name = _file_and_name(sys.modules.get(kind.__module__))
    return bool(path) and is_installed(path) and not is_plumbing(path, name)


def _file_and_name(module: object) -> tuple[str, str]:
    """Not by getattr, which makes a lazy module load."""
    fields = getattr(module, "__dict__", {})
    return str(fields.get("__file__") or ""), str(fields.get("__name__"))


_sources: dict[str, str] = {}
_paths: list[str] = []
_looked_at: set[str] = set()


def sources() -> dict[str, str]:
    """A digest of each module that is not installed, as its file was when this process first asked."""
    for name in sorted(sys.modules.keys() - _looked_at) if len(sys.modules) > len(_looked_at) else ():
        _looked_at.add(name)
        path, own = _file_and_name(module := sys.modules.get(name))[0], is_own_module(module)
        if own and os.path.isfile(path) and path.endswith(".py") and len(_sources) < _MAX_FILES:
            with open(path, "rb") as file:
                label = os.path.basename(path) if name.endswith("main__") else name.replace(".", "/") + ".py"
                _sources[label] = hashlib.sha256(file.read()).hexdigest()[:12]
                _paths.append(path)
    return dict(_sources)


def paths() -> list[str]:
    sources()
    return list(_paths)


def of_training(actors: Iterable[object]) -> str:
    """A digest of the methods that the user has written for these objects, but for those that test or predict."""
    kinds = {kind for actor in {*map(type, actors)} for kind in actor.__mro__}
    return digest(sorted(map(_methods, filter(is_own, kinds))))


@functools.lru_cache(maxsize=256)
def _methods(kind: type) -> str:
    methods = {name: getattr(inspect.unwrap(one), "__code__", None) for name, one in _functions(kind)}
    return digest(
        {name: without_lines(one) for name, one in sorted(methods.items()) if not _AFTER_TRAINING.match(name)}
    )


def _functions(kind: type) -> Iterator[tuple[str, Any]]:
    members = ((name, getattr(one, "__func__", one)) for name, one in vars(kind).items() if not inspect.isclass(one))
    return ((name, one) for name, one in members if inspect.isfunction(one))


def without_lines(value: Any) -> Any:
    """A function's code without the lines' numbers, which move with any edit above."""
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, list(map(without_lines, value.co_consts))
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def notice_edits(before: dict[str, str], say: Callable[[str], None]) -> list[str]:
    """Returns what is approximate. `before` is what `sources` gave in the attempt that saved."""
    now = sources()
    if edited := sorted(name for name in before.keys() & now.keys() if before[name] != now[name]):
        say(f"warning: the script's code has changed since the checkpoint: {', '.join(edited[:10])}")
    return ["the script's code has changed"] * bool(edited)
