"""One rank's own buffers, such as BatchNorm's statistics. Unless DDP broadcasts them they differ between the ranks,
while a checkpoint holds one copy for all."""

from __future__ import annotations

from typing import Any

import torch

from bridge_client._state import digests
from bridge_client.lightning.internals import Internals

_MAX_BYTES = 16 << 20


def take(trainer: Any) -> dict[str, torch.Tensor]:
    """The smallest first, since large ones are mostly constants."""
    kept, room = {}, _MAX_BYTES
    for name, buffer in sorted(_own(trainer).items(), key=lambda item: item[1].numel()):
        if (room := room - buffer.numel() * buffer.element_size()) >= 0:
            kept[name] = buffer.detach().to("cpu", copy=True)
    return kept


def put(trainer: Any, saved: dict[str, torch.Tensor]) -> None:
    for name, buffer in _own(trainer).items():
        if name in saved and saved[name].shape == buffer.shape:
            buffer.data.copy_(saved[name])


def samples(trainer: Any) -> list[str]:
    return list(map(digests.sample, _own(trainer).values()))


def _own(trainer: Any) -> dict[str, torch.Tensor]:
    if not (Internals(trainer).is_sharded() or getattr(trainer.strategy.model, "broadcast_buffers", True) is False):
        return {}
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in trainer.lightning_module.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if type(buffer) is torch.Tensor and name not in module._non_persistent_buffers_set
    }
