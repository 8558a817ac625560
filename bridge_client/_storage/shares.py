"""A checkpoint that is a folder: the errors of its writing, and its reading, which the ranks share.

What goes wrong on another rank, rank 0 tries again itself: that rank may only lack the file, or sight of it.
"""

from __future__ import annotations

import contextlib
import re
import sys
import zipfile
from collections.abc import Iterator, Mapping
from typing import Callable, TypeVar

from bridge_client._protocol import checkpoints
from bridge_client._ranks.group import Group

R = TypeVar("R")


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """A sharded save raises the ranks' errors on all of them, wrapped in something that is no `Exception`."""
    try:
        yield
    except BaseException as error:
        saver = sys.modules.get("torch.distributed.checkpoint")
        if saver is None or not isinstance(error, saver.CheckpointException):
            raise
        rank, (cause, _) = next(iter(error.failures.items()))
        raise RuntimeError(f"rank {rank} failed with {type(cause).__name__}: {cause}") from error


def read(
    group: Group,
    path: str,
    names: Callable[[], list[str]],
    also: Callable[[str], None],
    then: Callable[[Mapping[str, str]], R],
) -> R:
    """Rank 0 has the digest of each file that a rank could read, and could do `also` with."""

    def listed() -> list[str]:
        try:
            found = names() if group.size > 1 else []
        except OSError:
            return []
        # Files that differ only by a rank's number are equally large, and so go to different ranks.
        tails = sorted((name[len(path) :] for name in found), key=lambda tail: re.sub(r"\d+", "", tail))
        return tails if tails[1:] else []

    def work(tail: str) -> str | None:
        try:
            also(path + tail)
            return checkpoints.part(path, path + tail)
        except (OSError, zipfile.BadZipFile):
            return None

    return group.share(listed, work, lambda parts: then({path + tail: one for tail, one in parts.items() if one}))


def fingerprint(group: Group, path: str) -> str:
    """Empty for a checkpoint that is absent, empty or cut short."""

    def join(parts: Mapping[str, str]) -> str:
        try:
            return checkpoints.fingerprint(path, parts)
        except OSError:
            return ""

    return read(group, path, lambda: checkpoints.files_of(path), lambda _: None, join)
