"""Where the user's code begins a fit: its function and line, and the loops around it."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from bridge_client._protocol import environment
from bridge_client._state.code import is_installed, is_plumbing

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class CallSite:
    """The call of fit() that is under way."""

    def __init__(self) -> None:
        self._frames = []
        self.has_ckpt_path = False
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if not is_plumbing(frame.f_code.co_filename, str(frame.f_globals.get("__name__"))):
                self._frames.append(frame)
            elif frame.f_code.co_name == "_fit_impl":
                # Lightning shows it nowhere else before it loads.
                self.has_ckpt_path |= bool(_values(frame, ("ckpt_path",)).get("ckpt_path"))
            frame = frame.f_back
        self._own = [frame for frame in self._frames if not is_installed(frame.f_code.co_filename)] or self._frames

    def site(self) -> str:
        """Empty in a process that Lightning has spawned."""
        if not self._own:
            return ""
        code, main = self._own[0].f_code, self._own[0].f_globals.get("__name__") in ("__main__", "__mp_main__")
        function = "the top level" if code.co_name == "<module>" else f"{code.co_name}()"
        return function if main else f"{function} of {os.path.basename(code.co_filename)}"

    def lines(self) -> list[str]:
        """As text, since their numbers move with every edit."""
        frames = self._own if environment.began_in_this_attempt() else []
        return [_line(frame.f_code.co_filename, frame.f_lineno) for frame in frames]

    def loops(self) -> dict[str, Any]:
        """The variables of the loops that it is in, such as a fold's number."""
        found: dict[str, Any] = {}
        for frame in reversed(self._frames if environment.began_in_this_attempt() else []):
            for name, value in _values(frame, _loop_variables(frame.f_code.co_filename, frame.f_lineno)).items():
                found[name + "'" * sum(other.rstrip("'") == name for other in found)] = value
        return found

    def trial(self) -> Any:
        """Optuna's, whose choices are hyperparameters wherever the script puts them."""
        kind = getattr(sys.modules.get("optuna"), "Trial", None)
        for frame in reversed(self._own) if kind else []:
            for value in _values(frame, frame.f_code.co_varnames[: frame.f_code.co_argcount]).values():
                if type(value) is kind:
                    return value
        return None


def _values(frame: FrameType, wanted: tuple[str, ...]) -> dict[str, Any]:
    # Before Python 3.13, reading a function's variables fills the very dict that its own `locals()` returned.
    in_function = _is_function(frame.f_code)
    if not wanted or (in_function and "locals" in frame.f_code.co_names):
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
def _line(path: str, number: int) -> str:
    line = linecache.getline(path, number).partition("#")[0]
    return re.sub(r"\s|(max|min)_(epochs|steps|time)\s*=[^,)]*", "", line)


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
