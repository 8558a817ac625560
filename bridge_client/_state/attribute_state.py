"""What training changes outside any `state_dict`: attributes of the model, its layers and its callbacks.

Only what has changed since the first hook is kept, as the script builds the rest again.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from bridge_client._state import code, digests, generators, names
from bridge_client._state.attributes import Attributes, Copies, copy_of, is_data, put_tensor
from bridge_client._state.pickling import loads

OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
# A flag of this name tells of the signal that ended the attempt before.
_OF_A_SIGNAL = re.compile(
    r"(?<!as)sig(?!moid)|preempt|interrupt|terminat|requeue|stop(?!_?grad)|exit|kill|requested|received|warned", re.I
)
_OF_A_CLOCK = re.compile(r"time|^_*t\d?$|tic$|start|began|elapsed|seconds")
_SAMPLED, _LOOKED_AT = 4096, 128


class Owner(NamedTuple):
    """An object whose attributes are watched."""

    value: Any
    skipped: frozenset[str] = frozenset()
    # It saves what it needs by itself, or has no bearing on training. So it only gets its plain data back.
    is_trusted: bool = False


def numbered(owners: Iterable[Owner]) -> dict[str, Owner]:
    """Labels for callbacks, which have no names."""
    counts, found = Counter[str](), {}
    for owner in owners:
        counts[name := type(owner.value).__name__] += 1
        found[f"{name} {counts[name]}"] = owner
    return found


def layers(label: str, model: Any) -> dict[str, Owner]:
    return {f"{label}'s {name}": Owner(layer, OF_ANY_MODULE) for name, layer in model.named_modules() if name}


class AttributeState:
    """Made before the first hook runs. `saved` are objects that the framework saves. A copy has `most` bytes."""

    def __init__(
        self, model: Any, owners: Mapping[str, Owner], saved: Iterable[Any], most: int, is_sharded: bool
    ) -> None:
        self._model, self._most, self._is_sharded = model, most, is_sharded
        self._owners: dict[str, Attributes] = {}
        self._trusted: set[str] = set()
        self._known = {
            *map(id, (*saved, *model.modules(), *model.parameters(), *(one.value for one in owners.values())))
        }
        self._seen = {*self._known}
        self._of_the_signal: set[tuple[str, str]] = set()
        for label, owner in owners.items():
            self._add(label, owner)
        self._first = {place: (id(one), _signature(one)) for place, one in self._objects().items()}

    def capture(self) -> dict[str, Any]:
        return {"attributes": self._attributes(), "states": self._states()}

    def restore(self, kept: dict[str, Any], goes_on: bool) -> list[str]:
        """Returns those that are not as they were. Where training `goes_on`, the hooks for its start have run."""
        states = kept.get("states", {})
        restored = {place for place, copy in states.items() if copy and self._put(*place, *loads(copy))}
        lost = [(label, name) for label, name in states if label in self._owners and (label, name) not in restored]
        for label, copies in kept["attributes"].items():
            if (owner := self._owners.get(label)) is None:
                continue
            # A file that was opened again is as good as it was.
            remade = owner.changed() if goes_on else {}
            missing = [name for name, copy in copies.items() if copy is None and (label, name) not in restored]
            lost += [(label, name) for name in missing if name not in remade and (label, name) not in states]
            # A flag may say that the missing one has been made.
            is_whole = all(name in remade for name in missing)
            for name, copy in copies.items():
                if copy is None:
                    continue
                value = loads(copy[1])
                if not (goes_on and _is_of_the_attempt(name, value)) and (is_whole or not isinstance(value, bool)):
                    owner.put(name, value, in_place=copy[0])
        return [f"{name} of {label}" for label, name in lost if not (goes_on and label in self._trusted)]

    def lacking(self, kept: dict[str, Any]) -> list[Any]:
        """The owners that had made something of which no copy was kept, such as an open file."""
        return [
            self._owners[label].owner
            for label, copies in kept["attributes"].items()
            if label in self._owners
            for name, copy in copies.items()
            if copy is None and not kept.get("states", {}).get((label, name))
            if vars(self._owners[label].owner).get(name) is None
        ]

    @contextlib.contextmanager
    def around_a_handler(self) -> Iterator[None]:
        """What the script's signal handler sets would end the next attempt too, whatever its name."""
        before = {label: dict(vars(one.owner)) for label, one in self._owners.items()}
        try:
            yield
        finally:
            for label, fields in before.items():
                now = vars(self._owners[label].owner)
                self._of_the_signal.update((label, name) for name in now if now[name] is not fields.get(name))

    def _add(self, label: str, owner: Owner) -> None:
        self._owners[label] = attributes = Attributes(owner.value, owner.skipped)
        if owner.is_trusted:
            return self._trusted.add(label)
        for name, value in attributes.fields().items():
            # Such as a running average, a meter or a loss with a schedule. A data set may cache all its samples.
            is_a_helper = _is_the_users(value) and not (hasattr(type(value), "__len__") or isinstance(value, Iterable))
            if is_a_helper and id(value) not in self._seen:
                self._seen.add(id(value))
                self._add(f"{name} of {label}", Owner(value, OF_ANY_MODULE))

    def _objects(self) -> dict[tuple[str, str], Any]:
        return {
            (label, name): value
            for label, one in self._owners.items()
            for name, value in one.fields().items()
            if _has_a_state(value) and (label not in self._trusted or _tensors(value))
            if not self._known.issuperset(map(id, _tensors(value) or [value]))
        }

    def _attributes(self) -> dict[str, Copies]:
        found = {}
        for label, owner in self._owners.items():
            copies = owner.copies(self._most).items()
            if kept := {name: copy for name, copy in copies if self._counts(label, name, copy is not None)}:
                found[label] = kept
        return found

    def _counts(self, label: str, name: str, has_a_copy: bool) -> bool:
        """A library's model has private attributes, and its layers have caches, which are that library's business."""
        owner = self._owners[label].owner
        if (label, name) in self._of_the_signal:
            return False
        if isinstance(owner, torch.nn.Module) and owner is not self._model and not _is_the_users(owner):
            return has_a_copy and not name.startswith("_")
        return not (hasattr(owner, "save_pretrained") and name.startswith("_"))

    def _states(self) -> dict[tuple[str, str], bytes | None]:
        """Of the objects that have changed in place. None for one that cannot be copied."""
        found: dict[tuple[str, str], bytes | None] = {}
        for (label, name), one in self._objects().items():
            # A list that is new, or has other items, is among the plain attributes.
            is_plain = _tensors(one) and name in self._owners[label].changed() and is_data(one)
            if is_plain or self._first.get((label, name)) == (id(one), _signature(one)):
                continue
            # A sharded module's `state_dict()` is an exchange between ranks.
            if isinstance(one, torch.nn.Module) and self._is_sharded:
                found[label, name] = None
            else:
                # No hook makes a new one again for a fit that had finished.
                whole = None if (label, name) in self._first else copy_of((True, one), self._most)
                found[label, name] = whole or copy_of((False, _state_of(one)), self._most)
        return found

    def _put(self, label: str, name: str, is_whole: bool, copy: Any) -> bool:
        """`copy` is the whole object, or else its state."""
        if label not in self._owners:
            return False
        fields = vars(self._owners[label].owner)
        present: Any = fields.get(name)
        if not _has_a_state(present):
            fields.update({name: copy} if is_whole else {})
            return is_whole
        saved = _state_of(copy) if is_whole else copy
        if tensors := _tensors(present):
            for tensor, one in zip(tensors, saved):
                put_tensor(tensor, one)
            return len(tensors) == len(saved)
        if generators.is_generator(present):
            generators.write(present, saved)
        else:
            present.load_state_dict(saved)
        return True


