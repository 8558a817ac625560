"""One rank's own buffers, such as BatchNorm's statistics. Unless DDP broadcasts them they differ between the ranks,
while a checkpoint holds one copy for all."""

from __future__ import annotations

import functools
from typing import Any

import torch

from bridge_client._state import held
from bridge_client._state.parts import Part

_MAX_BYTES = 16 << 20


def part(model: Any, wrapped: Any, is_sharded: bool) -> Part:
    """`wrapped` is the model as the ranks train it."""
    are_own = is_sharded or getattr(wrapped, "broadcast_buffers", True) is False
    find = functools.partial(saved_ones, model) if are_own else dict
    return Part("this rank's buffers", lambda: _take(find()), lambda saved: _put(find(), saved))


def saved_ones(model: Any) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if type(buffer) is torch.Tensor and name not in module._non_persistent_buffers_set
    }


def _take(buffers: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: buffer.detach().to("cpu", copy=True) for name, buffer in held.that_fit(buffers, _MAX_BYTES)}


def _put(buffers: dict[str, torch.Tensor], saved: dict[str, torch.Tensor]) -> None:
    for name, buffer in buffers.items():
        if name in saved and saved[name].shape == buffer.shape:
            buffer.data.copy_(saved[name])
