"""Reads from the program's source what it has left to do. Where that is not sure, the answer is always no.

From outside, each hang looks like an honest wait: `finally: destroy_process_group()` after an exception like `except
OSError: sleep(300)`; a last line in `barrier()` like one with an evaluation after it; a round that never ends like work
after the loop; native code that hangs at exit after a return like that after `raise SystemExit(3)`.
"""

from __future__ import annotations

import ast
import dis
import functools
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

# Any other context manager might swallow an exception.
_PASSES_ON = re.compile(r"\w*[bB]ridge\b|open\(|(torch|wandb|mlflow|tempfile)\.|isolate_rng\(")
_LAST_WAITS = re.compile(r"([\w.]+\.)?(destroy_process_group|barrier|sleep)")
_SLEEPS_FOR_EVER = re.compile(r"while (True|1):\s+(time\.)?sleep\([\w.]+\)")
_LOADED_AT = time.time()


def cannot_catch(frame: FrameType) -> bool:
    """Whether an exception that is on its way up through this frame must end the program."""
    for one, line in traceback.walk_stack(frame):
        if one.f_globals.get("__name__") == "runpy":
            continue
        if not (path := _path(one.f_code.co_filename, line)):
            return False
        for outer, inner in zip(path, path[1:]):
            if isinstance(outer, ast.With) and not all(_PASSES_ON.match(ast.unparse(item)) for item in outer.items):
                return False
            if isinstance(outer, ast.Try):
                handlers = outer.handlers if inner in outer.body else []
                if _jumps(outer.finalbody) or not all(map(_passes_on, handlers)):
                    return False
    return True


def only_waits(frame: FrameType) -> bool:
    """Whether the program's very last statement is running, and is one that has no result."""
    for one, line in reversed(list(traceback.walk_stack(frame))):
        path = _path(one.f_code.co_filename, line)
        if not (path and all(map(_ends_with, path, path[1:])) and isinstance(last := path[-1], ast.Expr)):
            return False
        call = last.value
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "sys.exit" and call.args:
            call = call.args[0]
        if not isinstance(call, ast.Call) or any(isinstance(node, ast.Call) for node in list(ast.walk(call))[1:]):
            return False
        if _LAST_WAITS.fullmatch(ast.unparse(call.func)):
            return True
    return False


def sleeps_for_ever(frame: FrameType) -> bool:
    """Whether it is in a `while True` that does nothing else."""
    loop = _path(frame.f_code.co_filename, frame.f_lineno)[-2:][:1]
    return bool(loop) and bool(_SLEEPS_FOR_EVER.fullmatch(ast.unparse(loop[0])))


def places(frame: FrameType) -> list[tuple[str, int]]:
    """The file and line of each call, innermost first."""
    return [(one.f_code.co_filename, line) for one, line in traceback.walk_stack(frame)]


def has_left_its_loop(last_step: Iterable[tuple[str, int]], threads: Iterable[FrameType]) -> bool:
    """Whether no thread is in any `for` or `while` that the last step was in."""
    then = _loops(last_step)
    return bool(then) and not any(then & _loops(places(frame)) for frame in threads)


def outermost(frame: FrameType) -> FrameType:
    """Also reads the main module, while its file is still the code that runs."""
    frames = [one for one, _ in traceback.walk_stack(frame)]
    for one in frames:
        if one.f_globals.get("__name__") == "__main__":
            _tree(one.f_code.co_filename)
    return frames[-1]


def has_returned(frame: FrameType) -> bool:
    """And was not left by an exception, such as `SystemExit`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def _loops(calls: Iterable[tuple[str, int]]) -> set[tuple[str, int]]:
    nodes = ((name, node) for name, line in calls for node in _path(name, line))
    return {(name, node.lineno) for name, node in nodes if isinstance(node, (ast.For, ast.While))}


@functools.lru_cache(maxsize=256)
def _tree(name: str) -> ast.Module | None:
    try:
        # A file that was edited since is not the code that runs.
        return ast.parse(Path(name).read_bytes()) if os.path.getmtime(name) < _LOADED_AT else None
    except (OSError, SyntaxError, ValueError):
        return None


def _path(name: str, line: int) -> list[ast.AST]:
    """The statements around that line, from the function or module that holds it."""
    node: ast.AST | None = _tree(name)
    path: list[ast.AST] = []
    while node is not None:
        path = [node] if isinstance(node, ast.FunctionDef) else [*path, node]
        parts = (one for one in ast.iter_child_nodes(node) if isinstance(one, (ast.stmt, ast.ExceptHandler)))
        node = next((one for one in parts if one.lineno <= (line or 0) <= (one.end_lineno or 0)), None)
    return path


def _passes_on(handler: ast.ExceptHandler) -> bool:
    if handler.type is not None and ast.unparse(handler.type) in ("KeyboardInterrupt", "SystemExit"):
        return True
    last = handler.body[-1]
    return (isinstance(last, ast.Raise) or ast.unparse(last) == "sys.exit(1)") and not _jumps(handler.body)


def _jumps(body: list[ast.stmt]) -> bool:
    return any(isinstance(node, (ast.Return, ast.Break, ast.Continue)) for one in body for node in ast.walk(one))


def _ends_with(outer: ast.AST, inner: ast.AST) -> bool:
    if isinstance(outer, ast.If):
        return inner in (*outer.body[-1:], *outer.orelse[-1:])
    return isinstance(outer, (ast.Module, ast.FunctionDef)) and inner is outer.body[-1]


def of_other_threads() -> dict[int, FrameType]:
    """Their innermost frames. With the caller's own, a cycle would keep all that those hold alive after they end."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames
