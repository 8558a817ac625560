"""A checkpoint that is a folder: the errors of its writing, and its reading, which the ranks share.

What goes wrong on another rank, rank 0 tries again itself: that rank may only lack the file, or sight of it.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import time
import zipfile
from collections.abc import Iterator, Mapping
from typing import Callable, TypeVar

from bridge_client._protocol import checkpoints
from bridge_client._ranks.group import Group

R = TypeVar("R")
_NUMBER = re.compile(r"[0-9]+")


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
    digest: Callable[[str], str],
    then: Callable[[Mapping[str, str]], R],
) -> R:
    """Rank 0 has the `digest` of each file that a rank could read."""

    def listed() -> list[str]:
        try:
            found = names() if group.size > 1 else []
        except OSError:
            return []
        return in_turns([name[len(path) :] for name in found], group.size) if found[1:] else []

    def work(tail: str) -> str | None:
        try:
            return digest(path + tail)
        except (OSError, zipfile.BadZipFile):
            return None

    return group.share(listed, work, lambda parts: then({path + tail: one for tail, one in parts.items() if one}))


def in_turns(names: list[str], ranks: int) -> list[str]:
    """The order in which to deal files out, so that a rank gets those with its number: its node has them cached.

    Files that differ only by numbers are equally large, so in any case they go to different ranks.
    """
    series: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: [int(number) for number in _NUMBER.findall(name)]):
        series.setdefault(_NUMBER.sub("", name), []).append(name)
    even: list[str] = []
    others: list[str] = []
    for alike in series.values():
        each, rest = divmod(len(alike), ranks)
        if rest:
            others += alike
        else:
            even += (name for turn in range(each) for name in alike[turn::each])
    return even + others


def fingerprint(group: Group, path: str) -> str:
    """Empty for a checkpoint that is absent, empty or cut short."""

    def join(parts: Mapping[str, str]) -> str:
        try:
            return checkpoints.fingerprint(path, parts)
        except OSError:
            return ""

    return read(group, path, lambda: checkpoints.files_of(path), functools.partial(checkpoints.part, path), join)


def own_fingerprint(group: Group, path: str) -> str:
    """Of one that a loop has written itself."""
    return read(
        group,
        path,
        lambda: checkpoints.files_to_record(path),
        functools.partial(checkpoints.part, path),
        functools.partial(checkpoints.own_fingerprint, path, began=time.time_ns()),
    )
