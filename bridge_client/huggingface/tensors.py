"""The model's tensors that training changes and the trainer's save leaves out.

Of a model with an adapter it saves only the adapter, though a script may train norms or a head beside that.
"""

from __future__ import annotations

import itertools
import os
from typing import Any

import torch

from bridge_client._state import digests
from bridge_client._state.attributes import put_tensor


class Unsaved:
    """Made before a checkpoint is loaded, so that what one brings counts as changed."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._first = {name: digests.of_array(tensor) for name, tensor in left_out(self._model).items()}

    def write(self, path: str) -> None:
        changed = {
            name: tensor.detach()
            for name, tensor in left_out(self._model).items()
            if tensor.requires_grad or digests.of_array(tensor) != self._first.get(name)
        }
        if changed:
            torch.save(changed, path)


def adapters_of(model: Any) -> set[str]:
    return {*(getattr(model, "peft_config", None) or ())} if hasattr(model, "save_pretrained") else set()


def left_out(model: Any) -> dict[str, Any]:
    tensors = _named(model)
    if adapters := adapters_of(model):
        # Of a prompt's encoder it saves only the output.
        is_saved = {name: {*name.split(".")} & adapters and "prompt_encoder" not in name for name in tensors}
        return {name: one for name, one in tensors.items() if not is_saved[name]}
    ignored = {*(getattr(model, "_keys_to_ignore_on_save", None) or ())}
    for prefix, part in model.named_modules():
        ignored.update(f"{prefix}.{name}".lstrip(".") for name in part._non_persistent_buffers_set)
    return {name: one for name, one in tensors.items() if name in ignored}


def read(model: Any, path: str) -> None:
    if not os.path.exists(path):
        return
    present = _named(model)
    for name, saved in torch.load(path, map_location="cpu", weights_only=True).items():
        if name in present:
            put_tensor(present[name], saved)


def _named(model: Any) -> dict[str, Any]:
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: one for name, one in tensors if not torch.nn.parameter.is_lazy(one)}
