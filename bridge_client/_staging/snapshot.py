"""Defers the writes of one save, whoever makes them.

Each framework saves in its own way, but all hand their tensors to `torch.save` or to safetensors. For the length of a
save, those two only copy what goes into the checkpoint. The files are the same as ever, once `write` has run.

PyTorch's `async_save` does not fit: it writes only its own format, and its collectives would run beside training's or
need a second process group. Its stagers move tensors to the CPU, which a resume would show.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
import threading
import traceback
from types import FrameType
from typing import Any, Callable, NamedTuple

from bridge_client import _patches
from bridge_client._protocol.errors import BridgeError
from bridge_client._staging import formats
from bridge_client._staging.buffers import Buffers, NoRoom
from bridge_client._state import code

_NO_ROOM = "the job's memory has no room for a copy of the state; a higher --mem would make room"
_LOOKED = "the code that saves goes on to what may use its files; to be quicker, have it save its tensors last"
# These are known to do nothing more with a file that they have saved.
_TRUSTED = ("deepspeed", "peft", "safetensors")
# What reaches a file, another thread or another process goes through one of these modules, and only these of their
# functions and classes surely do not.
_SYSTEM = ("posix", "io", "_io", "_posixsubprocess", "_thread", "_queue", "_socket", "_multiprocessing")
_HARMLESS = ("fspath", "getpid", "_path_normpath", "get_ident", "RLock", "BufferedWriter", "TextIOWrapper")
_COLLECTIVES = "torch.distributed.distributed_c10d"
_PIECE_BYTES = 64 << 20
_current = threading.local()


def later(work: Callable[[], None]) -> None:
    """Leave this part of a save to its thread, if it has one."""
    snapshot = getattr(_current, "snapshot", None)
    work() if snapshot is None else snapshot.chores.append(work)


class _Write(NamedTuple):
    name: str
    start: int
    content: Callable[[Any], None]
    # Where the file goes on with something else.
    end: int | None


class Snapshot:
    """Of the checkpoint at `path`. Where it gives up, it writes what it has, and leaves the rest to the libraries."""

    def __init__(self, buffers: Buffers, path: str) -> None:
        self.gave_up = ""
        # Whether the next one would fare the same.
        self.is_in_vain = False
        self.chores: list[Callable[[], None]] = []
        self._buffers, self._path = buffers, path
        self._writes: list[_Write] = []
        # How many of the patched calls are under way.
        self._depth = 0
        self._is_guarded = False
        self._error: BaseException | None = None

    def take(self, save: Callable[[], object]) -> str:
        """Returns why it gave up, if it did."""
        self._buffers.begin()
        wrappers: dict[str, tuple[str, Callable[..., Any]]] = {
            # Not `torch`: a script may have put a function of its own there, which writes something else.
            "torch.serialization": ("save", self._torch),
            "safetensors.torch": ("save_file", self._safetensors),
            # It calls the first for each tensor, and is not guarded until it has done.
            "torch.distributed.checkpoint": ("save", lambda save, *given, **named: save(*given, **named)),
        }
        with contextlib.ExitStack() as undo:
            holders = _holders()
            for home, (name, wrapper) in wrappers.items():
                if (function := getattr(sys.modules.get(home), name, None)) is not None:
                    patched = functools.partial(self._intercept, wrapper, function)
                    for fields, alias in (one for one in holders if one[0].get(one[1]) is function):
                        undo.enter_context(_patches.entry("deferred writes", fields, alias, patched))
            _current.snapshot = self
            try:
                save()
            except Exception:
                # Native code that reads a file gets past the guard.
                self.is_in_vain |= self._is_guarded
                raise
            finally:
                _current.snapshot = None
                if self._is_guarded:
                    sys.setprofile(None)
        if self._error is not None:
            raise self._error
        return self.gave_up

    def discard(self) -> None:
        self._writes, self.chores = [], []
        self._buffers.release()

    def write(self, is_cancelled: Callable[[], bool]) -> None:
        def check() -> None:
            if is_cancelled():
                raise BridgeError("it was cancelled")
            if self._buffers.were_given_back:
                raise BridgeError("the job needed its memory, so the copy of the state was given up")

        try:
            if self._writes:
                self._buffers.hold()
                self._write(check)
                check()
        except BaseException as error:
            # Any other is a fault of this way to save, and would come again.
            self.is_in_vain |= not any(isinstance(one, (OSError, BridgeError)) for one in (error, error.__context__))
            self.discard()
            raise
        self._buffers.rest()
        while self.chores:
            self.chores.pop(0)()

    def _write(self, check: Callable[[], None]) -> None:
        writes, self._writes = self._writes, []
        with contextlib.ExitStack() as stack:
            opened = functools.cache(lambda name: _Checked(stack.enter_context(open(name, "r+b")), check))
            for name, start, content, end in writes:
                (file := opened(name)).raw.seek(start)
                content(file)
                if end not in (None, file.raw.tell()):
                    raise RuntimeError(f"a tensor in {name} has another length than was left for it")

    def _intercept(self, wrapper: Callable[..., Any], function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        if getattr(_current, "snapshot", None) is not self or self.gave_up:
            return function(*given, **named)
        if self._is_guarded:
            sys.setprofile(None)
        self._depth += 1
        try:
            return wrapper(function, *given, **named)
        finally:
            self._depth -= 1
            if not self._depth and self._writes and (self._is_guarded or _is_called_by_the_script()):
                self._guard()

    def _torch(self, save: Callable[..., None], obj: Any, f: Any, *more: Any, **options: Any) -> None:
        is_usual = not more and options in ({}, {"_use_new_zipfile_serialization": True})
        at_once = functools.partial(save, obj, f, *more, **options)
        self._defer(f if is_usual else None, lambda: formats.of_torch(self._buffers, obj), at_once)

    def _safetensors(self, save: Callable[..., None], tensors: Any, filename: Any, metadata: Any = None) -> None:
        at_once = functools.partial(save, tensors, filename, metadata)
        self._defer(filename, lambda: formats.of_safetensors(self._buffers, tensors, metadata), at_once)

    def _defer(self, target: Any, copy: Callable[[], Callable[[Any], None]], at_once: Callable[[], None]) -> None:
        # `torch.distributed.checkpoint` keeps its file from being closed.
        target = target.raw if type(target).__name__ == "NoCloseWriter" else target
        is_open = type(target) is io.BufferedWriter and target.mode == "wb"
        name = target.name if is_open else target
        name = os.path.abspath(name) if isinstance(name, (str, os.PathLike)) else ""
        if not is_open and any(one.name == name for one in self._writes):
            self._give_up(_LOOKED)
        if self.gave_up or not name.startswith(self._path):
            return at_once()
        try:
            content = copy()
            size = formats.length(content) if is_open else None
        except NoRoom:
            self._give_up(_NO_ROOM)
        except formats.Unfit:
            pass
        except Exception as error:
            # If the fault is the script's, the library will now say so.
            self._give_up(f"the state could not be copied ({type(error).__name__}: {error})")
        else:
            if size is None:
                open(name, "wb").close()
                self._writes.append(_Write(name, 0, content, None))
            else:
                self._writes.append(_Write(name, target.tell(), content, target.seek(size, os.SEEK_CUR)))
            return None
        return at_once()

    def _guard(self) -> None:
        """The script may go on to copy, rename or read a file, or have another rank do so. All are written before."""

        def watch(frame: FrameType, event: str, function: Any) -> None:
            if not self.gave_up and _reaches_out(frame, event, function):
                self._give_up(_LOOKED)

        if not self._is_guarded and sys.getprofile() is not None:
            return self._give_up("a profiler is running")
        self._is_guarded = True
        sys.setprofile(watch)

    def _give_up(self, why: str) -> None:
        self.gave_up, self.is_in_vain = why, why == _LOOKED
        try:
            self._write(_patches.nothing)
        except Exception as error:
            # Also where the script catches it, the checkpoint is not whole.
            self._error = error
            raise
        finally:
            self._buffers.release()


class _Checked:
    """A file that asks, between the pieces of a long write, whether to go on."""

    def __init__(self, raw: Any, check: Callable[[], None]) -> None:
        self.raw, self.flush, self._check, self._unchecked = raw, raw.flush, check, 0

    def write(self, content: Any) -> None:
        view = memoryview(content)
        for at in range(0, len(view), _PIECE_BYTES):
            if self._unchecked >= _PIECE_BYTES:
                self._unchecked = 0
                self._check()
            self._unchecked += self.raw.write(view[at : at + _PIECE_BYTES])


def _holders() -> list[tuple[dict[str, Any], str]]:
    """The modules that may have imported one of the functions by name, as Hugging Face's do."""
    modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    return [(fields, name) for name in ("save", "save_file", "safe_save_file") for fields in modules if name in fields]


def _reaches_out(frame: FrameType, event: str, function: Any) -> bool:
    if event == "call":
        name = frame.f_code.co_name
        is_public = frame.f_globals.get("__name__") == _COLLECTIVES and name in frame.f_globals["__all__"]
        return is_public and not name.startswith(("get_", "is_"))
    if event != "c_call":
        return False
    named = function if function.__module__ else type(function.__self__)
    return named.__module__ in _SYSTEM and named.__name__ not in _HARMLESS


def _is_called_by_the_script() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is Snapshot.take.__code__:
            break
        module = str(frame.f_globals.get("__name__"))
        if not (code.is_plumbing(frame.f_code.co_filename, module) or module.partition(".")[0] in _TRUSTED):
            return True
    return False
