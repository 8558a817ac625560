"""What we add to Lightning's checkpoint: one key, with values that still load under weights_only=True."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import torch

from bridge_client._protocol.errors import BridgeError
from bridge_client._state.digests import bytes_of
from bridge_client.lightning import shards

KEY = "requeue_bridge"
# Format 1 lists the state of every rank. Format 2 is written only where it does not.
FORMAT = 2
_CONTEXT = {"code": dict, "settings": dict, "lost": list, "counters": dict}


@dataclass
class Stored:
    # How many ranks saved, and by rank those of their pickled states for an exact resume that are at hand.
    world_size: int
    ranks: dict[int, bytes]
    # The rows of each CSVLogger.
    csv: list[bytes]
    # By which an asynchronous save is known.
    mark: str
    # Digests of the script's files, and the optimizers' settings as the script made them.
    code: dict[str, str]
    settings: dict[str, Any]
    # What could not be kept, and the module's own counters.
    lost: list[str]
    counters: dict[str, float]

    def packed(self) -> dict[str, Any]:
        states = {rank: _tensor(state) for rank, state in self.ranks.items()}
        ranks = {"format": 2, "world_size": self.world_size, "own": states}
        return {
            **({"format": 1, "ranks": list(states.values())} if len(states) == self.world_size else ranks),
            "mark": self.mark,
            "csv": list(map(_tensor, self.csv)),
            "context": json.dumps({name: getattr(self, name) for name in _CONTEXT}),
        }

    @classmethod
    def of(cls, checkpoint: dict[str, Any], path: str, rank: int) -> Stored:
        """With only the state that this rank takes up."""
        ours = checkpoint.get(KEY, {})
        if ours.get("format", FORMAT) > FORMAT:
            raise BridgeError(f"{path} is from a newer requeue-bridge; upgrade it")
        held = ours.get("own") or dict(enumerate(ours.get("ranks", [])))
        rank %= max(size := ours.get("world_size", len(held)), 1)
        state = bytes_of(held[rank]) if rank in held else shards.read_state(path, rank)
        context = json.loads(ours.get("context", "{}"))
        more = {name: context.get(name, new()) for name, new in _CONTEXT.items()}
        return cls(size, {rank: state}, list(map(bytes_of, ours.get("csv", []))), ours.get("mark", ""), **more)

    @property
    def state(self) -> bytes:
        return next(iter(self.ranks.values()))


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
