"""Where the user's code begins a fit: its function and line, the loops around it, and the values at hand."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import linecache
import os
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from bridge_client._identity import hyperparameters
from bridge_client._identity.values import PLAIN
from bridge_client._protocol import environment
from bridge_client._protocol.fingerprints import FLAG, digest
from bridge_client._state.code import is_installed, is_plumbing

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MAX_ITEMS, _MAX_FIELDS, _MAX_DEPTH, _MAX_VARIABLES = 48, 200, 4, 1000
_MAX_TEXT = 1000
_NOTHING = object()
_CODE = (type, FunctionType, BuiltinFunctionType)


class CallSite:
    """The call that is under way, as plain data. In a process that outlives attempts, little of it counts."""

    # The one that came, in a pickle, from the process which has spawned this one.
    _handed_down: CallSite | None = None

    def __init__(self) -> None:
        frames = []
        self.ckpt_path: object = None
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if not is_plumbing(frame.f_code.co_filename, str(frame.f_globals.get("__name__"))):
                frames.append(frame)
            elif frame.f_code.co_name == "_fit_impl":
                # Lightning shows it nowhere else before it loads.
                self.ckpt_path = self.ckpt_path or _values(frame, ("ckpt_path",)).get("ckpt_path")
        own = [frame for frame in frames if not is_installed(frame.f_code.co_filename)]
        self.site = _site((own or frames)[0]) if frames else ""
        self.trial = _trial(own or frames)
        self.is_handed_down = False
        frames, own = (frames, own) if environment.began_in_this_attempt() else ([], [])
        # The file and the line's number in each of the user's frames.
        self.places = [(frame.f_code.co_filename, frame.f_lineno) for frame in own or frames]
        self.loops = _loops(frames)
        self.variables: dict[str, Any] = {}
        for frame in reversed(own):
            # The script's objects may do anything when they are looked at, and its threads may change them.
            with contextlib.suppress(Exception):
                self.variables.update(_variables(frame))

    @classmethod
    def current(cls) -> CallSite:
        """The ranks that Lightning spawns have none of the script's frames."""
        here = cls()
        has_own = any(os.path.isfile(path) for path, _ in here.places)
        return here if has_own or cls._handed_down is None else cls._handed_down

    def __getstate__(self) -> dict[str, Any]:
        # A value's class may be one that cannot be imported.
        plain = {part: _builtin(vars(self)[part]) for part in ("loops", "variables")}
        trial = self.trial and Trial(self.trial.number, _builtin(self.trial.params))
        return {**vars(self), **plain, "trial": trial}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, is_handed_down=True)
        CallSite._handed_down = self

    def lines(self) -> list[tuple[str, int]]:
        """By their text, since their numbers move with every edit; and which of the lines with that text each is."""
        return [_line(*place) for place in self.places]

    def sources(self) -> list[str]:
        """While these digests stay the same, another line is another call."""
        return [_source(path) for path, _ in self.places]


class Trial(NamedTuple):
    """Optuna's choices are hyperparameters wherever the script puts them."""

    number: int
    params: dict[str, Any]


def _site(frame: FrameType) -> str:
    code, main = frame.f_code, frame.f_globals.get("__name__") in ("__main__", "__mp_main__")
    function = "the top level" if code.co_name == "<module>" else f"{code.co_name}()"
    return function if main else f"{function} of {os.path.basename(code.co_filename)}"


def _trial(frames: list[FrameType]) -> Trial | None:
    kind = getattr(sys.modules.get("optuna"), "Trial", None)
    for frame in reversed(frames) if kind else []:
        for value in _values(frame, frame.f_code.co_varnames[: frame.f_code.co_argcount]).values():
            if type(value) is kind:
                return Trial(value.number, value.params)
    return None


def _loops(frames: list[FrameType]) -> dict[str, Any]:
    """The plain variables of the loops around the call, such as a fold's number."""
    found: dict[str, Any] = {}
    for frame in reversed(frames):
        for name, value in _values(frame, _loop_variables(frame.f_code.co_filename, frame.f_lineno)).items():
            if _is_plain(value):
                found[name + "'" * sum(other.rstrip("'") == name for other in found)] = _kept(value)
    return found


