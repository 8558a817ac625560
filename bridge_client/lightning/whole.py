"""Keeps a checkpoint one to resume from, whatever `on_save_checkpoint` makes of it; and loads it as far as it fits."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Callable

import torch

from bridge_client._state import unsaved
from bridge_client._state.architecture import saved_tensors
from bridge_client._state.best_effort import BestEffort, say_once
from bridge_client.lightning.stored import KEY

# Under our key.
_WEIGHTS = "weights"


class Saving:
    def __init__(self, model: Any, is_sharded: bool, best_effort: BestEffort) -> None:
        # Whether the latest checkpoint can be resumed from.
        self.is_whole = True
        self._model, self._best_effort = model, best_effort
        made = None if is_sharded else lambda: unsaved.Unsaved(saved_tensors(model))
        self._unsaved = made and best_effort.run(unsaved.PART, made)
        self._before_the_hooks: dict[str, Any] = {}

    def hooks_begin(self, checkpoint: dict[str, Any]) -> None:
        # A hook may empty a list in place.
        self._before_the_hooks = {name: copy.copy(one) for name, one in checkpoint.items() if one}

    def completed(self, checkpoint: dict[str, Any], ours: dict[str, Any], is_the_scripts: bool) -> dict[str, Any]:
        """After the hooks. The script's own checkpoint stays as small as it has made it."""
        before, self._before_the_hooks = self._before_the_hooks, {}
        removed = {name: one for name, one in before.items() if _is_empty(checkpoint.get(name))}
        weights = self._best_effort.run(unsaved.PART, lambda: self._left_out(before, {**checkpoint, **removed})) or {}
        # A tensor under another name takes no more room.
        held = {*map(_place, checkpoint.get("state_dict", {}).values())} if weights else set()
        self.is_whole = not is_the_scripts or not (removed or {*map(_place, weights.values())} - held)
        if self.is_whole:
            checkpoint.update(removed)
            checkpoint[KEY] = {**ours, _WEIGHTS: weights}
        return checkpoint

    def _left_out(self, before: dict[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
        saved = checkpoint.get("state_dict", {})
        if self._unsaved is not None:
            tensors = saved_tensors(self._model).items()
            return self._unsaved.changed({name: one for name, one in tensors if _place(saved.get(name)) != _place(one)})
        if self._best_effort.speaks and before.get("state_dict", saved).keys() != saved.keys():
            say_once(
                "warning: on_save_checkpoint drops or renames weights of a model in shards, so a resume may fail; "
                "leave the state_dict whole there, and export the smaller one after the fit"
            )
        return {}


class Loading:
    """Lightning loads before the script's hooks have added their layers. So an error counts only if it stays."""

    def __init__(self, model: Any, ours: dict[str, Any] | None) -> None:
        self.weights_error: Exception | None = None
        self.optimizers_error: Exception | None = None
        self.patches = contextlib.ExitStack()
        self._model, self._ours = model, ours

    @property
    def has_failed(self) -> bool:
        return bool(self.weights_error or self.optimizers_error)

    def weights(self, load: Callable[..., None], checkpoint: dict[str, Any], *more: Any, **options: Any) -> None:
        if checkpoint.get(KEY) is not self._ours:
            return load(checkpoint, *more, **options)
        # PyTorch loads all that fits, and then raises.
        self.weights_error = _tried(lambda: load(checkpoint, *more, **options))
        unsaved.put(saved_tensors(self._model), (self._ours or {}).get(_WEIGHTS, {}))

    def optimizers(self, load: Callable[[], None]) -> None:
        self.optimizers_error = _tried(load)

    def end(self) -> None:
        self.patches.close()
        self._ours = None


def _tried(load: Callable[[], None]) -> Exception | None:
    try:
        load()
    except Exception as error:
        # Its frames would hold the checkpoint.
        return error.with_traceback(None)
    return None


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, (dict, list)) and not value)


def _place(tensor: Any) -> object:
    """The same for a tensor and its entry in a `state_dict`. One that is not dense is taken to be there."""
    if not isinstance(tensor, torch.Tensor):
        return None
    is_dense = tensor.layout == torch.strided and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return (tensor.data_ptr() if is_dense else 0), tensor.dtype, tuple(tensor.shape)
