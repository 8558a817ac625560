"""What a checkpoint is, and whether it is still the one that was recorded.

A fingerprint has two halves. The first is of the files' names, sizes and ends, and is cheap at any size. The second is
of all their bytes. Earlier releases stored only the first; where the second is missing, PyTorch's own CRCs stand in.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import itertools
import os
import re
import stat
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from bridge_client._protocol import archives, checksums, inventory
from bridge_client._protocol.fingerprints import OWN

# A fingerprint of this kind names text inside the file, for a save that had not ended when it was recorded.
MARK = "mark:"
# One of this kind joins a digest of each file, so that the ranks can share the reading.
_PARTS = "parts:"
_HALVES = ";"
_END_BYTES = 256 * 1024
# Of each half of a file's `part`, and of as much of the first as a loop's own fingerprint has room for.
_DIGITS, _OWN_DIGITS = 16, 8
# As many as fit in a fingerprint's 128 bytes, of a folder that is small enough to list.
_OWN_PARTS, _MOST_OWN_FILES = 12, 10_000
_LOG = re.compile(r"(\.(log|out|err|csv|jsonl|wandb)|\.tfevents\.[^/]*|/[^/]*log[^/]*\.txt)$")
GONE = "it is gone"
# The name of one that the client has made, and its prefix until it is whole.
# No `ckpt_` in it: Lightning takes such names for its own.
NAME = re.compile(r"attempt-\d+-step-(\d+)(-final)?(-\d+)?\.ckpt")
PARTIAL = ".partial-"
_CHANGED = "it has changed since it was recorded"


@dataclass(frozen=True)
class Checkpoint:
    path: str
    step: int | None = None
    final: bool = False
    fingerprint: str = ""
    note: str = ""
    save_seconds: float | None = None
    next_batch: str = ""
    size: int = 0
    stopped_early: bool = False
    diverged: bool = False
    stall_seconds: float | None = None
    older_step: int | None = None


def is_url(path: str) -> bool:
    return "://" in path


def locate(path: str | os.PathLike[str]) -> str:
    """A spelling that means the same in the next attempt, whatever its working directory."""
    text = os.fspath(path).removeprefix("file://")
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


def remote(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it."""
    from fsspec.core import url_to_fs

    system, path = url_to_fs(url)
    system.invalidate_cache()
    return system, path


def exists(path: str) -> bool:
    """Raises where a failing disk cannot tell."""
    if not is_url(path):
        return _mode(path) is not None
    system, inner = remote(path)
    return bool(system.exists(inner))


def files_of(path: str) -> list[str]:
    """The file itself, or every file of a sharded checkpoint, in a fixed order."""
    if is_url(path):
        system, inner = remote(path)
        return [path + name[len(inner) :] for name in sorted(system.find(inner))]
    return sorted(_walk(path))


def _mode(path: str) -> int | None:
    """`os.path` takes any error for a missing file."""
    try:
        return os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None


def _walk(path: str) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error

    if stat.S_ISDIR(_mode(path) or 0):
        yield from (os.path.join(folder, name) for folder, _, names in os.walk(path, onerror=fail) for name in names)
    elif exists(path):
        yield path


def size(path: str) -> int:
    if is_url(path):
        system, inner = remote(path)
        return int(system.du(inner))
    return sum(map(os.path.getsize, files_of(path)))


def part(path: str, name: str) -> str:
    """A digest of the ends of one of the checkpoint's files, and then one of all its bytes."""
    return _of_ends(path, name) + _of_bytes(name)


def fingerprint(path: str, parts: Mapping[str, str] | None = None) -> str:
    """Raises `OSError` for a checkpoint that is absent, empty or cut short.

    `parts` are those that are known already, by file. The other files are read.
    """
    if not any(map(size, names := files_of(path))):
        raise OSError("nothing was written")
    found = [(parts or {}).get(name) or part(path, name) for name in names]
    return _PARTS + _joined(one[:_DIGITS] for one in found) + _HALVES + _of_all_bytes(found)


