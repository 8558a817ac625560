"""Layers that training adds, swaps, prunes or resizes, and parameters that it hands to an optimizer.

A script builds its model as it was at the start, and a checkpoint cannot be loaded into that. So what has changed is
pickled, with no numbers: old layers and tensors by name, new tensors by shape.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import io
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from bridge_client._protocol.fingerprints import digest
from bridge_client._state import digests
from bridge_client._state.attributes import is_the_users
from bridge_client._state.pickling import Bounded, Pickler, Unpickler

# What `changes` gives.
Changes = dict[str, Any]
_TABLES = [name for name, value in vars(torch.nn.Module()).items() if isinstance(value, (dict, set))]
_MAX_BYTES = 64 << 20


class Architecture:
    """Made at a moment that the script reaches again by itself. `made` are its optimizers' first parameters."""

    def __init__(self, model: Any, made: list[tuple[type, list[list[Any]]]], schedulers: list[Any]) -> None:
        self._model, self._made = model, made
        # A scheduler may have a function for each group, which its state leaves out.
        fields = (one for scheduler in schedulers for one in getattr(scheduler, "__dict__", {}).values())
        self._schedules = [one for one in fields if type(one) is list and one and all(map(callable, one))]
        layers = dict(model.named_modules())
        # These two change by themselves, and take up their own state.
        own_ways = (one for one in layers.values() if _is_lazy(one) or digests.is_from("torchmetrics", one))
        self._passed_over = {id(inner) for one in own_ways for inner in one.modules()}
        self._layers = {path: _Layer(one) for path, one in layers.items() if id(one) not in self._passed_over}
        self._old: dict[Any, Any] = {("layer", path): one for path, one in layers.items()}
        self._old.update((("parameter", name), one) for name, one in model.named_parameters())
        held = (one for _, groups in made for group in groups for one in group)
        known = {*map(id, self._old.values())}
        self._old.update((("held", at), one) for at, one in enumerate(held) if id(one) not in known)
        self._old.update(((path, *place), hook) for path, one in self._layers.items() for place, hook in one.hooks())
        self._old.update((("schedule", at), one) for at, one in enumerate(itertools.chain(*self._schedules)))
        self._keys = {id(one): key for key, one in self._old.items()}

    def changed_layers(self) -> list[str]:
        return [path for path, one in self._layers.items() if one.has_changed()]

    def changes(self, optimizers: list[Any]) -> Changes:
        """Empty where there are none. Under "problem" is what cannot be made again."""
        found: Changes = {}
        if changed := self.changed_layers():
            found.update(layout=self._layout(), next_hook=RemovableHandle.next_id)
            try:
                found["layers"] = self._pickled({path: self._layers[path].now(self._can_pickle) for path in changed})
            except Exception as error:
                layer = f"the model's {changed[0]}" if changed[0] else "the model"
                found["problem"] = f"training has changed the layers of {layer}, and they cannot be copied ({error})"
        if _ids(now := groups_of(optimizers)) != _ids(self._made):
            found["groups"] = keys = self._group_keys(now)
            if any(None in group for _, groups in keys for group in groups):
                found["problem"] = "training has given the optimizer a parameter that is not in the model"
            elif self._can_pickle(self._schedules):
                found["schedules"] = self._pickled(self._schedules)
            else:
                found["problem"] = "training has given a scheduler a function that cannot be copied"
        return found

    def put_layers(self, changes: Changes) -> bool:
        """Returns whether anything has changed, as `put_groups` does."""
        is_rebuilt = not self._has_layers(changes) and ("layers" in changes or "layout" not in changes)
        if is_rebuilt:
            layers = self._unpickled(changes["layers"]) if "layers" in changes else {}
            for path, layer in self._layers.items():
                if path in layers or layer.has_changed():
                    layer.become(*layers.get(path, layer.first))
            # A hook that is added later must not get the number of one of these.
            RemovableHandle.next_id = max(RemovableHandle.next_id, changes.get("next_hook", 0))
        return is_rebuilt

    def put_groups(self, changes: Changes, optimizers: list[Any]) -> bool:
        schedules = self._unpickled(changes["schedules"]) if "schedules" in changes else []
        for present, saved in zip(self._schedules, schedules):
            present[:] = present if len(present) == len(saved) else saved
        if self._has_groups(changes, optimizers):
            return False
        known = {**self._old, **self._new()}
        for optimizer, (_, groups) in zip(optimizers, changes["groups"]):
            if all(key in known for group in groups for key in group):
                del optimizer.param_groups[len(groups) :]
                optimizer.param_groups += [dict(optimizer.defaults) for _ in groups[len(optimizer.param_groups) :]]
                for group, keys in zip(optimizer.param_groups, groups):
                    group["params"] = [known[key] for key in keys]
        return True

    def pickled_optimizers(self, setup: object, optimizers: list[Any]) -> bytes:
        """Without their state. They are read once the layers are there."""
        states = {id(one.state): ("state", at) for at, one in enumerate(optimizers)}
        return self._pickled(setup, {**{id(one): key for key, one in self._new().items()}, **states})

    def unpickled_optimizers(self, pickled: bytes) -> Any:
        return self._unpickled(pickled, self._new())

    def is_as(self, changes: Changes, optimizers: list[Any]) -> bool:
        return ("layout" not in changes or self._has_layers(changes)) and self._has_groups(changes, optimizers)

    def _has_layers(self, changes: Changes) -> bool:
        return bool(changes["layout"] == self._layout()) if "layout" in changes else not self.changed_layers()

    def _has_groups(self, changes: Changes, optimizers: list[Any]) -> bool:
        return "groups" not in changes or changes["groups"] == self._group_keys(groups_of(optimizers))

    def _group_keys(self, optimizers: list[tuple[type, list[list[Any]]]]) -> list[tuple[str, list[list[Any]]]]:
        keys = {**{id(one): key for key, one in self._new().items()}, **self._keys}
        return [(kind.__name__, [[keys.get(id(x)) for x in group] for group in groups]) for kind, groups in optimizers]

    def _new(self) -> dict[Any, Any]:
        return {("new", name): one for name, one in self._model.named_parameters()}

    def _layout(self) -> str:
        """The same in each process whose model is made alike, of the same old and new parts."""
        layers = ((path, one) for path, one in self._model.named_modules() if id(one) not in self._passed_over)
        return digest([(path, self._keys.get(id(one)), _parts(one, self._keys.get)) for path, one in layers])

    def _can_pickle(self, value: object) -> bool:
        with contextlib.suppress(Exception):
            return bool(self._pickled(value))
        return False

    def _pickled(self, value: object, more_keys: Mapping[int, Any] | None = None) -> bytes:
        keys = {**(more_keys or {}), **self._keys}
        buffer, loaded = Bounded(_MAX_BYTES), {*map(id, saved_tensors(self._model).values())}

        class ByReference(Pickler):
            takes_closures = True

            def persistent_id(self, one: Any) -> Any:
                if not isinstance(one, torch.Tensor):
                    return (keys[id(one)],) if id(one) in keys else None
                if id(one) in keys or id(one) in loaded or one.grad_fn is not None:
                    kind = isinstance(one, torch.nn.Parameter), one.requires_grad
                    return keys.get(id(one), id(one)), tuple(one.shape), one.dtype, one.device, *kind
                return None

        ByReference(buffer).dump(value)
        return buffer.getvalue()

    def _unpickled(self, pickled: bytes, more: Mapping[Any, Any] | None = None) -> Any:
        known = {**self._old, **(more or {})}

        class ByReference(Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                key, *form = reference
                if form:
                    shape, dtype, device, is_a_parameter, trains = form
                    if key not in known:
                        empty = torch.zeros(shape, dtype=dtype, device=device)
                        known[key] = torch.nn.Parameter(empty, trains) if is_a_parameter else empty
                    elif known[key].shape != shape:
                        known[key].data = known[key].new_zeros(shape)
                return known[key] if key in known or key[0] != "state" else collections.defaultdict(dict)

        return ByReference(io.BytesIO(pickled)).load()


class _Layer:
    def __init__(self, layer: Any) -> None:
        self._layer, self._fields, self._parts = layer, {*vars(layer)}, _parts(layer)
        self.first: tuple[type, dict[str, Any]] = parametrize.type_before_parametrizations(layer), self._tables()

    def has_changed(self) -> bool:
        return _parts(self._layer) != self._parts

    def hooks(self) -> Iterable[tuple[tuple[str, int], Any]]:
        tables = ((name, table) for name, table in self.first[1].items() if type(table) is collections.OrderedDict)
        hooks = (
            ((name, at), one) for name, table in tables if "hooks" in name for at, one in enumerate(table.values())
        )
        return ((place, one) for place, one in hooks if callable(one))

    def now(self, can_pickle: Any) -> tuple[type, dict[str, Any]]:
        """With what a library has set on its layer for that change. The user's attributes are a part of their own."""
        added = {} if is_the_users(self._layer) else vars(self._layer)
        fields = {name: one for name, one in added.items() if name not in self._fields and can_pickle(one)}
        return parametrize.type_before_parametrizations(self._layer), {**self._tables(), **fields}

    def become(self, kind: type, fields: dict[str, Any]) -> None:
        layer, own = self._layer, vars(self._layer)
        layer.__class__ = kind
        own.update((name, copy.copy(one) if name in _TABLES else one) for name, one in fields.items())
        # An attribute would hide a parameter or a layer of its name.
        for name in own.keys() & {*layer._parameters, *layer._buffers, *layer._modules}:
            del own[name]
        if parametrize.is_parametrized(layer):
            # Such a layer has a class of its own, which is made at run time.
            parametrize._inject_new_class(layer)
            for name in layer.parametrizations:
                parametrize._inject_property(layer, name)

    def _tables(self) -> dict[str, Any]:
        return {name: copy.copy(vars(self._layer)[name]) for name in _TABLES if name in vars(self._layer)}


def groups_of(optimizers: list[Any]) -> list[tuple[type, list[list[Any]]]]:
    """Each one's class, and its parameters by group."""
    found = (getattr(one, "optimizer", one) for one in optimizers if one is not None)
    return [(type(one), [list(group["params"]) for group in one.param_groups]) for one in found]


def saved_tensors(model: Any) -> dict[str, Any]:
    """Those that belong in a `state_dict`, by name, whatever the script's own `state_dict()` makes of them."""
    return {
        f"{path}.{name}".lstrip("."): one
        for path, layer in model.named_modules(remove_duplicate=False)
        for name, one in (*layer._parameters.items(), *layer._buffers.items())
        if one is not None and name not in layer._non_persistent_buffers_set and not torch.nn.parameter.is_lazy(one)
    }


def _ids(optimizers: list[tuple[type, list[list[Any]]]]) -> list[Any]:
    return [(kind, [list(map(id, group)) for group in groups]) for kind, groups in optimizers]


def _parts(layer: Any, key: Any = int) -> list[Any]:
    """`key` turns an object's id into what stands for it. A buffer is often replaced by one of its kind."""
    buffers = ((name, one) for name, one in layer._buffers.items() if name not in layer._non_persistent_buffers_set)
    return [
        type(layer).__name__,
        [(name, key(id(one)), tuple(one.shape)) for name, one in layer._parameters.items() if one is not None],
        [(name, tuple(one.shape)) for name, one in buffers if one is not None],
        [(name, key(id(one))) for name, one in layer._modules.items()],
    ]


def _is_lazy(layer: Any) -> bool:
    tensors = (*layer._parameters.values(), *layer._buffers.values())
    return isinstance(layer, torch.nn.modules.lazy.LazyModuleMixin) or any(map(torch.nn.parameter.is_lazy, tensors))
