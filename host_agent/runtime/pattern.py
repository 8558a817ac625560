"""The matches of `--checkpoints`. A folder is listed again only when it has changed, and a large one seldom."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from host_agent.ledger import own_files

_WILD = re.compile(r"[*?[]")
# Listing a folder takes at most this share of the time.
_SHARE = 1 / 20
# Some file systems count in whole seconds, so a change just after a listing may leave the folder's time as it was.
_COARSE_SECONDS = 1.1


class _Listing(NamedTuple):
    stamp: object
    first_at: float
    at: float
    took: float
    # The inodes of the entries that match, which a listing gives for free.
    entries: dict[str, int]


class Pattern:
    """As in a shell, with `**` for any depth. A relative one begins in the working directory."""

    def __init__(self, text: str) -> None:
        self.root, self._parts = "/" if os.path.isabs(text) else os.getcwd(), os.path.normpath(text).split("/")
        while self._parts and not _WILD.search(self._parts[0]):
            self.root = os.path.normpath(os.path.join(self.root, self._parts.pop(0)))
        self._wants_folders = text.endswith("/")
        self._listings: dict[tuple[str, str], _Listing] = {}
        self._matches: dict[str, int] | None = None

    def __str__(self) -> str:
        return os.path.join(self.root, *self._parts)

    def resolved(self) -> str:
        return os.path.join(os.path.realpath(self.root), *self._parts)

    def is_ruled_out(self, sight: own_files.Sight) -> bool:
        """A slash at the end asks for folders."""
        return self._wants_folders and "" in sight.files

    def is_numbered(self, path: str) -> bool:
        """Whether a wildcard stands for a number in it."""
        within = path.removeprefix(self.root) if path.startswith(self.root) else os.path.basename(path)
        return len(re.findall(r"\d+", within)) > len(re.findall(r"\d+", re.sub(r"\[.*?\]", "", "/".join(self._parts))))

    def is_temporary(self, path: str) -> bool:
        """A program that saves under such a name will rename it, and Orbax does so beside its checkpoints."""
        word = re.compile(r"(?<![a-z])tmp(?![a-z])")
        return path.startswith(self.root) and len(word.findall(path)) > len(word.findall(str(self)))

    def matches(self, at_once: bool = False) -> dict[str, int]:
        """With their inodes, or 0 for a name that may not exist. It is the same object while nothing has changed."""
        renewed = [self._renew(*key, at_once) for key in [*self._listings]]
        if self._matches is None or any(renewed):
            earlier, self._listings = self._listings, {}
            self._matches = dict(self._below(self.root, 0, self._parts, earlier))
        return self._matches

    def _below(
        self, path: str, inode: int, parts: list[str], earlier: dict[tuple[str, str], _Listing]
    ) -> Iterator[tuple[str, int]]:
        if not parts:
            yield path, inode
        elif not _WILD.search(parts[0]):
            yield from self._below(os.path.join(path, parts[0]), 0, parts[1:], earlier)
        else:
            is_deep = parts[0] == "**" and len(parts) > 1
            key = path, "**/" if is_deep else parts[0]
            listing = self._listings[key] = earlier.get(key) or _list(*key, None)
            if is_deep:
                yield from self._below(path, inode, parts[1:], earlier)
            for entry in listing.entries.items():
                yield from self._below(*entry, parts if is_deep else parts[1:], earlier)

    def _renew(self, folder: str, part: str, at_once: bool) -> bool:
        before, now = self._listings[folder, part], time.monotonic()
        if not at_once and now < before.at + before.took / _SHARE:
            return False
        is_unsure = before.at < before.first_at + _COARSE_SECONDS and (
            at_once or now > before.first_at + _COARSE_SECONDS
        )
        if _stamp(folder) == before.stamp and not is_unsure:
            return False
        self._listings[folder, part] = after = _list(folder, part, before)
        return after.entries != before.entries


def _stamp(folder: str) -> object:
    with contextlib.suppress(OSError):
        found = own_files.status_of(folder)
        return found.st_ino, found.st_mtime_ns, found.st_ctime_ns
    return None


def _list(folder: str, part: str, before: _Listing | None) -> _Listing:
    began, stamp, entries = time.monotonic(), _stamp(folder), {}
    # To `fnmatch`, `[^b]` is a `^` or a `b`.
    fits = re.compile(r"(?!\.)" * (not part.startswith(".")) + fnmatch.translate(part.replace("[^", "[!"))).match
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        if part == "**/":
            found = (one for one in listing if not one.name.startswith(".") and one.is_dir(follow_symlinks=False))
        else:
            found = (one for one in listing if fits(one.name) or one.name == part)
        entries = {one.path: one.inode() for one in found}
    first_at = before.first_at if before and before.stamp == stamp else began
    return _Listing(stamp, first_at, began, time.monotonic() - began, entries)
