"""The order that a loader's samplers and data sets keep in themselves: counters, shuffled lists, generators."""

from __future__ import annotations

import collections
import pickle
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from bridge_client._patches import is_ours
from bridge_client._state import code, digests, generators, reach
from bridge_client._state.attributes import Attributes
from bridge_client._state.names import extends_lightning, is_lightnings
from bridge_client._state.pickling import UNPICKLABLE, TooLarge, dumps, loads

# By part and attribute: how the value is stored, and the stored value.
Saved = dict[str, dict[str, tuple[str, bytes]]]

_MAX_BYTES = 8 << 20
_MAX_PARTS = 256
_MAX_LISTED = 32
_STOCK = ("torch.", "torchdata.")
# In place of a part's name: the generators that are in the loader's reach.
_GENERATORS = "generators"
# Numbers that mean something only in this process.
_HANDLE = re.compile(r"(^|_)(fd|fds|pid|handle|fileno|descriptor)(_|$)")


def is_stateful(part: object) -> bool:
    return hasattr(type(part), "state_dict") and hasattr(type(part), "load_state_dict")


def _is_stock(part: object) -> bool:
    return type(part).__module__.startswith(_STOCK) or is_lightnings(type(part).__module__)


def parts(loader: object) -> Iterator[tuple[str, Any]]:
    """The loader and what it draws on, each with a name that is the same in every process."""
    found, seen = [("loader", loader)], {id(loader)}
    for name, part in found:
        yield name, part
        for field, value in getattr(part, "__dict__", {}).items():
            # A loader's workers are in `_iterator`.
            if type(value) in digests.SCALARS or field == "_iterator":
                continue
            listed = type(value) in (list, tuple) and len(value) <= _MAX_LISTED
            for at, inner in enumerate(value) if listed else [("", value)]:
                if id(inner) not in seen and len(found) < _MAX_PARTS and _belongs(inner, part):
                    seen.add(id(inner))
                    found.append((f"{name}.{field}{at}", inner))


def _belongs(inner: object, outer: object) -> bool:
    kind = type(inner)
    if _is_a_transform(inner):
        return True
    if (
        kind in digests.SCALARS
        or isinstance(inner, (type, torch.Tensor, torch.nn.Module))
        or not hasattr(inner, "__dict__")
    ):
        return False
    if isinstance(inner, (Dataset, Sampler, DataLoader)):
        return True
    if extends_lightning(kind) or kind.__module__ == "builtins":
        return False
    # The stages of a library's pipeline, but not the tables and clients of other libraries that it holds.
    package = kind.__module__.partition(".")[0]
    kindred = not _is_stock(inner) and package == type(outer).__module__.partition(".")[0]
    return kindred or code.is_own(kind) or (_is_stock(outer) and hasattr(kind, "__iter__") and not _is_table(inner))


def _is_a_transform(value: object) -> bool:
    """Or a collator: an object that is called."""
    is_an_object = hasattr(value, "__dict__") and type(value).__module__ not in ("builtins", "functools")
    return (
        callable(value)
        and is_an_object
        and not (isinstance(value, type) or is_ours(value) or extends_lightning(type(value)))
    )


def _is_table(part: object) -> bool:
    return _is_stock(part) or hasattr(type(part), "__getitem__")


def own_order(loader: object) -> list[str]:
    """The classes, other than PyTorch's, that decide in which order the loader reads."""
    if not isinstance(loader, DataLoader):
        return [] if type(loader) in (list, tuple, range) else [type(loader).__name__]
    deciding = [part for _, part in parts(loader) if hasattr(type(part), "__iter__")]
    found = [part for part in deciding if isinstance(part, IterableDataset) or not hasattr(type(part), "__getitem__")]
    return [type(part).__name__ for part in found if not _is_stock_order(part)]


def _is_stock_order(part: object) -> bool:
    home = getattr(type(part).__iter__, "__module__", "")  # type: ignore[attr-defined]
    return home.startswith((*_STOCK, "accelerate.")) or is_lightnings(home)


