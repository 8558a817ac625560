"""For `rehearse --compare`: all that a rank's training has made so far, read from the live objects."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from bridge_client._protocol import traces
from bridge_client._session.adapter import FitAdapter
from bridge_client._state import code, generators, outline
from bridge_client._state.attribute_state import Owner
from bridge_client._state.outline import Outline

Texts = dict[str, str]
_OF_ANY_OPTIMIZER = ("state", "param_groups", "_opt_called")
_GENERATORS = {"python": "Python", "numpy": "NumPy", "torch": "PyTorch on the CPU", "cuda": "PyTorch on the GPU"}


class Survey:
    """Made before the first hook runs."""

    def __init__(self, adapter: FitAdapter) -> None:
        self._adapter = adapter
        # Later the model may show gathered copies in their place, as after a validation.
        self._shards = dict(adapter.model.named_parameters()) if adapter.is_sharded() else {}

    def of_the_model(self) -> dict[str, Texts]:
        """The parts for which none of the script's code runs. A `state_dict` may fail before the first step."""
        parameters, buffers = self._parameters().items(), self._adapter.model.named_buffers()
        return {
            traces.WEIGHTS: {f"the weight {name}": outline.of_tensor(one) for name, one in parameters},
            traces.BUFFERS: {f"the buffer {name}": outline.of_tensor(one) for name, one in buffers},
        }

    def take(self) -> dict[str, Texts]:
        """All parts."""
        adapter, model, parameters = self._adapter, self._adapter.model, self._parameters()
        owners, (optimizers, schedulers) = adapter.owners(), adapter.optimizers()
        optimizers = list(_with_inner(optimizers))
        known = (*model.modules(), *model.parameters(), *model.buffers(), *parameters.values(), *optimizers)
        known += (*schedulers, *adapter.saved_objects(), *(one.value for one in owners.values()))
        reader, rest = Outline({*map(id, known)}), {}

        for name, parameter in parameters.items():
            rest[f"requires_grad of the weight {name}"] = repr(parameter.requires_grad)
        for name, layer in model.named_modules():
            # A trainer may set the mode of the whole only as a step begins.
            if model.training and not layer.training:
                rest[f"the evaluation mode of the layer {name}"] = "on"
        for label, fields in self._attributes(owners, optimizers):
            for name, value in fields.items():
                rest.update(_of(label, reader.of(name, value)))
        rest.update((f"the random state of {name}", text) for name, text in _random_states())
        return {
            **self.of_the_model(),
            traces.OPTIMIZERS: {**_optimizers(optimizers, parameters, reader), **_schedulers(schedulers, reader)},
            traces.REST: rest,
        }

    def _parameters(self) -> dict[str, Any]:
        return {**dict(self._adapter.model.named_parameters()), **self._shards}

    def _attributes(self, owners: Mapping[str, Owner], optimizers: list[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        for label, owner in owners.items():
            if isinstance(owner.value, torch.nn.Module):
                yield label, outline.of_layer(owner.value, owner.skipped)
            else:
                yield label, {name: one for name, one in vars(owner.value).items() if name not in owner.skipped}
        # Such as metrics.
        watched = {id(one.value) for one in owners.values()}
        for name, layer in self._adapter.model.named_modules():
            if id(layer) not in watched:
                yield f"the {type(layer).__name__} {name}", outline.of_layer(layer)
        # The optimizer of a sharded model is the strategy's, and full of its caches.
        for label, one in () if self._adapter.is_sharded() else _labels(optimizers, "optimizer"):
            if code.is_own(type(one)):
                yield label, {name: value for name, value in vars(one).items() if name not in _OF_ANY_OPTIMIZER}
        # A `state_dict` of the user's may draw.
        before = generators.take()
        kept = self._adapter.kept_by_the_framework()
        generators.put(before)
        yield from ((label, dict(fields)) for label, fields in kept.items())


def _of(label: str, texts: Texts) -> Texts:
    return {f"{name} of {label}": text for name, text in texts.items()}


def _random_states() -> Iterator[tuple[str, str]]:
    for name, source in generators.of_the_process().items():
        yield _GENERATORS.get(name, f"PyTorch on another GPU ({name})"), outline.of_generator(source)


def _with_inner(optimizers: list[Any]) -> Iterator[Any]:
    """A wrapper may keep the state in the one that it wraps."""
    found = list(filter(None, optimizers))
    for one in found:
        yield one
        found += [new for new in vars(one).values() if isinstance(new, torch.optim.Optimizer) and new not in found]


def _labels(objects: list[Any], kind: str) -> Iterator[tuple[str, Any]]:
    names = [type(one).__name__ for one in objects]
    for at, (name, one) in enumerate(zip(names, objects), 1):
        yield f"the {kind} {name}" + f" {names[:at].count(name)}" * (names.count(name) > 1), one


def _optimizers(optimizers: list[Any], parameters: dict[str, Any], reader: Outline) -> Texts:
    """Not by `state_dict()`, which may be an exchange between ranks, or make up state."""
    names, found, seen = {id(one): name for name, one in parameters.items()}, {}, set[int]()
    # The innermost first, since that is the one which the user has made.
    for label, optimizer in reversed(list(_labels(optimizers, "optimizer"))):
        texts, groups, state = {}, optimizer.param_groups, getattr(optimizer, "state", {})
        for at, group in enumerate(groups):
            if id(group) not in seen:
                texts.update(reader.of(f"param_groups[{at}]", {**group, "params": None}))
        # ZeRO-3 empties the groups between steps.
        held = [one for group in groups for one in group["params"]] or list(state)
        for at, parameter in enumerate(held if id(state) not in seen else ()):
            name = names.get(id(parameter), f"shard {at}")
            texts.update(reader.of(f"state[{name}]", state.get(parameter)))
            if id(parameter) not in names:
                # Such as ZeRO's copy of the weights in full precision.
                texts[name] = outline.of_tensor(parameter)
        seen.update(map(id, (state, *groups)))
        found.update(_of(label, texts))
    return found


def _schedulers(schedulers: list[Any], reader: Outline) -> Texts:
    found = {}
    # Accelerate wraps the user's.
    for label, scheduler in _labels([getattr(one, "scheduler", one) for one in schedulers if one], "scheduler"):
        for name, value in scheduler.state_dict().items():
            found.update(_of(label, reader.of(name, value)))
    return found
