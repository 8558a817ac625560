"""What we add to Lightning's checkpoint: one key, with values that still load under weights_only=True."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import torch

from bridge_client.errors import BridgeError
from bridge_client.lightning.outline import bytes_of

KEY = "requeue_bridge"
FORMAT = 1
_CONTEXT = {"code": dict, "settings": dict, "lost": list, "counters": dict}


@dataclass
class Stored:
    # Each rank's pickled state for an exact resume, or none.
    ranks: list[bytes]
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
        return {
            "format": FORMAT,
            "mark": self.mark,
            "ranks": list(map(_tensor, self.ranks)),
            "csv": list(map(_tensor, self.csv)),
            "context": json.dumps({name: getattr(self, name) for name in _CONTEXT}),
        }

    @classmethod
    def of(cls, checkpoint: dict[str, Any], path: str) -> Stored:
        ours = checkpoint.get(KEY, {})
        if ours.get("format", FORMAT) > FORMAT:
            raise BridgeError(f"{path} is from a newer requeue-bridge; upgrade it")
        ranks, csv = ([bytes_of(tensor) for tensor in ours.get(name, [])] for name in ("ranks", "csv"))
        context = json.loads(ours.get("context", "{}"))
        return cls(
            ranks, csv, ours.get("mark", ""), **{name: context.get(name, new()) for name, new in _CONTEXT.items()}
        )


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
