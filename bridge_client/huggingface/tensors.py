"""The model's tensors that we save beside the trainer's.

Of a model with an adapter it saves only the adapter, though a script may train norms or a head beside that. And it
saves an adapter for inference: AdaLoRA's without the ranks that it has cut, a prompt's encoder as its output.
"""

from __future__ import annotations

import itertools
import os
from typing import Any

import torch

from bridge_client._state import unsaved

# Among a checkpoint's facts.
HAS_THE_ADAPTER = "has_the_adapter"


def write(model: Any, watched: unsaved.Unsaved, path: str) -> None:
    others = left_out(model)
    adapter = {name: one.detach() for name, one in _named(model).items() if adapters_of(model) and name not in others}
    if kept := {**watched.changed(others), **adapter}:
        torch.save(kept, path)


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
    if os.path.exists(path):
        unsaved.put(_named(model), torch.load(path, map_location="cpu", weights_only=True))


def _named(model: Any) -> dict[str, Any]:
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: one for name, one in tensors if not torch.nn.parameter.is_lazy(one)}