def _variables(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Its plain values, also those in the configurations and the `self` that it holds."""
    code = frame.f_code
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if _is_function(code) else tuple(frame.f_locals)
    values, given = _values(frame, names), code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if "self" in values:
        values["self"] = getattr(values["self"], "__dict__", {})
    looped, function = _loop_variables(code.co_filename, frame.f_lineno), code.co_name * _is_function(code)
    for name, value in itertools.islice(_leaves(values), _MAX_VARIABLES):
        variable, is_a_field = name.partition(".")[0], "." in name
        if (told := _telling(value, is_given=variable in (*given, *looped))) is _NOTHING:
            continue
        if variable in given and variable != "self":
            yield f"{function}({name})", told
        else:
            kind = FLAG * (type(told) is bool and not is_a_field)
            yield kind + (f"{function}.{name}" if function else name), told


def _builtin(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _builtin(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_builtin, value))
    return value if type(value).__module__ in ("builtins", "numpy") else str(value)


def _leaves(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Any other mapping than a configuration may be a data set, which reads a file for each item."""
    for key, value in values.items():
        kind = type(value)
        is_foreign = issubclass(kind, Collection) and not (issubclass(kind, dict) or "Config" in kind.__name__)
        if not isinstance(key, (str, int)) or str(key).startswith("__" if not prefix else "_"):
            continue
        if is_foreign or issubclass(kind, (*PLAIN, *_CODE, ModuleType)) or prefix.count(".") >= _MAX_DEPTH:
            yield f"{prefix}{key}", value
        elif (fields := hyperparameters.fields_of(value)) is not None:
            # The size of a table of results tells how far the script has come.
            inner = hyperparameters.items(fields) if len(fields) < _MAX_FIELDS else {}
            yield from [(f"{prefix}{key}", len(fields))] if kind is dict else []
            yield from _leaves(inner, f"{prefix}{key}.")


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in (tuple, list):
        return len(value) < _MAX_ITEMS and depth < 3 and all(_is_plain(item, depth + 1) for item in value)
    # Not `isinstance`, which would wake a lazy proxy.
    return issubclass(type(value), PLAIN) or (type(value).__module__ == "numpy" and getattr(value, "shape", 1) == ())


def _telling(value: Any, is_given: bool) -> Any:
    """What of a variable could tell one fit from another."""
    if issubclass(type(value), float) and not is_given and float(f"{value:.8g}") != float(f"{value:.14g}"):
        # Nobody has typed so many digits: it is a duration or a loss.
        return _NOTHING
    if _is_plain(value):
        return _kept(value)
    if is_given and issubclass(type(value), _CODE):
        # As where a loop tries several losses.
        return value.__name__
    return len(value) if type(value) in (list, tuple, set) else _NOTHING


def _kept(value: Any) -> Any:
    """A copy that is small, though the variable may hold a whole corpus."""
    if type(value) in (list, tuple):
        return type(value)(map(_kept, value))
    if isinstance(value, (str, bytes)) and len(value) > _MAX_TEXT:
        return f"{len(value)} {value[:: len(value) // _MAX_TEXT]!r}"
    return hash(value) if isinstance(value, int) and value.bit_length() > _MAX_TEXT else value


def _values(frame: FrameType, wanted: tuple[str, ...]) -> dict[str, Any]:
    # Before Python 3.13, reading a function's variables fills the very dict that its `locals()` or `vars()` returned.
    in_function = _is_function(frame.f_code)
    if not wanted or (in_function and {"locals", "vars"} & {*frame.f_code.co_names}):
        return {}
    variables = frame.f_locals
    found = {name: variables[name] for name in wanted if name in variables}
    if in_function and type(variables) is dict:
        # That dict would keep alive a model that the script deletes to make room for the next.
        variables.clear()
    return found


def _is_function(code: CodeType) -> bool:
    # CO_OPTIMIZED
    return bool(code.co_flags & 1)


@functools.cache
def _line(path: str, number: int) -> tuple[str, int]:
    *before, line = ("".join(one.partition("#")[0].split()) for one in linecache.getlines(path)[:number] or [""])
    return line, before.count(line)


@functools.cache
def _source(path: str) -> str:
    return digest(linecache.getlines(path))


@functools.cache
def _loop_variables(path: str, line: int) -> tuple[str, ...]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:
        return ()
    return tuple(sorted({node.id for node in _targets(tree, line) if isinstance(node, ast.Name)}))


def _targets(parent: ast.AST, line: int) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(parent):
        if not getattr(node, "lineno", line) <= line <= getattr(node, "end_lineno", line):
            continue
        if isinstance(node, ast.For):
            yield from ast.walk(node.target)
        elif isinstance(node, _COMPREHENSIONS):
            yield from (part for generator in node.generators for part in ast.walk(generator.target))
        elif isinstance(node, ast.While):
            tested = {part.id for part in ast.walk(node.test) if isinstance(part, ast.Name)}
            counted = (part.target for part in ast.walk(node) if isinstance(part, ast.AugAssign))
            yield from (target for target in counted if getattr(target, "id", None) in tested)
        yield from _targets(node, line)