def _is_of_the_attempt(name: str, value: Any) -> bool:
    """Whether it is a signal's flag or a clock's reading, which would end the next attempt too."""
    if isinstance(value, bool):
        return bool(_OF_A_SIGNAL.search(name))
    is_named_so = _OF_A_CLOCK.search(re.sub("sentiment|timestep", "", name))
    return bool(is_named_so) and (isinstance(value, float) or names.is_time(value))


def _is_the_users(value: object) -> bool:
    return hasattr(value, "__dict__") and code.is_own(type(value))


def _tensors(value: Any) -> list[Any]:
    """A parameter, or the tensors in a list or dict. Training changes those in place."""
    if type(value) not in (list, tuple, dict, OrderedDict):
        return [value] if issubclass(type(value), torch.nn.Parameter) else []
    items = value.values() if isinstance(value, dict) else value
    has_some = any(isinstance(one, torch.Tensor) for one in itertools.islice(items, _LOOKED_AT))
    return [one for one in items if isinstance(one, torch.Tensor)] if has_some else []


def _has_a_state(value: object) -> bool:
    kinds = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
    return issubclass(type(value), kinds) or generators.is_generator(value) or bool(_tensors(value))


def _state_of(one: Any) -> Any:
    if tensors := _tensors(one):
        return [tensor.detach() for tensor in tensors]
    return generators.read(one) if generators.is_generator(one) else one.state_dict()


def _signature(one: Any) -> Any:
    """A teacher is large and stays as it is. A generator or an optimizer always counts as changed."""
    is_module = isinstance(one, torch.nn.Module)
    if not (is_module or _tensors(one)):
        return object()
    tensors = [*one.parameters(), *one.buffers()] if is_module else _tensors(one)
    ready = [digests.local_part(tensor) for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
    # Of a plain tensor, such as a memory bank, training may change only a few numbers.
    return list(map(digests.sample if is_module else digests.of_array, ready[:: len(ready) // _SAMPLED + 1]))