def own_fingerprint(path: str, parts: Mapping[str, str] | None = None, began: int = 0) -> str:
    """Of one that a loop has written itself, or "" where nothing can be told.

    A folder of that kind may gain files later, and its logs and small notes change. So this lists its largest files,
    and leaves the others to an inventory. `parts` are those that have been read since the time `began`.
    """
    with _only_if_readable(path):
        began, sizes, earlier = began or time.time_ns(), _own_sizes(path), inventory.read(path)
        least, files = max(sizes.values(), default=0) / 10, {}
        for name, length in sizes.items():
            # The loop may be at work on a small one.
            with contextlib.suppress(*[OSError] * (length < least)):
                known = earlier.files[name].part if earlier.is_untouched(name) else (parts or {}).get(name)
                modified = 0 if is_url(name) else os.stat(name).st_mtime_ns
                files[name] = inventory.Entry(known or part(path, name), length, modified, length >= least)
        if listed := [name for name in files if files[name].is_large][:_OWN_PARTS]:
            ends = ",".join(_own_part(path, name, must_be_whole=True) for name in listed)
            whole = OWN + ends + _HALVES + _of_all_bytes(files[name].part for name in listed)
            if os.path.isdir(path):
                inventory.write(path, inventory.Inventory(whole, began, files))
            return whole
    return ""


def files_to_record(path: str) -> list[str]:
    """Those that `own_fingerprint` would read. A loop may keep all its saves in the one folder that it records."""
    with _only_if_readable(path):
        earlier = inventory.read(path)
        return [name for name in _own_sizes(path) if not earlier.is_untouched(name)]
    return []


def are_alike(earlier: str, later: str) -> bool:
    """Of two fingerprints. The `earlier` may have only its first half."""
    return earlier in (later, later.partition(_HALVES)[0])


def damage(checkpoint: Checkpoint) -> str | None:
    """Why the checkpoint cannot be used; None for a good one."""
    try:
        return examine(checkpoint)
    except OSError as error:
        return str(error)


def examine(checkpoint: Checkpoint, thorough: bool = True, passed: Mapping[str, str] | None = None) -> str | None:
    """As `damage`, but raises where it could not be read.

    A `thorough` look reads all of it, but for the files that have `passed`, which come with their `check_sums`.
    """
    path, parts = checkpoint.path, dict(passed or {})
    first, _, second = checkpoint.fingerprint.partition(_HALVES)
    try:
        if not exists(path):
            return GONE
        listed = _own_files(checkpoint) if first.startswith(OWN) else []
        names = _files_to_check(checkpoint, listed)
        if first.startswith(OWN):
            same = bool(listed)
        elif first.startswith(MARK):
            same = _has_mark(checkpoint)
        elif first.startswith(_PARTS):
            same = first == _PARTS + _joined(parts.get(name, "")[:_DIGITS] or _of_ends(path, name) for name in names)
        elif first:
            same = first == _of_all_ends(path, names)
        else:
            same = all(_ends(path, name, must_be_whole=True) for name in names if name not in parts)
        if not (same and thorough):
            return None if same else _CHANGED
        parts.update({name: check_sums(name, checkpoint) for name in names if name not in parts})
        if second and second != _of_all_bytes(parts[name] for name in listed or names):
            return _CHANGED
        for name, entry in _inventory(checkpoint).items():
            if _has_changed(name, entry, parts.get(name)):
                return f"{_CHANGED}, in {os.path.relpath(name, path)}"
    except (OSError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None) not in (None, errno.ENOENT):
            raise
        return str(error)
    return None


def files_to_check(checkpoint: Checkpoint) -> list[str]:
    """A folder that a loop has written in its own way may hold much that is no part of the checkpoint."""
    return _files_to_check(checkpoint, _own_files(checkpoint) if checkpoint.fingerprint.startswith(OWN) else [])


def check_sums(name: str, checkpoint: Checkpoint) -> str:
    """Read one of its files, once. Returns as much of that file's `part` as the fingerprint has a use for."""
    has_second_half = _HALVES in checkpoint.fingerprint
    if not has_second_half or _table_of_sums(name):
        with _open(name) as file:
            try:
                archives.check(file, is_shard=name.endswith(archives.SHARD))
            except zipfile.BadZipFile as error:
                raise zipfile.BadZipFile(f"{error}, in {os.path.basename(name)}") from None
    return part(checkpoint.path, name) if has_second_half else _of_ends(checkpoint.path, name)


def _files_to_check(checkpoint: Checkpoint, listed: list[str]) -> list[str]:
    path, expected = checkpoint.path, checkpoint.fingerprint
    if not expected.startswith(OWN):
        is_ours = path.endswith(".ckpt") and not is_url(path)
        return files_of(path) if expected or os.path.isfile(path) or is_ours else []
    if _HALVES in expected:
        others = [name for name in _inventory(checkpoint) if exists(name)]
    else:
        # Not those of a later save, which may be torn.
        folders = set(map(os.path.dirname, listed))
        others = [name for name in files_of(path) if os.path.dirname(name) in folders and name.endswith(archives.SHARD)]
    return list(dict.fromkeys([*listed, *others])) if listed else []


