"""The traits of a fit that only Lightning's trainer can give."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader

from bridge_client._identity import fingerprint, hyperparameters
from bridge_client._protocol.fingerprints import digest
from bridge_client._session import search
from bridge_client._state import digests
from bridge_client._state.best_effort import BestEffort
from bridge_client._state.names import is_lightnings
from bridge_client._state.spelling import text
from bridge_client.lightning.internals import Internals

_LOADERS = 64


class TrainerFingerprint(fingerprint.Fingerprint):
    def __init__(self, trainer: Any, name: str, best_effort: BestEffort) -> None:
        self._trainer = trainer
        super().__init__(trainer.lightning_module, name, best_effort)

    def _settings(self) -> None:
        saved = dict(self._module.hparams)
        kept = {name: value for name, value in hyperparameters.arguments(self._module).items() if name not in saved}
        # A number that the module merely keeps is as often a count of steps or samples as a choice.
        self._add(kept, "", firm=(float,))
        self._add({**hyperparameters.optimizer_settings(self._module), **saved}, "", firm=(object,))
        if self._trainer.gradient_clip_val:
            self.traits["gradient_clip_val"] = text(self._trainer.gradient_clip_val)
        if (data := self._trainer.datamodule) is not None:
            self._add(data.hparams, "data.", firm=(float, str, bool))

    def _data_sets(self) -> None:
        train, validation = Internals(self._trainer).data_sources()
        for label, source in (("training", train), ("validation", None if validation is train else validation)):
            if source is None or source is self._module:
                continue
            # In a search, the same reading has been repeated for many fits.
            first = data_digest(source)
            if search.current().under_way or first == data_digest(source):
                self._add_data(label, *first)

    def _circumstances(self) -> None:
        trainer = self._trainer
        sizes = [loader.batch_size for loader in _loaders(Internals(trainer).data_sources()[0])]
        folders = [trainer.default_root_dir, *(getattr(one, "dirpath", "") for one in trainer.checkpoint_callbacks)]
        self._add_hints(trainer.world_size, sizes, limits(trainer), folders)


def limits(trainer: Any) -> list[Any]:
    timers = [timer.time_remaining() + timer.time_elapsed() for timer in timers_of(trainer)]
    return [trainer.max_epochs, trainer.max_steps, *map(round, timers)]


def timers_of(trainer: Any) -> list[Any]:
    kind = Internals(trainer).package().callbacks.Timer
    return [one for one in trainer.callbacks if isinstance(one, kind) and one.time_remaining() is not None]


def data_digest(source: Any) -> tuple[int, str]:
    """The number of samples, where it shows, and a digest. `source` is a data module, or holds loaders."""
    sketch = digests.Digester()
    if hasattr(source, "train_dataloader"):
        fields = {name: item for name, item in vars(source).items() if not name.startswith("_hparams")}
        sets = [
            item for item in fields.values() if isinstance(item, torch.utils.data.Dataset) or digests.is_array(item)
        ]
        return sum(map(fingerprint.length, sets)), digest(sketch.of(fields))[:8]
    loaders = _loaders(source)
    # Lightning adds a sampler for several ranks, and PyTorch's shuffling ones hold nothing but the data set.
    parts = [(loader.dataset, getattr(loader.sampler, "__dict__", {}).get("indices")) for loader in loaders]
    return sum(fingerprint.length(data) for data, _ in parts), digest(
        sketch.of(parts) if loaders else type(source).__name__
    )[:8]


def _loaders(source: Any) -> list[DataLoader[Any]]:
    if isinstance(source, DataLoader):
        return [source]
    if is_lightnings(type(source).__module__) and hasattr(source, "flattened"):
        source = source.flattened
    inner = source.values() if isinstance(source, dict) else source if type(source) in (list, tuple) else ()
    return [loader for one, _ in zip(inner, range(_LOADERS)) for loader in _loaders(one)]
