"""For `rehearse --compare`: notes each step's batch, loss and weights, in a file of this attempt and rank."""

from __future__ import annotations

import json
import os
from typing import Any, Callable

import torch

from bridge_client._protocol import environment, privacy
from bridge_client._state import digests
from bridge_client._state.best_effort import BestEffort
from bridge_client._storage.places import private_folder

_PART = "the notes for the comparison"


class Trace:
    """The agent asks for one with "saved N", to begin at the save, or "resumed N", to begin at once."""

    def __init__(
        self, module: Any, step: Callable[[], int], rank: int, stage: str, best_effort: BestEffort, request: str
    ) -> None:
        when, steps = request.split()
        self.after_save = when == "saved"
        self.running = False
        self._steps = int(steps)
        self._module, self._step, self._rank = module, step, rank
        self._stage = stage
        self._best_effort = best_effort
        self._batches: list[str | None] = []
        self._losses: list[float] = []

    def begin(self) -> None:
        self.running = True
        self._path = private_folder("compare") / os.environ[environment.ATTEMPT]
        privacy.make(self._path)
        self._write(weights=self._weights())

    def batch(self, batch: Any) -> None:
        self._batches.append(self._best_effort.run(_PART, lambda: digests.of(batch)))

    def _loss(self, loss: Any) -> None:
        if self.running:
            self._losses.append(loss.detach().double().sum().item())

    def backward(self, backward: Callable[..., Any], loss: Any, *arguments: Any, **keywords: Any) -> Any:
        self._loss(loss)
        return backward(loss, *arguments, **keywords)

    def step(self, step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """For a method that returns the loss."""
        self._loss(loss := step(*arguments, **keywords))
        return loss

    def step_taken(self) -> None:
        if self._batches or self._losses:
            self._write(batches=self._batches, losses=list(map(repr, self._losses)), weights=self._weights())
            self._batches, self._losses, self._steps = [], [], self._steps - 1

    @property
    def is_over(self) -> bool:
        return self._steps <= 0

    def _weights(self) -> dict[str, int]:
        tensors = (*self._module.named_parameters(), *self._module.named_buffers())
        return {name: _checksum(tensor) for name, tensor in tensors if not torch.nn.parameter.is_lazy(tensor)}

    def _write(self, **fields: Any) -> None:
        with open(self._path / f"{self._rank}.jsonl", "a", opener=privacy.opener) as file:
            print(json.dumps({"stage": self._stage, "step": self._step(), **fields}), file=file)


def _checksum(tensor: Any) -> int:
    """Of every bit, and summed where the tensor is: a copy to the host would take minutes for a large model."""
    # Under ZeRO-3 a parameter itself is empty between its uses.
    local = digests.local_part(getattr(tensor, "ds_tensor", tensor))
    content = (local.to_dense() if local.is_sparse else local).contiguous().reshape(-1).view(torch.uint8)
    total = 0
    for piece in content.split(1 << 22):
        places = torch.arange(1, len(piece) + 1, device=piece.device)
        total = (total * 1_000_003 + int((piece * places).sum())) % (1 << 61)
    return total
