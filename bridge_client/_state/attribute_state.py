"""What training changes outside any `state_dict`: attributes of the model, its layers and its callbacks.

Only what has changed since the first hook is kept, as the script builds the rest again.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Callable, NamedTuple

import torch

from bridge_client._state import digests, generators
from bridge_client._state.attributes import Attributes, Copies, copy_of, is_data, is_the_users, leaves, put_tensor
from bridge_client._state.layers import Layers
from bridge_client._state.pickling import loads
from bridge_client._state.transient import is_a_signals_flag, is_transient

OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
_SAMPLED, _LOOKED_AT = 4096, 128


class Owner(NamedTuple):
    """An object whose attributes are watched."""

    value: Any
    skipped: frozenset[str] = frozenset()
    # It saves what it needs by itself, or has no bearing on training. So only its results are kept, as the fit ends.
    is_trusted: bool = False


def numbered(owners: Iterable[Owner]) -> dict[str, Owner]:
    """Labels for callbacks, which have no names."""
    counts, found = Counter[str](), {}
    for owner in owners:
        name = type(owner.value).__name__
        counts[name] += 1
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
        self.layers = Layers(model)
        self._clock = time.monotonic()
        self._owners: dict[str, Attributes] = {}
        self._trusted: set[str] = set()
        self._known = {
            *map(id, (*saved, *model.modules(), *model.parameters(), *(one.value for one in owners.values())))
        }
        # FSDP1 lists in an attribute the one tensor of which its layers' parameters are views.
        self._known.update(id(one._flat_param) for one in model.modules() if hasattr(type(one), "_flat_param"))
        self._seen = {*self._known}
        self._of_the_signal: set[tuple[str, str]] = set()
        # By label, the attributes as the script's signal handler first found them.
        self._before_the_signal: dict[str, dict[str, Any]] = {}
        for label, owner in owners.items():
            self._add(label, owner)
        self._first = {place: (id(one), _signature(one)) for place, one in self._objects().items()}

    def capture(self, final: bool) -> dict[str, Any]:
        labels = [label for label in self._owners if final or label not in self._trusted]
        # A finished fit's values are only read, so there a copy of an alias is as good.
        live = set() if final else self._live_memory()
        copies = {
            label: self._copies(label, lambda value: is_data(value) and not _aliases(value, live)) for label in labels
        }
        return {
            "attributes": {label: kept for label, kept in copies.items() if kept},
            "states": self._states(set(labels)),
            "clock": self._clock,
            "hooks": self.layers.added_hooks(),
            "eval": self.layers.in_eval_mode(),
        }

    def restore(self, kept: dict[str, Any], goes_on: bool) -> list[str]:
        """Returns those that are not as they were. Where training `goes_on`, the hooks for its start have run."""
        states = kept.get("states", {})
        restored = {place for place, copy in states.items() if copy and self._put(*place, *loads(copy))}
        lost = [
            f"{name} of {label}" for label, name in states if label in self._owners and (label, name) not in restored
        ]
        if lacks_hooks := goes_on and kept.get("hooks", 0) > self.layers.added_hooks():
            lost.append("the hooks that training had added to the model")
        self.layers.put_in_eval_mode(kept.get("eval", []) if goes_on else [])
        live = self._live_memory()
        for label, owner in self._owners.items():
            copies, remade = kept["attributes"].get(label, {}), owner.changed() if goes_on else {}
            # A file that was opened again is as good as it was, and so is a new alias of the weights.
            as_good = {
                name for name, one in remade.items() if _aliases(one, live) or not (is_data(one) or is_the_users(one))
            }
            missing = [name for name in copies.keys() - as_good if not copies[name] and (label, name) not in restored]
            lost += [f"{name} of {label}" for name in sorted(missing) if (label, name) not in states]
            values = {name: (loads(copy[1]), copy[0]) for name, copy in copies.items() if copy}
            if "clock" in kept and label not in self._trusted and not self._is_a_librarys_layer(label):
                # The hooks have set these, and training had since put them back to what they were at first.
                back = (remade.keys() - copies.keys()) & owner.first_scalars.keys()
                values.update((name, (owner.first_scalars[name], False)) for name in back)
            for name, (value, in_place) in values.items():
                # A flag may say that what is missing has been made. Format 2 did not know when a signal had come.
                is_held_back = (isinstance(value, bool) and (missing or lacks_hooks)) or (
                    "clock" not in kept and is_a_signals_flag(name, value)
                )
                if not (goes_on and (is_held_back or is_transient(name, value, kept.get("clock", 0)))):
                    owner.put(name, value, in_place)
        return lost

    def largest(self, kept: dict[str, Any]) -> str:
        """The attribute that takes most room in a capture."""
        plain = {
            (label, name): one and one[1]
            for label, copies in kept["attributes"].items()
            for name, one in copies.items()
        }
        sizes = {place: len(copy or b"") for place, copy in (*plain.items(), *kept["states"].items())}
        label, name = max(sizes, key=sizes.__getitem__, default=("the model", "the layers"))
        return f"{name} of {label}"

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
        self._before_the_signal = self._before_the_signal or before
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
            is_a_helper = is_the_users(value) and not (hasattr(type(value), "__len__") or isinstance(value, Iterable))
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

    def _live_memory(self) -> set[int]:
        """That of the model, and of the other models that are watched."""
        modules = (self._model, *(one for one in self._objects().values() if isinstance(one, torch.nn.Module)))
        return {_memory(tensor) for one in modules for tensor in _saved_tensors(one)} - {0}

    def _copies(self, label: str, is_copied: Callable[[Any], bool]) -> Copies:
        attributes, before = self._owners[label], self._before_the_signal.get(label)
        copies, now = attributes.copies(self._most, is_copied), vars(attributes.owner)
        for name in list(copies):
            follows_the_signal = (
                before is not None and is_a_signals_flag(name, now.get(name)) and before.get(name) is not now[name]
            )
            # A model of the Hub has private attributes, which are that library's business.
            if (
                (label, name) in self._of_the_signal
                or follows_the_signal
                or (hasattr(attributes.owner, "save_pretrained") and name.startswith("_"))
            ):
                del copies[name]
        is_a_cache = self._is_a_librarys_layer(label) and any(
            name.startswith("_") or not copies[name] for name in copies
        )
        # All of it or none: a length must not come back without the table that it measures.
        return {} if is_a_cache else copies

    def _is_a_librarys_layer(self, label: str) -> bool:
        owner = self._owners[label].owner
        return isinstance(owner, torch.nn.Module) and owner is not self._model and not is_the_users(owner)

    def _states(self, labels: set[str]) -> dict[tuple[str, str], bytes | None]:
        """Of the objects that have changed in place. None for one that cannot be copied."""
        found: dict[tuple[str, str], bytes | None] = {}
        for (label, name), one in self._objects().items():
            # A list that is new, or has other items, is among the plain attributes.
            is_plain = _tensors(one) and name in self._owners[label].changed() and is_data(one)
            if label not in labels or is_plain or self._first.get((label, name)) == (id(one), _signature(one)):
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


def _saved_tensors(module: Any) -> Iterator[Any]:
    yield from module.parameters()
    for layer in module.modules():
        buffers = layer.named_buffers(recurse=False)
        yield from (one for name, one in buffers if name not in layer._non_persistent_buffers_set)


def _memory(tensor: Any) -> int:
    """Where its storage begins; 0 for one that has none of its own, as a sparse, lazy or sharded one."""
    with contextlib.suppress(RuntimeError, ValueError):
        return int(tensor.untyped_storage().data_ptr())
    return 0


def _aliases(value: Any, live: set[int]) -> bool:
    """Whether it holds tensors that change with a model, as those of a `state_dict()` do. A copy would not."""
    return bool(live) and any(isinstance(one, torch.Tensor) and _memory(one) in live for one in leaves(value))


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
