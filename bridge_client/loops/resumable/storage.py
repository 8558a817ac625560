"""Saves and loads the parts' own states."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from bridge_client import _patches
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.fingerprints import digest
from bridge_client._ranks.group import Group
from bridge_client._state import contents, digests, optimizers, shards
from bridge_client._state.architecture import saved_tensors
from bridge_client._storage import shares
from bridge_client.loops.resumable import files, trees
from bridge_client.loops.resumable.parts import Parts, unwrapped

_FABRIC = "fabric.ckpt"


def save(parts: Parts, folder: str, group: Group, more: Any) -> None:
    """On every rank. `more` gives further states by name, once a model in shards has let go of what it had gathered."""

    def take() -> dict[str, Any]:
        return {**{name: one.state_dict() for name, one in _own(parts).items()}, **more()}

    files.write(folder, group, take, _shards(parts))
    if given := _of_the_fabric(parts):
        directly = _patches.method("checkpoint writer", _stock_writer(parts.fabric), "save_checkpoint", _save_directly)
        with shards.without_made_up_state(list(parts.optimizers.values())), directly:
            parts.fabric.save(f"{folder}/{_FABRIC}", given)


def reader(parts: Parts, folder: str, group: Group, ranks_before: int) -> files.Reader:
    found = files.Reader(folder, group.rank if ranks_before == group.size else 0, _shards(parts))
    for name in parts.optimizers if ranks_before != group.size else ():
        if found.differs_between_ranks(name):
            raise BridgeError(
                f"{folder} cannot be resumed from on {group.size} ranks, since each of its {ranks_before} has another "
                f"state of {name}; submit the job with {ranks_before} again"
            )
    return found


def load_heavy(parts: Parts, folder: str, saved: files.Reader, stepped: list[bool]) -> list[Exception | None]:
    """Returns the errors of the modules and of the optimizers, which may have yet to get the layers of then."""
    errors: list[Exception | None] = [None, None]
    made, own = list(parts.optimizers.values()), _own(parts)
    with optimizers.with_the_same_groups(made):
        for name, part in parts.heavy().items():
            if name in own and saved.has(name):
                state = saved.read(name, part.state_dict)
                try:
                    part.load_state_dict(state)
                    _undo_the_casts(part, state)
                except Exception as error:
                    errors[name in parts.optimizers] = error
        if given := _of_the_fabric(parts):
            try:
                expecting = shards.expecting(made, stepped) if parts.is_sharded else contextlib.nullcontext()
                with shares.plain_errors(), expecting:
                    parts.fabric.load(f"{folder}/{_FABRIC}", given)
            except Exception as error:
                errors[1] = error
    return errors


def load_light(light: Mapping[str, Any], saved: files.Reader) -> None:
    for name, part in light.items():
        if saved.has(name):
            part.load_state_dict(saved.read(name, part.state_dict, to_the_device=True))


def names(parts: Parts) -> list[str]:
    return sorted({*parts.heavy(), *_own(parts), *parts.generators})


def light_sources(parts: Parts) -> dict[str, Any]:
    """A loader's state is its place, which is a part of its own."""
    return {name: one for name, one in parts.sources.items() if not isinstance(one, torch.utils.data.DataLoader)}


def checksum(parts: Parts) -> str:
    """Changes with any number that `load_heavy` sets."""
    states = (one for optimizer in parts.optimizers.values() for one in optimizer.state.values())
    tensors = (*saved_tensors(parts.model).values(), *trees.tensors(list(states)).values())
    return digest(list(map(contents.checksum, tensors)))


def samples(parts: Parts) -> dict[str, str]:
    """A few numbers of each optimizer's state, by which a resume checks its load."""
    found = {}
    for name, optimizer in parts.optimizers.items():
        states = [optimizer.state.get(one, {}) for one in optimizers.parameters_of(optimizer)]
        found[name] = digest(sorted((path, digests.sample(one)) for path, one in trees.tensors(states).items()))
    return found


def _own(parts: Parts) -> dict[str, Any]:
    theirs = {id(unwrapped(one)) for one in _of_the_fabric(parts).values()}
    found = {**parts.heavy(), **parts.others, **light_sources(parts)}
    return {name: one for name, one in found.items() if id(one) not in theirs}


def _of_the_fabric(parts: Parts) -> dict[str, Any]:
    """Its strategy knows how they are spread over the ranks."""
    kinds = (torch.nn.Module, torch.optim.Optimizer)
    is_set_up = {name: isinstance(one, kinds) and unwrapped(one) is not one for name, one in parts.given.items()}
    return {name: one for name, one in parts.given.items() if parts.fabric is not None and is_set_up[name]}


def _stock_writer(fabric: Any) -> Any:
    """The strategies with shards have none."""
    with contextlib.suppress(NotImplementedError):
        writer = fabric.strategy.checkpoint_io
        return writer if type(writer).__name__ == "TorchCheckpointIO" else None
    return None


def _save_directly(_: object, checkpoint: Any, path: str, **options: Any) -> None:
    torch.save(checkpoint, path)


def _shards(parts: Parts) -> list[Any]:
    """The model may show gathered copies in their place, as after a validation."""
    held = (one for made in parts.optimizers.values() for one in optimizers.parameters_of(made))
    return [*held, *parts.model.parameters()]


def _undo_the_casts(part: Any, state: Any) -> None:
    """An optimizer's load gives its state the type of the parameter, though the state may be kept more precisely."""
    if isinstance(part, torch.optim.Optimizer) and isinstance(saved := state.get("state"), dict):
        for at, parameter in enumerate(optimizers.parameters_of(part)):
            for key, one in saved.get(at, {}).items():
                now = part.state.get(parameter, {}).get(key)
                if isinstance(one, torch.Tensor) and isinstance(now, torch.Tensor) and now.dtype != one.dtype:
                    part.state[parameter][key] = one.to(now.device)
