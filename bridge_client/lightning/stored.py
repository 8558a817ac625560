"""What we add to Lightning's checkpoint: one key, with values that still load under weights_only=True.

In a checkpoint that is a folder, each rank keeps its state in a file of its own, and reads no other's.
"""

from __future__ import annotations

import json
from typing import Any

import torch

from bridge_client._protocol import environment
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._ranks.group import Group
from bridge_client._state import parts
from bridge_client._state.digests import bytes_of
from bridge_client._state.parts import (
    ATTRIBUTES,
    BUFFERS,
    CODE,
    LOADERS,
    RANDOM,
    SETTINGS,
    TRAINABLE,
    WEIGHTS,
    RankState,
)
from bridge_client._state.pickling import loads

KEY = "requeue_bridge"
# The names of Lightning's own parts.
COUNTERS, METRICS, THAWED, RESULTS, CALLBACKS = "counters", "metrics", "thawed", "results", "callbacks"
OF_THE_EXACT_LAYER = (COUNTERS, METRICS, LOADERS)


def packed(ranks: int, states: dict[int, bytes], tables: list[bytes], mark: str, lost: list[str]) -> dict[str, Any]:
    """`states` are those at hand, by rank. `tables` are CSVLogger's. By its `mark` an asynchronous save is known."""
    own = {rank: _tensor(state) for rank, state in states.items()}
    logs = {"csv": list(map(_tensor, tables)), "context": json.dumps({"lost": lost})}
    return {"format": parts.FORMAT, "world_size": ranks, "own": own, "mark": mark, **logs}


def add_to_folder(path: str, rank: int, state: bytes | None) -> None:
    parts.write_rank(f"{path}/{KEY}", rank, state)


def stepped(path: str) -> Any:
    """For which of rank 0's shards the optimizers have state. All formats have that, and it is needed to load."""
    fields = loads(state) if (state := parts.read_rank(f"{path}/{KEY}", 0)) else {}
    return fields.get("facts", fields).get("stepped")


class Stored:
    def __init__(self, checkpoint: dict[str, Any], path: str) -> None:
        self._ours, self._path = checkpoint.get(KEY, {}), path
        parts.refuse_newer(self._ours.get("format", 0), path)
        self._context = json.loads(self._ours.get("context", "{}"))
        # What could not be kept.
        self.lost: list[str] = self._context.get("lost", [])

    def tables(self) -> list[bytes]:
        return list(map(bytes_of, self._ours.get("csv", [])))

    def state(self, rank: int) -> RankState | None:
        """A rank that is new takes another's."""
        held = self._ours.get("own") or dict(enumerate(self._ours.get("ranks", [])))
        rank %= max(ranks := self._ours.get("world_size", len(held)), 1)
        state = bytes_of(held[rank]) if rank in held else parts.read_rank(f"{self._path}/{KEY}", rank)
        if self._ours.get("format", 0) == parts.FORMAT:
            return RankState.unpacked(state) if state else None
        return _of_formats_1_and_2(loads(state) if state else {}, ranks or 1, self._context)


def read_note(checkpoint: Checkpoint) -> dict[str, Any]:
    return json.loads(checkpoint.note) if checkpoint.note.startswith('{"owner"') else {}


def owner_of(group: Group, trainer: Any) -> str:
    """All that tells fits apart in a ledger with no fingerprints."""
    # Tasks that each train a model of their own run the same code.
    task = environment.task()[0] if group.size == 1 else "0"
    return type(trainer.lightning_module).__name__ + f" in task {task}" * (task != "0")


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _of_formats_1_and_2(old: dict[str, Any], ranks: int, context: dict[str, Any]) -> RankState:
    """Those had one dict for a place in training, and another for a fit's end."""

    def named(**names: str) -> dict[str, Any]:
        return {new: old[name] for new, name in names.items() if name in old}

    values = {
        CODE: context.get("code"),
        SETTINGS: context.get("settings"),
        ATTRIBUTES: {"attributes": old.get("attributes") or {}},
        METRICS: old.get("sums"),
        **named(**{COUNTERS: "counters", LOADERS: "data", BUFFERS: "buffers", THAWED: "thawed", WEIGHTS: "shards"}),
        **named(**{RANDOM: "random", TRAINABLE: "trainable"}),
        RESULTS: named(metrics="metrics", logged="logged", should_stop="should_stop") or None,
    }
    facts = named(place="place", between_steps="between_steps", lightning="lightning", limits="limits")
    facts.update(named(converged="converged", stopped_early="should_stop", continued="ckpt_path"))
    if (going_on := old.get("going_on")) and going_on["state"]:
        before = _of_formats_1_and_2(loads(going_on["state"]), ranks, context)
        before.lost += going_on["notes"]
        before.facts.update(named(limits="limits"))
        facts.update(going_on=before.packed(), epochs=going_on["epochs"])
    numbers = ", ".join(context.get("counters", ()))
    lost = [f"a checkpoint of an earlier release does not hold {numbers} of the module"] * bool(numbers)
    return RankState.of(ranks, values, [*old.get("lost", []), *lost], **facts)
