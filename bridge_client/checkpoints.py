"""What a checkpoint is, and whether it is still the one that was recorded."""

from __future__ import annotations

import hashlib
import os
import zipfile
from dataclasses import dataclass
from typing import IO, Any

# A fingerprint of this kind names text inside the file, for a save that had not ended when it was recorded.
MARK = "mark:"
# The end of a PyTorch file lists the CRC of every tensor, so both ends identify the whole.
_END_BYTES = 256 * 1024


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
    if not is_url(path):
        return os.path.exists(path)
    system, inner = remote(path)
    return bool(system.exists(inner))


def files_of(path: str) -> list[str]:
    """The file itself, or every file of a sharded checkpoint, in a fixed order."""
    if is_url(path):
        system, inner = remote(path)
        return [path + name[len(inner) :] for name in sorted(system.find(inner))]
    if os.path.isdir(path):
        return sorted(os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return [path] if os.path.exists(path) else []


def size(path: str) -> int:
    if is_url(path):
        system, inner = remote(path)
        return int(system.du(inner))
    return sum(map(os.path.getsize, files_of(path)))


def fingerprint(path: str) -> str:
    """Cheap at any size. Raises `OSError` for a checkpoint that is absent, empty or cut short."""
    digest, total = hashlib.sha256(), 0
    for name in files_of(path):
        with _open(name) as file:
            head = file.read(_END_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _END_BYTES))
            digest.update(os.fsencode(f"{name[len(path) :]}:{size}:") + head + file.read())
            if name == path and head.startswith(b"PK\x03\x04") and not zipfile.is_zipfile(file):
                raise OSError("it is cut short")
        total += size
    if not total:
        raise OSError("nothing was written")
    return digest.hexdigest()[:32]


def damage(checkpoint: Checkpoint) -> str | None:
    """Why the checkpoint cannot be used; None for a good one."""
    try:
        if not exists(checkpoint.path):
            return "it is gone"
        if not checkpoint.fingerprint:
            return None
        found = fingerprint(checkpoint.path)
        marked = checkpoint.fingerprint.startswith(MARK)
        if not (_has_mark(checkpoint) if marked else found == checkpoint.fingerprint):
            return "it has changed since it was recorded"
        for name in files_of(checkpoint.path):
            _check_sums(name)
    except (OSError, zipfile.BadZipFile) as error:
        return str(error)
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


def _check_sums(name: str) -> None:
    """PyTorch writes a CRC for each tensor, and loads a damaged one without looking at it."""
    with _open(name) as file:
        if file.read(4) != b"PK\x03\x04" or not zipfile.is_zipfile(file):
            return
        with zipfile.ZipFile(file) as archive:
            # PyTorch can be told to leave the sums at zero.
            for member in (member for member in archive.infolist() if member.CRC):
                with archive.open(member) as content:
                    while content.read(1 << 22):
                        pass
