"""What differs where the model is in shards: under FSDP, `ModelParallelStrategy` and DeepSpeed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from bridge_client import _patches
from bridge_client._protocol.fingerprints import digest
from bridge_client._state import digests
from bridge_client.lightning import buffers


def _optimized(trainer: Any) -> list[tuple[Any, Any]]:
    """Each shard with its optimizer. The module's own parameters may be gathered copies, as after a validation."""
    found = []
    for optimizer in trainer.optimizers:
        # ZeRO-3 empties the groups between steps.
        listed = [shard for group in optimizer.param_groups for shard in group["params"]] or list(optimizer.state)
        found += [(shard, optimizer) for shard in listed]
    return found


def stepped(trainer: Any, keeps_made_up: bool = False) -> list[bool]:
    """For which shards an optimizer has state, or will have after a save that `keeps_made_up` state."""
    return [
        bool(optimizer.state.get(shard) if optimizer.state else keeps_made_up and shard.requires_grad)
        for shard, optimizer in _optimized(trainer)
    ]


@contextlib.contextmanager
def without_made_up_state(trainer: Any) -> Iterator[None]:
    """To save an optimizer that has never stepped, PyTorch has it take an empty step, which Adam would count."""
    unused = [optimizer for optimizer in trainer.optimizers if not optimizer.state]
    try:
        yield
    finally:
        for optimizer in unused:
            optimizer.state.clear()


def trainable(trainer: Any) -> list[bool]:
    return [shard.requires_grad for shard, _ in _optimized(trainer)]


def make_trainable(trainer: Any, flags: list[bool]) -> None:
    for (shard, _), flag in zip(_optimized(trainer), flags):
        shard.requires_grad = flag


@contextlib.contextmanager
def expecting(trainer: Any, with_state: list[bool]) -> Iterator[None]:
    """PyTorch loads optimizer state for just the parameters that are trainable now, and fails where one has none."""
    flagged = list(zip(_optimized(trainer), with_state))
    wanted = {id(shard) for (shard, _), flag in flagged if flag}
    with contextlib.ExitStack() as undo:
        for (shard, optimizer), _ in flagged if wanted else ():
            undo.enter_context(_patches.attribute("trainable", shard, "requires_grad", id(shard) in wanted))
            optimizer.state.pop(shard, None)
        yield
    for (shard, optimizer), flag in flagged:
        if not flag:
            optimizer.state.pop(shard, None)


def probe(trainer: Any) -> dict[str, str]:
    """Digests of this rank's shards. Lightning loads them its own way for each strategy, so a resume is checked."""
    rates = [float(group.get("lr") or 0) for optimizer in trainer.optimizers for group in optimizer.param_groups]
    flags = [one.requires_grad for one in trainer.lightning_module.parameters()]
    found = {"learning rates": digest(rates), "choice of frozen layers": digest(flags)}
    found["buffers"] = digest(buffers.samples(trainer))
    for place, (shard, optimizer) in enumerate(_optimized(trainer)):
        found[f"weights {place}"] = digest(digests.sample(shard))
        for name, value in optimizer.state.get(shard, {}).items():
            if isinstance(value, torch.Tensor):
                found[f"optimizer's {name} {place}"] = digest(digests.sample(value))
    return found


def differences(saved: dict[str, str], now: dict[str, str]) -> list[str]:
    kinds = dict.fromkeys(name.rstrip("0123456789").rstrip() for name in saved if now.get(name) != saved[name])
    return [f"the shards differ from those that were saved, in the {' and the '.join(kinds)}"] if kinds else []
