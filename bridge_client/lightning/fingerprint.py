"""The traits of a fit that only Lightning's trainer can give."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils.data import DataLoader

from bridge_client._identity import hyperparameters
from bridge_client._identity.call_site import CallSite
from bridge_client._identity.model import ModelFingerprint, length
from bridge_client._protocol.fingerprints import OF_A_DATA_MODULE, digest
from bridge_client._session import search
from bridge_client._state import code, digests
from bridge_client._state.best_effort import BestEffort
from bridge_client._state.names import is_lightnings
from bridge_client.lightning.internals import Internals

_LOADERS = 64


class TrainerFingerprint(ModelFingerprint):
    def __init__(self, trainer: Any, name: str, best_effort: BestEffort) -> None:
        self._trainer = trainer
        super().__init__(trainer.lightning_module, name, best_effort)

    def _settings(self) -> None:
        trainer, saved = self._trainer, dict(self._module.hparams)
        kept = {name: value for name, value in hyperparameters.arguments(self._module).items() if name not in saved}
        # A number that the module merely keeps is as often a count of steps or samples as a choice.
        self._add(kept, "", firm=(float,))
        self._add({**hyperparameters.optimizer_settings(self._module), **saved}, "", firm=(object,))
        if trainer.gradient_clip_val:
            self._add({"gradient_clip_val": trainer.gradient_clip_val}, "", firm=(object,))
        if (data := trainer.datamodule) is not None:
            self._add(data.hparams, "data.", firm=(float, str, bool))
        self._variables["the trainer's precision"] = trainer.precision

    def _data_sets(self) -> None:
        train, validation = Internals(self._trainer).data_sources()
        for label, source in (("training", train), ("validation", None if validation is train else validation)):
            if source is None or source is self._module:
                continue
            first = data_digest(source, sketch := digests.Digester())
            # In a search, the same reading has been repeated for many fits.
            if not (search.current().under_way or first == data_digest(source)):
                continue
            self._add_data(f"the {label} data", *first, sketch.left_out)
            # One by one, they show a split that is drawn anew.
            for name, one in _sets(source).items() if hasattr(source, "train_dataloader") else ():
                self._add_data(OF_A_DATA_MODULE + name, length(one), digests.of(one)[:8], {})

    def _circumstances(self, call: CallSite) -> None:
        trainer, loaders = self._trainer, _loaders(Internals(self._trainer).data_sources()[0])
        self._format_2.batch_sizes, self._format_2.limits = [one.batch_size for one in loaders], limits(trainer)
        epochs, steps, *seconds = (math.inf if one in (None, -1) else one for one in limits(trainer))
        self._sizes.update(
            {name: getattr(one, name) for one in loaders[:1] for name in ("batch_size", "num_workers")},
            max_epochs=epochs,
            max_steps=steps,
            max_time=min(seconds, default=None),
            accumulate_grad_batches=trainer.accumulate_grad_batches,
            limit_train_batches=trainer.limit_train_batches,
            devices=trainer.num_devices,
            num_nodes=trainer.num_nodes,
            default_root_dir=trainer.default_root_dir,
        )
        self._add_start(call.ckpt_path)

    def _code(self) -> str:
        return code.of_training([*self._module.modules(), *self._trainer.callbacks, self._trainer.datamodule])


def limits(trainer: Any) -> list[Any]:
    timers = [timer.time_remaining() + timer.time_elapsed() for timer in timers_of(trainer)]
    return [trainer.max_epochs, trainer.max_steps, *map(round, timers)]


def timers_of(trainer: Any) -> list[Any]:
    kind = Internals(trainer).package().callbacks.Timer
    return [one for one in trainer.callbacks if isinstance(one, kind) and one.time_remaining() is not None]


def data_digest(source: Any, sketch: digests.Digester | None = None) -> tuple[int, str]:
    """The number of samples, where it shows, and a digest. `source` is a data module, or holds loaders."""
    sketch = sketch or digests.Digester()
    if hasattr(source, "train_dataloader"):
        fields = {name: item for name, item in vars(source).items() if not name.startswith("_hparams")}
        return sum(map(length, _sets(source).values())), digest(sketch.of(fields))[:8]
    loaders = _loaders(source)
    # Lightning adds a sampler for several ranks, and PyTorch's shuffling ones hold nothing but the data set.
    parts = [(loader.dataset, getattr(loader.sampler, "__dict__", {}).get("indices")) for loader in loaders]
    return sum(length(data) for data, _ in parts), digest(sketch.of(parts) if loaders else type(source).__name__)[:8]


def _sets(data_module: Any) -> dict[str, Any]:
    fields = vars(data_module).items()
    return {name: one for name, one in fields if isinstance(one, torch.utils.data.Dataset) or digests.is_array(one)}


def _loaders(source: Any) -> list[DataLoader[Any]]:
    if isinstance(source, DataLoader):
        return [source]
    if is_lightnings(type(source).__module__) and hasattr(source, "flattened"):
        source = source.flattened
    inner = source.values() if isinstance(source, dict) else source if type(source) in (list, tuple) else ()
    return [loader for one, _ in zip(inner, range(_LOADERS)) for loader in _loaders(one)]
