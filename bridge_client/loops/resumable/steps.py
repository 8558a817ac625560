"""Where the optimizer steps fall, and the gradients that outlive one."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, Callable

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from bridge_client import _patches
from bridge_client._state.optimizers import parameters_of
from bridge_client.loops.resumable.parts import Parts

# A CUDA graph, for one, takes its steps unheard. After so many batches without one, each batch counts as a step.
_UNHEARD_BATCHES = 256
_ZEROS = "zeros"
is_compiling = getattr(torch.compiler, "is_compiling", bool)


class Steps:
    """All ranks come to the same answers. `stray` is told of an optimizer that steps and is not among the parts."""

    def __init__(self, parts: Parts, stray: Callable[[Any], None]) -> None:
        self.count = 0
        self.were_heard = False
        self._parts, self._tell = parts, stray
        self._known = {*map(id, parts.by_name().values())}
        # Each with whether it trains the model.
        self._strays: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        # Whether a step has been taken that is yet to be counted.
        self.is_pending, self._batches = False, 0
        # One parameter stands for all. Its gradient at the latest step, and whether each step has had a new one.
        self._parameter: Any = None
        self._gradient: Any = None
        self._version, self._are_cleared = 0, 0
        self._hook = register_optimizer_step_post_hook(self._stepped)

    def close(self) -> None:
        self._hook.remove()
        # A cycle would keep the model alive.
        self._tell = _patches.nothing

    def forget(self) -> None:
        """To save or load an optimizer, a library may have had it take an empty step."""
        self.is_pending = False

    def has_ended(self, after_a_batch: bool) -> bool:
        """Whether a step has been taken since the last call. One that a `GradScaler` skips is none."""
        has_stepped, self.is_pending = self.is_pending, False
        self.were_heard |= has_stepped
        if after_a_batch and not has_stepped:
            self._batches += 1
            # In shards, a gradient may be pending where it cannot be read.
            is_unheard = not (self.were_heard or self._parts.is_sharded) and self._batches >= _UNHEARD_BATCHES
            has_stepped = is_unheard or not self._parts.optimizers
        self.count += has_stepped
        return has_stepped

    @property
    def strays(self) -> list[Any]:
        return list(self._strays)

    def gradients(self, all_of_them: bool) -> dict[str, Any]:
        """By parameter, those that a later step may build on: another optimizer's, or any that are never cleared."""
        optimizers, gradient = list(self._parts.optimizers.values()), self._gradient
        is_spent = not all_of_them and len(optimizers) == 1 and self._are_cleared > 0
        is_spent = is_spent and self._parameter.grad is gradient and gradient._version == self._version
        spent = {*map(id, parameters_of(optimizers[0]))} if is_spent else ()
        return {
            name: one.grad if _may_hold_numbers(one.grad) else _ZEROS
            for name, one in self._parts.model.named_parameters()
            if one.grad is not None and id(one) not in spent
        }

    def put_gradients(self, saved: Mapping[str, Any]) -> None:
        for name, parameter in self._parts.model.named_parameters():
            if isinstance(gradient := saved.get(name), torch.Tensor):
                parameter.grad = gradient.to(parameter.device)
            elif gradient is not None or parameter.grad is not None:
                parameter.grad = gradient and torch.zeros_like(parameter)

    def _stepped(self, optimizer: Any, *_: object) -> None:
        if is_compiling():
            self.is_pending = True
        elif id(optimizer) in self._known:
            self.is_pending = True
            self._note_the_gradient(optimizer)
        else:
            if optimizer not in self._strays:
                self._strays[optimizer] = any(id(one) in self._known for one in parameters_of(optimizer))
                self._tell(optimizer)
            # One that trains something else, such as a probe, may run on one rank alone.
            self.is_pending |= self._strays[optimizer]

    def _note_the_gradient(self, optimizer: Any) -> None:
        if self._parameter is None:
            held = (one for one in parameters_of(optimizer) if one.grad is not None)
            # The smallest, since its gradient is kept alive.
            self._parameter = min(held, key=torch.numel, default=None)
        before, self._gradient = self._gradient, None if self._parameter is None else self._parameter.grad
        if self._gradient is None or self._gradient is before:
            self._are_cleared = -1
        else:
            self._version = self._gradient._version
            self._are_cleared += before is not None and self._are_cleared >= 0


def _may_hold_numbers(gradient: Any) -> bool:
    """All ranks must save the same shards."""
    return type(gradient) is not torch.Tensor or gradient.is_sparse or bool(gradient.any())
