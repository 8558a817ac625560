"""A rank's state beyond the framework's own checkpoint: named parts, and the one form in which they are stored."""

from __future__ import annotations

import os
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

from bridge_client._protocol import checkpoints, privacy
from bridge_client._protocol.errors import BridgeError
from bridge_client._state.pickling import loads

FORMAT = 3
# The names of the parts that are not one framework's. They are stored.
WEIGHTS, TRAINABLE, ATTRIBUTES, LOADERS = "weights", "trainable", "attributes", "loaders"
SETTINGS, CODE, RANDOM, BUCKETS, ARCHITECTURE = "settings", "code", "random", "buckets", "architecture"
BUFFERS, TWINS = "buffers", "twins"
_MEMBER = "state"


class Part(NamedTuple):
    """`label` is for the log. `restore` gets what `capture` gave, and returns why the part is not as it was, if so.

    With no `restore`, the adapter takes the part up in several steps, and reports on it.
    """

    label: str
    capture: Callable[[], Any]
    restore: Callable[[Any], Iterable[str] | None] | None = None


@dataclass
class RankState:
    # How many ranks saved.
    ranks: int
    # Each is a pickle of its own, so that one which fails costs no other.
    parts: dict[str, bytes] = field(default_factory=dict)
    # Why others could not be kept.
    lost: list[str] = field(default_factory=list)
    # Where in training it was captured, and what had ended the fit. These are read, and not restored.
    facts: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, ranks: int, values: Mapping[str, Any], lost: Iterable[str] = (), **facts: Any) -> RankState:
        """`values` that are None are left out."""
        parts = {name: pickle.dumps(value) for name, value in values.items() if value is not None}
        return cls(ranks, parts, list(lost), facts)

    def packed(self) -> bytes:
        return pickle.dumps({"format": FORMAT, **vars(self)})

    @classmethod
    def unpacked(cls, packed: bytes) -> RankState:
        fields = loads(packed)
        refuse_newer(fields.pop("format"), "this checkpoint")
        return cls(**fields)


def refuse_newer(found: int, what: str) -> None:
    if found > FORMAT:
        raise BridgeError(f"{what} is from a newer requeue-bridge; upgrade it")


def write_rank(folder: str, rank: int, packed: bytes | None) -> None:
    """A checkpoint that is a folder has an archive for each rank, for its CRC. An empty one replaces an earlier."""
    if f"/{checkpoints.PARTIAL}" in folder:
        # One of ours is private as a whole, unless it is a final model.
        os.makedirs(folder, exist_ok=True)
    else:
        privacy.claim(folder)
    with zipfile.ZipFile(f"{folder}/rank-{rank}.zip", "w") as archive:
        archive.writestr(_MEMBER, packed or b"")


def read_rank(folder: str, rank: int) -> bytes:
    """Empty where there is none."""
    if not os.path.exists(name := f"{folder}/rank-{rank}.zip"):
        return b""
    with zipfile.ZipFile(name) as archive:
        return archive.read(_MEMBER)
