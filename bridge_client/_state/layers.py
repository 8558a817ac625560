"""What training does to a model's layers besides changing numbers: it freezes them, sets modes, and adds hooks."""

from __future__ import annotations

from typing import Any

from bridge_client._state import code

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Layers:
    """Made before the first hook runs."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._trainable_at_first = self._trainable()
        self._hooks_at_first = self._hooks()
        self._in_eval_mode: list[str] | None = None

    def trainable_changes(self) -> dict[str, bool]:
        """Only these, so that a layer which the user has since frozen in the script stays so."""
        return {name: now for name, now in self._trainable().items() if now != self._trainable_at_first.get(name)}

    def put_trainable(self, changes: dict[str, bool]) -> None:
        wanted = {**self._trainable_at_first, **changes}
        for name, parameter in self._model.named_parameters():
            if wanted.get(name, parameter.requires_grad) != parameter.requires_grad:
                parameter.requires_grad_(wanted[name])

    def in_eval_mode(self) -> list[str] | None:
        """While the model trains, as frozen BatchNorm is. In an evaluation, what was found last."""
        if self._model.training:
            self._in_eval_mode = [name for name, layer in self._model.named_modules() if not layer.training]
        return self._in_eval_mode

    def put_modes(self, in_eval_mode: list[str] | None) -> None:
        names = set(in_eval_mode or ())
        for name, layer in () if in_eval_mode is None else self._model.named_modules():
            layer.training = name not in names

    def added_hooks(self) -> int:
        """How many of the user's own functions training has hung on layers and parameters."""
        return self._hooks() - self._hooks_at_first

    def _trainable(self) -> dict[str, bool]:
        return {name: one.requires_grad for name, one in self._model.named_parameters()}

    def _hooks(self) -> int:
        tables = [vars(layer).get(name) for layer in self._model.modules() for name in _HOOKS]
        tables += [one._backward_hooks for one in self._model.parameters()]
        hooks = (getattr(hook, "func", hook) for table in tables if table for hook in table.values())
        return sum(code.is_own(hook) for hook in hooks if getattr(hook, "__module__", None))
