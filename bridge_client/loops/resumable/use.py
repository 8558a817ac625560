"""Notices that the script's code uses the model or an optimizer, outside the loops that we follow."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from bridge_client import _patches
from bridge_client.loops.resumable.parts import Parts
from bridge_client.loops.resumable.steps import is_compiling


class Use:
    def __init__(self, parts: Parts) -> None:
        self.of_the_model = self.of_an_optimizer = False
        self._parts = parts
        self._ours: set[int] = set()
        # A call is patched only until the first, so that no step pays for it.
        self._calls = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        module = torch.nn.Module
        methods = (module, "state_dict"), (module, "__getstate__"), (torch.optim.Optimizer, "state_dict")
        with contextlib.ExitStack() as patches, self._calls:
            for kind, name in (one for one in methods if hasattr(*one)):
                patches.enter_context(self._noting(kind, name))
            yield

    def begin(self) -> None:
        self.end()
        self.of_the_model = self.of_an_optimizer = False
        self._ours = {*map(id, (*self._parts.model.modules(), *self._parts.optimizers.values()))}
        self._calls.enter_context(self._noting(torch.nn.Module, "_call_impl"))

    def end(self) -> None:
        self._calls.close()

    def _noting(self, kind: type, name: str) -> contextlib.AbstractContextManager[None]:
        method = getattr(kind, name)

        def noted(owner: Any, *arguments: Any, **keywords: Any) -> Any:
            if not is_compiling() and id(owner) in self._ours:
                self.of_the_model = True
                self.of_an_optimizer |= kind is torch.optim.Optimizer
                self.end()
            return method(owner, *arguments, **keywords)

        return _patches.attribute("model's use", kind, name, noted)
