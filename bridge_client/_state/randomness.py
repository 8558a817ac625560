"""Snapshots of all that decides a random draw or a loader's order."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from bridge_client._startup import start

Snapshot = dict[str, Any]
# Where loaders, samplers and Lightning's wrappers keep what they wrap.
_PARTS = ("sampler", "batch_sampler", "dataset", "_sampler")


def take(loader: object = None) -> Snapshot:
    """The process's generators, and those of `loader` with its samplers' seeds and epochs."""
    snapshot = {name: read(source) for name, source in _generators(loader)}
    snapshot.update((name, getattr(part, field)) for name, part, field in _numbers(loader))
    return {**snapshot, "new generators": dict(start.running().asked)}


def put(snapshot: Snapshot, loader: object = None) -> None:
    start.running().asked = dict(snapshot.get("new generators", start.running().asked))
    for name, source in _generators(loader):
        if name in snapshot:
            write(source, snapshot[name])
    for name, part, field in _numbers(loader):
        if name in snapshot:
            setattr(part, field, snapshot[name])


def differences(one: Snapshot, other: Snapshot) -> set[str]:
    return {name for name in one.keys() & other.keys() if not _same(one[name], other[name])}


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, tuple):
        return all(map(_same, one, other))
    return bool((one == other).all()) if hasattr(one, "all") else bool(one == other)


def _parts(part: object, name: str = "loader", depth: int = 0) -> Iterator[tuple[str, dict[str, Any], object]]:
    fields = getattr(part, "__dict__", {})
    yield name, fields, part
    for field in _PARTS:
        if depth < 4 and fields.get(field) is not None:
            yield from _parts(fields[field], f"{name}.{field}", depth + 1)


def _generators(loader: object) -> Iterator[tuple[str, Any]]:
    yield "torch", torch.default_generator
    yield "python", random
    if numpy := sys.modules.get("numpy"):
        yield "numpy", numpy.random
    if torch.cuda.is_initialized():
        yield "cuda", torch.cuda.default_generators[torch.cuda.current_device()]
    for name, fields, _ in _parts(loader):
        yield from ((f"{name}.{field}", value) for field, value in fields.items() if is_generator(value))


def is_generator(value: object) -> bool:
    """One that has a state."""
    numpy = sys.modules.get("numpy.random")
    kinds = (torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return issubclass(type(value), kinds) and not isinstance(value, random.SystemRandom)


def _numbers(loader: object) -> Iterator[tuple[str, object, str]]:
    for name, fields, part in _parts(loader):
        for field in ("seed", "epoch"):
            if isinstance(fields.get(field), int):
                yield f"{name}.{field}", part, field


def read(source: Any) -> Any:
    if hasattr(source, "bit_generator") and not hasattr(source, "get_state"):
        return source.bit_generator.state
    return source.getstate() if hasattr(source, "getstate") else source.get_state()


def write(source: Any, state: Any) -> None:
    if hasattr(source, "setstate"):
        source.setstate(state)
    elif hasattr(source, "set_state"):
        source.set_state(state)
    else:
        source.bit_generator.state = state