class _Part:
    def __init__(self, owner: object, most: int) -> None:
        self._attributes, self._most = Attributes(owner, frozenset({"_iterator"})), most
        lists = {name: value for name, value in vars(owner).items() if type(value) is list}
        # The items may be batches or paths, so of a shuffle only the order is kept, at four bytes each.
        self._lists = {
            name: list(items)
            for name, items in lists.items()
            if 1 < len(items) <= most // 4 and type(items[0]) is not int
        }
        self._lengths = repr(sorted((name, len(items)) for name, items in lists.items())).encode()
        self._given_up = False
        # By name, the ids of handles that the process which takes this up will have made by then.
        self._made_again: dict[str, int] = {}

    def take(self) -> dict[str, tuple[str, bytes]]:
        """All that has changed; or beside a handle, only lists: a flag for "opened" must not come without the file."""
        if self._given_up:
            return {}
        stored, is_whole = {}, True
        for name, value in self._attributes.changed().items():
            try:
                if not (is_ours(value) or self._made_again.get(name) == id(value)):
                    stored[name] = self._stored(name, value)
            except TooLarge:
                # Most often a cache. Where it does decide the order, the check of the next batch shows it.
                self._given_up = True
                return {}
            except UNPICKLABLE:
                is_whole = False
        if is_whole:
            return {**stored, "": ("lengths", self._lengths)}
        fields = vars(self._attributes.owner)
        lists = {name: one for name, one in stored.items() if isinstance(fields.get(name), (list, collections.deque))}
        return {**lists, "": ("lists", self._lengths)} if lists else {}

    def will_be_made_again(self) -> None:
        for name, value in self._attributes.changed().items():
            try:
                self._stored(name, value)
            except UNPICKLABLE:
                self._made_again[name] = id(value)

    def _stored(self, name: str, value: Any) -> tuple[str, bytes]:
        way = "in place" if self._attributes.is_the_first(name) else "anew"
        if generators.is_generator(value):
            return "new generator", dumps(value, self._most)
        if type(value) is list and len(value) == len(self._lists.get(name, ())) > 0:
            places = {id(item): at for at, item in enumerate(self._lists[name])}
            first = [places.get(id(item)) for item in value]
            # Inner lists may have been shuffled too.
            if None not in first and not isinstance(value[0], list):
                return f"shuffled {way}", dumps(first, self._most)
        if _is_a_transform(value):
            return "transform", dumps(value, self._most)
        if _HANDLE.search(name) or not digests.is_plain(value):
            raise TypeError(name)
        return way, dumps(value, self._most)

    def put(self, saved: dict[str, tuple[str, bytes]]) -> None:
        fields = vars(self._attributes.owner)
        # An order of the data as it was would leave out what has been added since.
        resized = saved.get("", ("", self._lengths))[1] != self._lengths
        present = self.take()
        for name, (way, stored) in saved.items():
            has_a_generator = generators.is_generator(fields.get(name))
            # A running iterator may hold the present object, so one that is right stays.
            if not name or present.get(name) == (way, stored) or (way == "new generator" and has_a_generator):
                continue
            if way == "generator":
                # Formats 1 and 2.
                if has_a_generator:
                    generators.write(fields[name], loads(stored))
            elif way == "transform":
                # One that a hook has just made, a callback may hold.
                self._attributes.put(name, loads(stored), name in present)
            elif not resized:
                value = [self._lists[name][at] for at in loads(stored)] if way.startswith("shuffled") else loads(stored)
                self._attributes.put(name, value, way.endswith("in place"))
        if saved.get("", ("",))[0] == "lengths":
            self._rewind(present.keys() - saved.keys())

    def _rewind(self, names: set[str]) -> None:
        """Numbers that had not changed yet, and that a hook or a batch which was loaded in vain has moved."""
        owner, at_first = self._attributes.owner, self._attributes.first_scalars
        for name in (name for name in names if type(vars(owner)[name]) in (int, float)):
            if name in at_first:
                vars(owner)[name] = at_first[name]
            elif hasattr(type(owner), name):
                del vars(owner)[name]


class Order:
    """Only what has changed since a part was first seen is kept, up to `most` bytes each; the rest is built again."""

    def __init__(self, most: int = _MAX_BYTES, is_in_a_worker: bool = False) -> None:
        self._is_in_a_worker = is_in_a_worker
        self._parts: dict[int, _Part] = {}
        self._most = most

    def watch(self, loaders: list[Any]) -> list[dict[str, Any]]:
        """Begin with the parts that are new, and forget those of replaced loaders. Gives the attributes of all."""
        earlier, self._parts = self._parts, {}
        found = [part for loader in loaders for _, part in self._own_parts(loader, False)]
        for part in found:
            self._parts[id(part)] = earlier.get(id(part)) or self._part(part)
        return list(map(vars, found))

    def first_batch_is_made(self) -> None:
        """A process that takes this state up makes one first, and with it any handle."""
        for part in self._parts.values():
            part.will_be_made_again()

    def take(self, loader: object, stateful: bool = False) -> Saved:
        """`stateful` says that the loader restores those of its parts that have a `state_dict`."""
        owned = reach.owned_generators(reach.walk(loader)).items()
        states = {name: ("", pickle.dumps(generators.read(one))) for name, one in owned}
        return {**self.take_attributes(loader, stateful), _GENERATORS: states}

    def take_attributes(self, loader: object, stateful: bool = False) -> Saved:
        return {name: taken for name, part in self._own_parts(loader, stateful) if (taken := self._part(part).take())}

    def put(self, saved: Saved, loader: object, stateful: bool = False) -> None:
        self.put_attributes(saved, loader, stateful)
        if states := saved.get(_GENERATORS):
            for name, one in reach.owned_generators(reach.walk(loader)).items():
                if name in states:
                    generators.write(one, loads(states[name][1]))

    def put_attributes(self, saved: Saved, loader: object, stateful: bool = False) -> None:
        for name, part in self._own_parts(loader, stateful):
            if name in saved:
                self._part(part).put(saved[name])

    def _part(self, part: object) -> _Part:
        if id(part) not in self._parts:
            self._parts[id(part)] = _Part(part, self._most)
        return self._parts[id(part)]

    def _own_parts(self, loader: object, stateful: bool) -> list[tuple[str, Any]]:
        found = [(name, part) for name, part in parts(loader) if hasattr(part, "__dict__") and not _is_stock(part)]
        if self._is_in_a_worker:
            # No hook reaches them there, and some note each call's parameters.
            found = [(name, part) for name, part in found if code.is_own(type(part)) or not _is_a_transform(part)]
        restored = tuple(f"{name}." for name, part in found if stateful and is_stateful(part))
        return [(name, part) for name, part in found if not f"{name}.".startswith(restored)]
