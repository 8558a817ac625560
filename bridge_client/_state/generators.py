"""The random generators of Python, NumPy and PyTorch, and snapshots of all that decides a draw or a loader's order.

A library that the process has not imported is left alone, since a plain loop may have neither.
"""

from __future__ import annotations

import contextlib
import importlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from bridge_client._startup import start

Snapshot = dict[str, Any]
# How many unseeded generators NumPy has made, from which the next one gets its seed.
MADE = "new generators"
# Where loaders, samplers and Lightning's wrappers keep what they wrap.
_PARTS = ("sampler", "batch_sampler", "dataset", "_sampler")


# One generator


def is_generator(value: object) -> bool:
    """Whether it is one that has a state."""
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    kinds = (
        random.Random,
        *((numpy.Generator, numpy.RandomState) if numpy else ()),
        *([torch.Generator] if torch else ()),
    )
    return issubclass(type(value), kinds) and not isinstance(value, random.SystemRandom)


def kind_of(source: Any) -> str:
    """A state fits only a generator of the same kind."""
    if hasattr(source, "getstate"):
        return "random.Random"
    if hasattr(source, "manual_seed"):
        return f"torch.Generator {source.device.type}"
    return f"numpy {'RandomState' if hasattr(source, 'get_state') else 'Generator'} {read(source)['bit_generator']}"


def read(source: Any) -> Any:
    if hasattr(source, "getstate"):
        return source.getstate()
    if hasattr(source, "manual_seed"):
        return source.get_state()
    return source.get_state(legacy=False) if hasattr(source, "get_state") else source.bit_generator.state


def write(source: Any, state: Any) -> None:
    if hasattr(source, "setstate"):
        source.setstate(state)
    elif not hasattr(source, "set_state"):
        source.bit_generator.state = state
    # On a GPU, even writing the present state has cuDNN seed its dropout anew.
    elif not (hasattr(source, "manual_seed") and source.get_state().equal(state)):
        source.set_state(state)


def seed(source: Any, number: int) -> None:
    if hasattr(source, "getstate"):
        source.seed(number)
    elif hasattr(source, "manual_seed"):
        source.manual_seed(number)
    else:
        make = getattr(sys.modules["numpy.random"], read(source)["bit_generator"], None) or type(source.bit_generator)
        write(source, make(number).state)


def listed(state: Any) -> Any:
    """A state as values that can be compared and printed."""
    if isinstance(state, dict):
        return {name: listed(part) for name, part in state.items()}
    if isinstance(state, tuple):
        return list(map(listed, state))
    return state.tolist() if hasattr(state, "tolist") else state


# All of a rank


def of_the_process() -> dict[str, Any]:
    """The global generators of the libraries that are in use."""
    found: dict[str, Any] = {"python": random}
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = numpy.random
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.default_generator
    if torch and torch.cuda.is_initialized():
        # The current GPU has no number here, since a rank may have another on its next node.
        gpus = list(torch.cuda.default_generators)
        found["cuda"] = gpus.pop(torch.cuda.current_device())
        found.update((f"cuda {at}", one) for at, one in enumerate(gpus, 1))
    return found


def take(loader: object = None, given: Mapping[str, Any] | None = None) -> Snapshot:
    """The states of the process's generators, of those `given`, and of `loader` with its samplers' seeds and epochs."""
    snapshot = {name: read(source) for name, source in _sources(loader, given).items()}
    snapshot.update((name, getattr(part, field)) for name, part, field in _numbers(loader))
    return {**snapshot, MADE: dict(start.running().asked)}


def put(snapshot: Snapshot, loader: object = None, given: Mapping[str, Any] | None = None) -> None:
    _bring_in(snapshot)
    start.running().asked = dict(snapshot.get(MADE, start.running().asked))
    for name, source in _sources(loader, given).items():
        if name in snapshot:
            write(source, snapshot[name])
    for name, part, field in _numbers(loader):
        if name in snapshot:
            setattr(part, field, snapshot[name])


def differences(one: Snapshot, other: Snapshot) -> set[str]:
    # Formats 1 and 2 kept NumPy's state in another shape.
    alike = (name for name in one.keys() & other.keys() if type(one[name]) is type(other[name]))
    return {name for name in alike if listed(one[name]) != listed(other[name])}


def _bring_in(snapshot: Snapshot) -> None:
    """Load what an earlier process had in use. This one may come to it only later, too late for its state."""
    for name in {"numpy", "torch"} & snapshot.keys():
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    # PyTorch holds a seed back until CUDA starts, and it would then replace the state.
    if "cuda" in snapshot and (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        torch.cuda.init()


def _sources(loader: object, given: Mapping[str, Any] | None) -> dict[str, Any]:
    found = {**of_the_process(), **(given or {})}
    for name, fields, _ in _parts(loader):
        found.update((f"{name}.{field}", value) for field, value in fields.items() if is_generator(value))
    return found


def _parts(part: object, name: str = "loader", depth: int = 0) -> Iterator[tuple[str, dict[str, Any], object]]:
    fields = getattr(part, "__dict__", {})
    yield name, fields, part
    for field in _PARTS:
        if depth < 4 and fields.get(field) is not None:
            yield from _parts(fields[field], f"{name}.{field}", depth + 1)


def _numbers(loader: object) -> Iterator[tuple[str, object, str]]:
    for name, fields, part in _parts(loader):
        for field in ("seed", "epoch"):
            if isinstance(fields.get(field), int):
                yield f"{name}.{field}", part, field
