"""What a checkpoint is, and whether it is still the one that was recorded."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import itertools
import os
import re
import stat
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from bridge_client._protocol import archives
from bridge_client._protocol.fingerprints import OWN

# A fingerprint of this kind names text inside the file, for a save that had not ended when it was recorded.
MARK = "mark:"
# One of this kind joins a digest of each file, so that the ranks can share the reading.
_PARTS = "parts:"
# The end of a PyTorch file lists the CRC of every tensor, so both ends identify the whole.
_END_BYTES = 256 * 1024
# As many as fit in a fingerprint, of a folder that is small enough to list.
_OWN_PARTS, _MOST_OWN_FILES = 12, 10_000
_LOG = re.compile(r"(\.(log|out|err|csv|jsonl|wandb)|\.tfevents\.[^/]*|/[^/]*log[^/]*\.txt)$")
GONE = "it is gone"
# The name of one that the client has made, and its prefix until it is whole.
# No `ckpt_` in it: Lightning takes such names for its own.
NAME = re.compile(r"attempt-\d+-step-(\d+)(-final)?(-\d+)?\.ckpt")
PARTIAL = ".partial-"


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
    """A digest of one file of a folder."""
    ends = _ends(path, name, must_be_whole=False)[1]
    if name.endswith(".metadata"):
        # It says where each shard lies, and has no CRC.
        with _open(name) as file:
            ends += file.read()
    return hashlib.sha256(ends).hexdigest()[:16]


def fingerprint(path: str, parts: Mapping[str, str] | None = None) -> str:
    """Cheap at any size. Raises `OSError` for a checkpoint that is absent, empty or cut short.

    `parts` are those that are known already, by file.
    """
    if parts and any(map(size, parts)):
        return _joined(path, parts)
    digest, total = hashlib.sha256(), 0
    for name in files_of(path):
        length, ends = _ends(path, name, must_be_whole=name == path)
        digest.update(ends)
        total += length
    if not total:
        raise OSError("nothing was written")
    return digest.hexdigest()[:32]


def own_fingerprint(path: str) -> str:
    """Of one that a loop has written itself, or "" where nothing can be told.

    A folder of that kind may gain files later, and its logs and small notes change. So this lists its large files.
    """
    with contextlib.suppress(OSError):
        if not (is_url(path) or Path.cwd().is_relative_to(os.path.realpath(path))):
            largest = _parts(path, _MOST_OWN_FILES)[:_OWN_PARTS]
            large = [name for name in largest if os.path.getsize(name) >= os.path.getsize(largest[0]) / 10]
            if parts := [_own_part(path, name, must_be_whole=True) for name in large]:
                return OWN + ",".join(parts)
    return ""


def damage(checkpoint: Checkpoint) -> str | None:
    """Why the checkpoint cannot be used; None for a good one."""
    try:
        return examine(checkpoint)
    except OSError as error:
        return str(error)


def examine(checkpoint: Checkpoint, thorough: bool = True, passed: Mapping[str, str] | None = None) -> str | None:
    """As `damage`, but raises where it could not be read.

    A `thorough` look reads all of it, but for the files that have `passed` already, which come with their `part`.
    """
    path, expected, passed = checkpoint.path, checkpoint.fingerprint, passed or {}
    try:
        if not exists(path):
            return GONE
        names = files_to_check(checkpoint)
        if expected.startswith(OWN):
            same = bool(names)
        elif expected:
            found = _joined(path, passed) if expected.startswith(_PARTS) else fingerprint(path)
            same = _has_mark(checkpoint) if expected.startswith(MARK) else found == expected
        else:
            same = all(_ends(path, name, must_be_whole=True) for name in names if name not in passed)
        if not same:
            return "it has changed since it was recorded"
        for name in names if thorough else []:
            if name not in passed:
                check_sums(name)
    except (OSError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None) not in (None, errno.ENOENT):
            raise
        return str(error)
    return None


def files_to_check(checkpoint: Checkpoint) -> list[str]:
    """A folder that a loop has written in its own way may hold much that is no part of the checkpoint."""
    path, expected = checkpoint.path, checkpoint.fingerprint
    if expected.startswith(OWN):
        listed = _own_files(checkpoint)
        # Not those of a later save, which may be torn.
        folders = set(map(os.path.dirname, listed or ()))
        beside = (name for name in files_of(path) if os.path.dirname(name) in folders)
        shards = (name for name in beside if name.endswith(archives.SHARD))
        return list(dict.fromkeys([*listed, *shards])) if listed else []
    return files_of(path) if expected or os.path.isfile(path) or (path.endswith(".ckpt") and not is_url(path)) else []


def check_sums(name: str) -> None:
    with _open(name) as file:
        try:
            archives.check(file, is_shard=name.endswith(archives.SHARD))
        except zipfile.BadZipFile as error:
            raise zipfile.BadZipFile(f"{error}, in {os.path.basename(name)}") from None


def _joined(path: str, known: Mapping[str, str]) -> str:
    parts = "".join(known.get(name) or part(path, name) for name in files_of(path))
    return _PARTS + hashlib.sha256(parts.encode()).hexdigest()[:32]


def _ends(path: str, name: str, must_be_whole: bool) -> tuple[int, bytes]:
    with _open(name) as file:
        head = file.read(_END_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _END_BYTES))
        ends = os.fsencode(f"{name[len(path) :]}:{size}:") + head + file.read()
        if must_be_whole and head.startswith(archives.MAGIC) and not zipfile.is_zipfile(file):
            raise OSError("it is cut short")
    return size, ends


def _parts(path: str, most: int | None = None) -> list[str]:
    """The largest first."""
    names = list(itertools.islice(_walk(path), most))
    kept = (name for name in sorted(names) if name == path or (os.path.isfile(name) and not _LOG.search(name)))
    return [] if len(names) == most else sorted(kept, key=os.path.getsize, reverse=True)


def _own_part(path: str, name: str, must_be_whole: bool = False) -> str:
    return hashlib.sha256(_ends(path, name, must_be_whole)[1]).hexdigest()[:8]


def _own_files(checkpoint: Checkpoint) -> list[str] | None:
    """Those that the fingerprint lists, if all are still there."""
    wanted, found = set(checkpoint.fingerprint.removeprefix(OWN).split(",")), []
    for name in _parts(checkpoint.path):
        if _own_part(checkpoint.path, name) in wanted:
            found.append(name)
        if len(found) == len(wanted):
            return found
    return None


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
