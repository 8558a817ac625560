"""Parameters of a callback's copy of a layer that have come to share their memory with the model's.

Lightning's pruning leaves its lottery tickets so where both are on one device, and training then changes both.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from bridge_client._state.held import address

PART = "the memory that callbacks share with the model"
_MAX_DEPTH, _MAX_ITEMS = 3, 4096


def take(model: Any, callbacks: Iterable[Any]) -> dict[str, str] | None:
    """By each such parameter's place, the name of the model's."""
    if not (copies := _copies(model, callbacks)):
        return None
    names = {(address(one), one.shape): name for name, one in model.named_parameters() if address(one)}
    keys = {place: (address(one), one.shape) for place, one in copies.items() if address(one)}
    return {place: names[key] for place, key in keys.items() if key in names} or None


def put(model: Any, callbacks: Iterable[Any], saved: dict[str, str]) -> None:
    copies, own = _copies(model, callbacks), dict(model.named_parameters())
    for place in copies.keys() & saved.keys():
        copies[place].data = own[saved[place]].data


def _copies(model: Any, callbacks: Iterable[Any]) -> dict[str, Any]:
    layers = [found for one in callbacks for found in _layers(getattr(one, "__dict__", {}), type(one).__name__)]
    own = {*map(id, model.parameters())} if layers else set()
    found = ((f"{place}.{name}", one) for place, layer in layers for name, one in layer.named_parameters())
    return {place: one for place, one in found if id(one) not in own}


def _layers(value: Any, place: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if issubclass(type(value), torch.nn.Module):
        yield place, value
    elif type(value) in (dict, list, tuple) and depth < _MAX_DEPTH:
        # A key may be an object's id, which the next process does not share.
        items = value.items() if type(value) is dict else zip(itertools.repeat(None), value)
        for at, (key, one) in enumerate(itertools.islice(items, _MAX_ITEMS)):
            yield from _layers(one, f"{place}.{key if type(key) is str else at}", depth + 1)
