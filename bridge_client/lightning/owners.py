"""The objects around Lightning's trainer in whose attributes a script may keep state."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from bridge_client._state import attribute_state, digests
from bridge_client._state.attribute_state import Owner
from bridge_client._state.names import is_lightnings
from bridge_client.lightning.internals import Internals, overrides

_MODULE = "the module"


def of(trainer: Any) -> dict[str, Owner]:
    module, package = trainer.lightning_module, Internals(trainer).package()
    layers = attribute_state.layers(_MODULE, module)
    # Metrics are a part of their own.
    metrics = [one.value for one in layers.values() if digests.is_from("torchmetrics", one.value)]
    in_metrics = {id(inner) for metric in metrics for inner in metric.modules()}
    data = {} if trainer.datamodule is None else {"the data module": _data_owner(trainer.datamodule)}
    loggers = (_owner(one, is_trusted=True) for one in _own(trainer.loggers))
    return {
        _MODULE: Owner(module, _fields_of_any_module(package)),
        **{label: one for label, one in layers.items() if id(one.value) not in in_metrics},
        **data,
        "the trainer": attribute_state.settings_of(trainer, _settings(package)),
        **attribute_state.numbered([*_callbacks(trainer), *loggers]),
    }


def _callbacks(trainer: Any) -> Iterator[Owner]:
    own = _own(trainer.callbacks)
    yield from (_owner(one, saves_itself=overrides(one, "state_dict", "on_save_checkpoint")) for one in own)
    for one in trainer.callbacks if trainer.world_size > 1 else ():
        # Each rank's average of the weights has statistics of its own.
        others = frozenset(name for name, value in vars(one).items() if not isinstance(value, torch.nn.Module))
        if is_lightnings(type(one).__module__) and len(others) < len(vars(one)):
            yield Owner(one, others, saves_itself=True)


def _own(objects: list[Any]) -> list[Any]:
    homes = ((one, type(one).__module__) for one in objects)
    return [one for one, home in homes if not (is_lightnings(home) or home.startswith("bridge_client."))]


def _data_owner(data_module: Any) -> Owner:
    return Owner(data_module, frozenset({"trainer", "_hparams_initial", "_hparams_name"}))


def _owner(one: Any, **kind: bool) -> Owner:
    """The private attributes of one that extends a class of Lightning's are that class's business."""
    is_stock = any(is_lightnings(base.__module__) for base in type(one).__mro__ if "__init__" in vars(base))
    return Owner(one, frozenset(name for name in vars(one) if is_stock and name.startswith("_")), **kind)


@functools.cache
def _settings(package: Any) -> frozenset[str]:
    # The accumulation is among the loops' counters.
    return frozenset(inspect.signature(package.Trainer).parameters) - {"accumulate_grad_batches"}


@functools.cache
def _fields_of_any_module(package: Any) -> frozenset[str]:
    return frozenset({*vars(package.LightningModule()), "_hparams_initial", "_hparams_name"}) - {"_hparams"}
