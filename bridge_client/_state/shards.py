"""What differs where the model is in shards: under FSDP and DeepSpeed, with any trainer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from bridge_client import _patches
from bridge_client._protocol.fingerprints import digest
from bridge_client._state import buffers, digests
from bridge_client._state.optimizers import learning_rates, parameters_of
from bridge_client._state.parts import Part


def _optimized(optimizers: list[Any]) -> list[tuple[Any, Any]]:
    """Each shard with its optimizer. The module's own parameters may be gathered copies, as after a validation."""
    found = []
    for optimizer in optimizers:
        # ZeRO-3 empties the groups between steps.
        listed = parameters_of(optimizer) or list(optimizer.state)
        found += [(shard, optimizer) for shard in listed]
    return found


def stepped(optimizers: list[Any], keeps_made_up: bool = False) -> list[bool]:
    """For which shards an optimizer has state, or will have after a save that `keeps_made_up` state."""
    return [
        bool(optimizer.state.get(shard) if optimizer.state else keeps_made_up and shard.requires_grad)
        for shard, optimizer in _optimized(optimizers)
    ]


@contextlib.contextmanager
def without_made_up_state(optimizers: list[Any]) -> Iterator[None]:
    """To save an optimizer that has never stepped, PyTorch has it take an empty step, which Adam would count."""
    unused = [optimizer for optimizer in optimizers if not optimizer.state]
    try:
        yield
    finally:
        for optimizer in unused:
            optimizer.state.clear()


def trainable(optimizers: list[Any]) -> list[bool]:
    return [shard.requires_grad for shard, _ in _optimized(optimizers)]


def make_trainable(optimizers: list[Any], flags: list[bool]) -> None:
    for (shard, _), flag in zip(_optimized(optimizers), flags):
        shard.requires_grad = flag


@contextlib.contextmanager
def expecting(optimizers: list[Any], with_state: list[bool]) -> Iterator[None]:
    """PyTorch loads optimizer state for just the parameters that are trainable now, and fails where one has none."""
    flagged = list(zip(_optimized(optimizers), with_state))
    wanted = {id(shard) for (shard, _), flag in flagged if flag}
    with contextlib.ExitStack() as undo:
        for (shard, optimizer), _ in flagged if wanted else ():
            undo.enter_context(_patches.attribute("trainable", shard, "requires_grad", id(shard) in wanted))
            optimizer.state.pop(shard, None)
        yield
    for (shard, optimizer), flag in flagged:
        if not flag:
            optimizer.state.pop(shard, None)


def part(model: Any, optimizers: list[Any], final: bool) -> Part:
    """Each trainer loads the shards in its own way for each strategy, so a resume checks them."""

    def check(saved: Any) -> list[str]:
        if not isinstance(saved, dict):
            return ["this checkpoint has no digest of the optimizer's shards, so they could not be checked"]
        now = _probe(model, optimizers)
        kinds = dict.fromkeys(name.rstrip("0123456789").rstrip() for name in saved if now.get(name) != saved[name])
        return [f"the shards differ from those that were saved, in the {' and the '.join(kinds)}"] if kinds else []

    label = "a digest of the shards"
    return Part(label, lambda: None) if final else Part(label, lambda: _probe(model, optimizers), check)


def _probe(model: Any, optimizers: list[Any]) -> dict[str, str]:
    flags = [one.requires_grad for one in model.parameters()]
    found = {"learning rates": digest(learning_rates(optimizers)), "choice of frozen layers": digest(flags)}
    found["buffers"] = digest(list(map(digests.sample, buffers.saved_ones(model).values())))
    for place, (shard, optimizer) in enumerate(_optimized(optimizers)):
        found[f"weights {place}"] = digest(digests.sample(shard))
        for name, value in optimizer.state.get(shard, {}).items():
            if isinstance(value, torch.Tensor):
                found[f"optimizer's {name} {place}"] = digest(digests.sample(value))
    return found
