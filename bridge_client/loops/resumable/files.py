"""A checkpoint's folder, which holds states by name.

    NAME.pt             rank 0's `state_dict`, as `torch.save` writes it
    ranks/N.pt          those of rank N, without the tensors that are the same on rank 0
    shards/             the tensors that are spread over the ranks, as `torch.distributed.checkpoint` writes them

So nothing needs to know which parts the ranks share: what differs is kept.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any, Callable
from urllib.parse import quote

import torch

from bridge_client._protocol.fingerprints import digest
from bridge_client._ranks.group import Group
from bridge_client._state import contents
from bridge_client._state.pickling import storage_to_here
from bridge_client._storage import shares
from bridge_client.loops.resumable import trees


class AsOnTheFirstRank:
    """In place of a tensor. Checkpoints name this class."""


@dataclasses.dataclass
class InShards:
    """In place of a tensor. `mesh` is a place among those of the parameters. Checkpoints name this class."""

    shape: tuple[int, ...]
    dtype: Any
    placements: tuple[Any, ...]
    mesh: int


def write(folder: str, group: Group, take: Callable[[], Mapping[str, Any]], parameters: Iterable[Any]) -> None:
    """On every rank. Where one fails, all raise, and so still make the same exchanges."""
    meshes, states, shards, sums = _meshes(parameters), dict[str, Any](), dict[str, Any](), dict[str, str]()

    def set_aside(path: str, tensor: Any) -> Any:
        if not trees.is_distributed(tensor):
            return tensor
        shards[path] = tensor
        return InShards(tuple(tensor.shape), tensor.dtype, tensor.placements, meshes.index(tensor.device_mesh))

    def gather() -> None:
        states.update(trees.mapped(dict(take()), set_aside))
        if group.size > 1:
            sums.update((path, digest(path, contents.checksum(one))) for path, one in trees.tensors(states).items())

    def save() -> bool:
        os.makedirs(f"{folder}/ranks" if group.rank else folder, exist_ok=True)
        if group.rank:
            own = trees.mapped(states, lambda path, one: AsOnTheFirstRank() if sums[path] in of_the_first else one)
            torch.save(own, _of_rank(folder, group.rank))
        for name, state in {} if group.rank else states.items():
            torch.save(state, _of_part(folder, name))
        return bool(shards)

    group.each(gather)
    of_the_first = {*group.on(0, lambda: list(sums.values()))}
    if group.each(save, any):
        import torch.distributed.checkpoint as dcp

        dcp.save(shards, checkpoint_id=f"{folder}/shards")


class Reader:
    """A rank that takes another's place, as after a change in their number, reads as rank 0."""

    def __init__(self, folder: str, rank: int, parameters: Iterable[Any]) -> None:
        self._folder, self._rank, self._meshes = folder, rank, _meshes(parameters)

    def has(self, name: str) -> bool:
        return name in self._own if self._rank else os.path.exists(_of_part(self._folder, name))

    def differs_between_ranks(self, name: str) -> bool:
        second = _of_rank(self._folder, 1)
        return os.path.exists(second) and bool(trees.tensors(_load(second, "meta").get(name)))

    def read(self, name: str, present: Callable[[], Any] = dict, to_the_device: bool = False) -> Any:
        """On every rank, if it has shards. Those are read into the tensors of the `present` state, where they fit."""
        path = _of_part(self._folder, name)
        state = _load(path, storage_to_here if to_the_device else "cpu") if os.path.exists(path) else None
        if self._rank:
            of_the_first = trees.tensors(state)
            state = trees.mapped(self._own[name], lambda path, _: of_the_first[path], AsOnTheFirstRank)
        shards, there = dict[str, Any](), functools.cache(lambda: trees.tensors(present()))

        def place(path: str, saved: InShards) -> Any:
            found: Any = there().get(path)
            fits = trees.is_distributed(found) and (found.shape, found.dtype) == (saved.shape, saved.dtype)
            return shards.setdefault(f"/{name}{path}", found if fits else self._empty(saved))

        state = trees.mapped(state, place, InShards)
        if shards:
            import torch.distributed.checkpoint as dcp

            with shares.plain_errors():
                dcp.load(shards, checkpoint_id=f"{self._folder}/shards")
        return state

    @functools.cached_property
    def _own(self) -> Any:
        return _load(_of_rank(self._folder, self._rank), storage_to_here)

    def _empty(self, saved: InShards) -> Any:
        from torch.distributed.tensor import empty

        return empty(saved.shape, dtype=saved.dtype, device_mesh=self._meshes[saved.mesh], placements=saved.placements)


def _meshes(parameters: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(one.device_mesh for one in parameters if trees.is_distributed(one)))


def _load(path: str, location: Any) -> Any:
    return torch.load(path, map_location=location, weights_only=False)


def _of_part(folder: str, name: str) -> str:
    return f"{folder}/{quote(name, safe='')}.pt"


def _of_rank(folder: str, rank: int) -> str:
    return f"{folder}/ranks/{rank}.pt"
