"""The files that a script writes while it evaluates. A resume leaves batches out, so their part must still be there.

A script that starts again often empties its output first. Text files get their lines back. Of any other file, a resume
can only tell that it has gone or changed.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import io
import itertools
import os
import stat
import sys
import time
import traceback
import types
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, Callable, NamedTuple

import torch

from bridge_client import _patches
from bridge_client._protocol import environment
from bridge_client._state import code, digests, names

_HEAD_BYTES = 64 << 10
# Of text, in one save.
_MAX_COPIED_BYTES = 256 << 20
# A file's time comes from a clock that lags by a tick.
_TICK_NS = 10_000_000
# What these open for a script is a log or a cache.
_HOUSEKEEPERS = ("logging", "importlib", "tempfile")
_MAX_WRAPPERS, _MAX_HELD = 4, 32
_NO_WRAPPERS = (*digests.SCALARS, io.IOBase, type, types.FunctionType, types.ModuleType, torch.nn.Module, torch.Tensor)


class Entry(NamedTuple):
    """Checkpoints name this class. A folder's size is its number of entries."""

    size: int
    modified: int
    head: int
    # What a text file has gained since its last entry.
    gained: bytes | None = None


class Written:
    def __init__(self) -> None:
        # By path, whether it is text.
        self._opened: dict[str, bool] = {}
        self._handles: weakref.WeakSet[Any] = weakref.WeakSet()
        self._folders: set[str] = set()
        self._began = 0
        self.known: dict[str, Entry] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def saves(save: Callable[..., Any], place: Any) -> Any:
            if isinstance(place, (str, os.PathLike)) and _is_for_the_script():
                self._opened[os.path.abspath(place)] = False
            return save(place)

        with contextlib.ExitStack() as patches:
            patches.enter_context(_patches.method("written files", torch.serialization, "_open_zipfile_writer", saves))
            for module in (builtins, io):
                # The script may have replaced one by a function that calls the other.
                patches.enter_context(_patches.attribute("written files", module, "open", self._noting(module.open)))
            yield

    def batches_begin(self, held: Iterable[object]) -> None:
        """`held` are the script's values, among which may be open files, and folders that native code writes to."""
        for value in held:
            for file in _files_behind(value):
                self._hold(file)
            if isinstance(value, (str, os.PathLike)) and len(str(value)) < 4096 and os.path.isdir(value):
                self._folders.add(os.path.abspath(value))
        self._flush()
        self._began = time.time_ns() - _TICK_NS

    def news(self) -> dict[str, Entry]:
        """What is not `known` yet."""
        self._flush()
        found, room = {}, _MAX_COPIED_BYTES
        for path in {*self._opened, *self._folders, *self._of_native_code()}:
            before = self.known.get(path, Entry(0, 0, 0, b""))
            with contextlib.suppress(FileNotFoundError):
                if (now := os.stat(path)).st_mtime_ns < self._began or (now.st_size, now.st_mtime_ns) == before[:2]:
                    continue
                if stat.S_ISDIR(now.st_mode):
                    found[path] = Entry(len(os.listdir(path)), now.st_mtime_ns, 0)
                elif stat.S_ISREG(now.st_mode):
                    grows = 0 <= now.st_size - before.size <= room and before.head == _head(path, before.size)
                    is_copied = self._opened.get(path) and before.gained is not None and grows
                    gained = _bytes(path, before.size, now.st_size) if is_copied else None
                    found[path] = Entry(now.st_size, now.st_mtime_ns, _head(path, now.st_size), gained)
                    room -= len(gained or b"")
        return found

    def note(self, news: dict[str, Entry]) -> None:
        """They are saved."""
        self.known.update((path, one._replace(gained=one.gained and b"")) for path, one in news.items())

    def spoiled(self, saved: list[dict[str, Entry]]) -> str:
        """The first that neither has what it had, nor can get it back."""
        for path, (last, text) in _whole(saved).items():
            if not (_has(path, last) or (text is not None and _is_the_start(path, text))):
                return path
        return ""

    def put_back(self, saved: list[dict[str, Entry]]) -> list[str]:
        """Returns the text files that have more than they had."""
        longer = []
        for path, (last, text) in _whole(saved).items():
            if text is not None and not _has(path, last):
                # At their own places, since another rank may be doing the same.
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    file.write(text)
            longer += [path] * (text is not None and os.path.getsize(path) > last.size)
            self.note({path: last})
        for handle in self._open_handles():
            if isinstance(handle, io.TextIOWrapper) and os.path.abspath(handle.name) in self.known:
                handle.seek(0, os.SEEK_END)
        return longer

    def _noting(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        def opens(*arguments: Any, **keywords: Any) -> Any:
            file = plain(*arguments, **keywords)
            if isinstance(file, io.IOBase) and file.writable() and _is_for_the_script():
                self._hold(file)
            return file

        # Like the built-in one, and unlike a function, it does not become a method in a class that keeps it.
        return functools.update_wrapper(functools.partial(opens), plain)

    def _hold(self, file: Any) -> None:
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            if file.writable() and file not in (sys.stdout, sys.stderr):
                # Text that is compressed cannot be cut and joined.
                is_text = type(getattr(file, "buffer", None)) in (io.BufferedWriter, io.BufferedRandom)
                self._opened[os.path.abspath(os.fsdecode(file.name))] = is_text
                self._handles.add(file)

    def _open_handles(self) -> list[Any]:
        return [handle for handle in list(self._handles) if not handle.closed]

    def _flush(self) -> None:
        for handle in self._open_handles():
            handle.flush()

    def _of_native_code(self) -> set[str]:
        """Those that are open for writing, with no file object of Python's: HDF5, Parquet, a memory map."""
        found = {}
        ours = "/dev/", "/proc/", *(os.environ.get(name) or "\0" for name in (environment.REPORTS, environment.MAILBOX))
        for number in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                path = os.readlink(link := f"/proc/self/fd/{number}")
                is_written = os.lstat(link).st_mode & stat.S_IWUSR and os.stat(link).st_mtime_ns >= self._began
                if is_written and os.path.isfile(path) and not path.startswith(ours):
                    found[int(number)] = path
        logs = {found.get(1), found.get(2)}
        if {*found.values()} - logs - self._opened.keys():
            logs.update(
                found.get(one.fileno()) for one in gc.get_objects() if type(one) is io.FileIO and not one.closed
            )
        return {*found.values()} - logs


def _files_behind(value: object) -> Iterator[Any]:
    """The script may keep only a writer, such as `csv`'s, around a file that it has opened before the call."""
    level = [value]
    for _ in range(_MAX_WRAPPERS):
        yield from (one for one in level if issubclass(type(one), io.IOBase))
        wrappers = (one for one in level if not (issubclass(type(one), _NO_WRAPPERS) or _is_a_log(one)))
        level = [inner for one in wrappers for inner in itertools.islice(_referents(one), _MAX_HELD)]


def _referents(value: Any) -> Iterable[Any]:
    is_a_container = type(value) in (list, tuple, dict)
    return (value.values() if type(value) is dict else value) if is_a_container else gc.get_referents(value)


def _is_a_log(value: object) -> bool:
    home = str(type(value).__module__)
    return home.partition(".")[0] in (*digests.LIVE, "bridge_client") or names.is_lightnings(home)


def _is_for_the_script() -> bool:
    """Whether the user's code has asked for it, and no framework in between."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        path, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if not code.is_plumbing(path, module):
            if not code.is_installed(path):
                return True
        elif module != "torch.serialization" and (
            code.is_installed(path) or module.startswith((*_HOUSEKEEPERS, "bridge_client."))
        ):
            return False
    return False


def _whole(saved: list[dict[str, Entry]]) -> dict[str, tuple[Entry, bytes | None]]:
    """By path, its last entry, and all of its text."""
    entries: dict[str, list[Entry]] = {}
    for path, entry in (item for news in saved for item in news.items()):
        entries.setdefault(path, []).append(entry)
    return {
        path: (found[-1], None if found[-1].gained is None else b"".join(one.gained or b"" for one in found))
        for path, found in entries.items()
    }


def _has(path: str, entry: Entry) -> bool:
    with contextlib.suppress(OSError):
        if os.path.isdir(path):
            return len(os.listdir(path)) >= entry.size
        now = os.stat(path)
        is_untouched = (now.st_size, now.st_mtime_ns) == entry[:2]
        return is_untouched or (now.st_size >= entry.size and _head(path, entry.size) == entry.head)
    return False


def _is_the_start(path: str, text: bytes) -> bool:
    if not os.path.exists(path):
        return os.path.isdir(os.path.dirname(path))
    return text.startswith(_bytes(path, 0, len(text) + 1))


def _head(path: str, size: int) -> int:
    return zlib.crc32(_bytes(path, 0, min(size, _HEAD_BYTES)))


def _bytes(path: str, begin: int, end: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(begin)
        return file.read(end - begin)