def _joined(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:32]


def _of_all_bytes(parts: Iterable[str]) -> str:
    return _joined(one[_DIGITS:] for one in parts)[:_DIGITS]


def _of_bytes(name: str) -> str:
    if table := _table_of_sums(name):
        return _joined([table])[:_DIGITS]
    # Not every store can serve several threads.
    return checksums.of(functools.partial(_open, name), size(name), in_threads=not is_url(name))


def _table_of_sums(name: str) -> str:
    """Of an archive at a URL. No cache holds that, so its own CRCs spare a stop the download."""
    if not is_url(name) or name.endswith(archives.SHARD):
        return ""
    with _open(name) as file:
        return archives.table_of_sums(file)


def _of_ends(path: str, name: str) -> str:
    ends = _ends(path, name, must_be_whole=name == path or name.endswith(archives.SHARD))
    if name.endswith(".metadata"):
        # It says where each shard lies, and has no CRC.
        with _open(name) as file:
            ends += file.read()
    return hashlib.sha256(ends).hexdigest()[:_DIGITS]


def _of_all_ends(path: str, names: list[str]) -> str:
    """What earlier releases stored where one rank did all the reading."""
    digest = hashlib.sha256()
    for name in names:
        digest.update(_ends(path, name, must_be_whole=name == path))
    return digest.hexdigest()[:32]


def _ends(path: str, name: str, must_be_whole: bool) -> bytes:
    with _open(name) as file:
        head = file.read(_END_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _END_BYTES))
        ends = os.fsencode(f"{name[len(path) :]}:{size}:") + head + file.read()
        if must_be_whole and head.startswith(archives.MAGIC) and not zipfile.is_zipfile(file):
            raise OSError("it is cut short")
    return ends


# A loop's own


def _only_if_readable(path: str) -> contextlib.suppress:
    """The loop may reach a URL by means that we lack, and each store has errors of its own."""
    return contextlib.suppress(Exception if is_url(path) else OSError)


def _own_sizes(path: str) -> dict[str, int]:
    is_all_there_is = not is_url(path) and Path.cwd().is_relative_to(os.path.realpath(path))
    return {} if is_all_there_is else _sizes(path, _MOST_OWN_FILES)


def _sizes(path: str, most: int | None = None) -> dict[str, int]:
    """The largest first, and no logs."""
    names = list(itertools.islice(files_of(path) if is_url(path) else _walk(path), most))
    plain = (name for name in sorted(names) if is_url(name) or os.path.isfile(name))
    sizes = {} if len(names) == most else {name: size(name) for name in plain if name == path or not _LOG.search(name)}
    return dict(sorted(sizes.items(), key=lambda item: -item[1]))


def _own_part(path: str, name: str, must_be_whole: bool = False) -> str:
    return hashlib.sha256(_ends(path, name, must_be_whole)).hexdigest()[:_OWN_DIGITS]


def _own_files(checkpoint: Checkpoint) -> list[str]:
    """Those that the fingerprint lists, if all are still there."""
    wanted, found = checkpoint.fingerprint.removeprefix(OWN).partition(_HALVES)[0].split(","), {}
    for name in _sizes(checkpoint.path):
        if (one := _own_part(checkpoint.path, name)) in wanted:
            found[one] = name
        if len(found) == len(wanted):
            return [found[one] for one in wanted]
    return []


def _inventory(checkpoint: Checkpoint) -> Mapping[str, inventory.Entry]:
    found = inventory.read(checkpoint.path) if checkpoint.fingerprint.startswith(OWN) else None
    return found.files if found and found.fingerprint == checkpoint.fingerprint else {}


def _has_changed(name: str, entry: inventory.Entry, found: str | None) -> bool:
    """The loop may delete a small file, or write it anew. That gives it other ends, and another time."""
    if found is None or found == entry.part:
        return found is None and entry.is_large
    return entry.is_large or found[:_DIGITS] == entry.part[:_DIGITS] or os.stat(name).st_mtime_ns == entry.modified


def _open(name: str) -> IO[bytes]:
    if not is_url(name):
        return open(name, "rb")
    system, inner = remote(name)
    file: IO[bytes] = system.open(inner, "rb")
    return file


def _has_mark(checkpoint: Checkpoint) -> bool:
    with _open(checkpoint.path) as file, zipfile.ZipFile(file) as archive:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        return any(checkpoint.fingerprint.encode() in archive.read(name) for name in pickles)
