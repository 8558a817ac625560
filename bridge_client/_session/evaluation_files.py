"""Reads what evaluations have saved: a checkpoint has each rank's state, and a file beside it that rank's entries."""

from __future__ import annotations

import contextlib
import glob
import os
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from bridge_client._identity.evaluation import Traits
from bridge_client._protocol import environment
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.fingerprints import OF_AN_EVALUATION
from bridge_client._state.parts import RankState, read_rank
from bridge_client._state.pickling import Unpickler, loads
from bridge_client._storage.appended import Appended, Mark
from bridge_client._storage.places import default_place

_STATE = "evaluation"


class Entry(NamedTuple):
    """What one save appends."""

    digests: list[str]
    outputs: Any
    files: dict[str, Any]


def packed(state: dict[str, Any], ranks: int, traits: Traits) -> bytes:
    return RankState.of(ranks, {_STATE: state}, traits=traits).packed()


def state(checkpoint: str, rank: int) -> dict[str, Any]:
    saved: dict[str, Any] = loads(RankState.unpacked(read_rank(checkpoint, rank)).parts[_STATE])
    return saved


def appended(folder: str, rank: int, mark: Mark = (0, 0)) -> Appended:
    return Appended(f"{folder}/outputs-{rank}", mark)


def entries(checkpoint: str, rank: int, mark: Mark) -> list[Entry]:
    return appended(os.path.dirname(checkpoint), rank, mark).read(lambda file: Entry(*Unpickler(file).load()))


def left_unfinished(kind: str) -> Iterator[tuple[str, Traits]]:
    """The checkpoints of those of this kind that the attempt before has stopped, with what each is known by."""
    attempt = int(os.environ[environment.ATTEMPT]) - 1
    for folder in glob.glob(f"{glob.escape(default_place(kind + OF_AN_EVALUATION))}*/") if attempt else ():
        newest = max(glob.glob(f"{glob.escape(folder)}*.ckpt"), default="")
        if f"/attempt-{attempt:04}-" in newest and "-final" not in os.path.basename(newest):
            with contextlib.suppress(OSError, BridgeError, pickle.UnpicklingError):
                yield newest, RankState.unpacked(read_rank(newest, 0)).facts["traits"]
