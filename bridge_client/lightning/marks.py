"""What a fit() is recognised by. The agent compares these with the marks of the run's earlier fits."""

from __future__ import annotations

import os
import random
import sys
from collections import Counter
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from bridge_client import claims, environment, start
from bridge_client.claims import digest
from bridge_client.lightning import hyperparameters, names, outline, script, search
from bridge_client.lightning.guard import Guard
from bridge_client.lightning.hyperparameters import text
from bridge_client.lightning.internals import Internals, is_lightnings

# The log can name this many settings of each kind. The rest share one digest, so that a request stays small.
_NAMED = 64
_NAME_LENGTH = 80
_TRAINED = 64

# By the attempt's token and the marks: how many such fits this process has begun.
_order: Counter[str] = Counter()
# By the attempt's token: a digest of each parameter that the latest fits of this process changed, as they left it.
_trained: dict[str, list[set[str]]] = {}


class Marks:
    """Made before the fit has changed anything. A mark that cannot be read is left out."""

    def __init__(self, trainer: Any, name: str, guard: Guard) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._token = os.environ.get(environment.TOKEN, "")
        self.marks: dict[str, str] = {}
        self._data: dict[str, str] = {}
        self._hints: dict[str, str] = {}
        self._idle: dict[str, str] = {}
        self._samples = 0
        self.has_ckpt_path = False
        self._weights: list[str] = []
        for part in (self._model, self._settings, self._call, self._data_sets, self._circumstances):
            guard.run("a mark by which the fit is recognised", part)
        self.marks, self._data = _bounded(self.marks), _bounded(self._data)
        key = digest(self._token, name, self.marks, self._data)
        _order[key] += 1
        self._hints["order"] = str(_order[key])

    def message(self) -> dict[str, Any]:
        return {"marks": self.marks, "data": self._data, "hints": self._hints, "samples": self._samples}

    def fit_ended(self) -> None:
        changed = {*outline.of_weights(self._module)} - {*self._weights}
        earlier = _trained.get(self._token, [])
        _trained.clear()
        _trained[self._token] = [changed, *earlier[: _TRAINED - 1]]

    def _model(self) -> None:
        parameters = [parameter for parameter in self._module.parameters() if not torch.nn.parameter.is_lazy(parameter)]
        shapes = [tuple(parameter.shape) for parameter in parameters]
        # Only PyTorch's own layers: a library may rename its classes.
        layers = [
            (type(layer).__name__, vars(layer).get("p"))
            for layer in self._module.modules()
            if type(layer).__module__.startswith("torch.nn.modules.")
        ]
        self.marks["the model's class"] = type(self._module).__name__
        self.marks[claims.SHAPES] = f"{sum(map(torch.numel, parameters))} parameters ({digest(shapes)[:6]})"
        self.marks["the model's layers"] = digest(layers, [parameter.requires_grad for parameter in parameters])[:8]
        self._weights = outline.of_weights(self._module)
        self._hints["weights"] = digest(self._weights)
        trained = _trained.get(self._token, [])
        if inherited := [one for one in self._weights if any(one in fit for fit in trained)]:
            self.marks[claims.INHERITED] = f"weights {digest(inherited)[:8]}"

    def _settings(self) -> None:
        saved = dict(self._module.hparams)
        kept = {name: value for name, value in hyperparameters.arguments(self._module).items() if name not in saved}
        # A number that the module merely keeps is as often a count of steps or samples as a choice.
        self._add(kept, "", firm=(float,))
        self._add({**hyperparameters.optimizer_settings(self._module), **saved}, "", firm=(object,))
        if self._trainer.gradient_clip_val:
            self.marks["gradient_clip_val"] = text(self._trainer.gradient_clip_val)
        if (data := self._trainer.datamodule) is not None:
            self._add(data.hparams, "data.", firm=(float, str, bool))

    def _add(self, settings: Any, prefix: str, firm: tuple[type, ...]) -> None:
        for name, value in hyperparameters.leaves(settings, prefix):
            # A setting that is not set may become a path.
            if value is None or names.means_nothing(name, value):
                self._idle[name] = text(value)
            else:
                # Class weights, say, come from the data.
                from_data = names.is_amount(name) or (outline.is_array(value) and value.shape)
                (self.marks if isinstance(value, firm) and not from_data else self._data)[name] = text(value)

    def _call(self) -> None:
        call = script.Call()
        if site := call.site():
            self.marks[claims.SITE] = site
        self._hints["lines"], self.has_ckpt_path = digest(call.lines()), call.has_ckpt_path
        plain = {name: value for name, value in call.loops().items() if _counts_in_a_loop(value)}
        if plain:
            self.marks[claims.LOOP] = text(
                ", ".join(f"{name}={outline.Outline().of(one)}" for name, one in plain.items())
            )
        if (trial := call.trial()) is not None:
            self.marks.update({f"the trial's {name}": text(value) for name, value in trial.params.items()})
            self._hints["trial"] = str(trial.number)

    def _data_sets(self) -> None:
        train, validation = Internals(self._trainer).data_sources()
        for label, source in (("training", train), ("validation", None if validation is train else validation)):
            if source is None or source is self._module:
                continue
            # In a search, the same reading has been repeated for many fits.
            first = data_mark(source)
            if search.current().under_way or first == data_mark(source):
                self._data[f"the {label} data"] = f"{first[0]} samples ({first[1]})" if first[0] else first[1]
                self._samples += first[0]

    def _circumstances(self) -> None:
        trainer, command, task = self._trainer, start.running().command(), environment.task()
        # Tasks that each train a model of their own run the same code.
        if trainer.world_size == 1 and task != ("0", "0"):
            self.marks[claims.TASK] = "/".join(task)
        words = list(map(start.masked, command))
        arguments = [word for word in words[1:] if not names.means_nothing(start.name_of(word), word.split("=")[-1])]
        loaders = _loaders(Internals(trainer).data_sources()[0])
        folders = [trainer.default_root_dir, *(getattr(one, "dirpath", "") for one in trainer.checkpoint_callbacks)]
        seed = "" if is_unseeded() else str(torch.initial_seed())
        bounds = limits(trainer)
        self._hints.update(
            arguments=digest(words[0], arguments),
            command=digest(words),
            seed=seed,
            chosen_seed=seed if any(word.split("=")[-1] == seed for word in command) else "",
            sizes=digest([loader.batch_size for loader in loaders], bounds, self._idle),
            limits=digest(bounds),
            ckpt_path=str(self.has_ckpt_path),
            folder=digest([start.masked(str(folder)) for folder in folders]),
        )


def limits(trainer: Any) -> list[Any]:
    timers = [timer.time_remaining() + timer.time_elapsed() for timer in timers_of(trainer)]
    return [trainer.max_epochs, trainer.max_steps, *map(round, timers)]


def timers_of(trainer: Any) -> list[Any]:
    kind = Internals(trainer).package().callbacks.Timer
    return [one for one in trainer.callbacks if isinstance(one, kind) and one.time_remaining() is not None]


def is_unseeded() -> bool:
    """Whether PyTorch still has the seed that came with the run's random start."""
    return bool(start.running().given.get("torch") == torch.initial_seed())


def draw_anew(key: str) -> None:
    """Leave the random start for one that is the same in each attempt, and that no other fit has."""
    given = start.running().given
    given["torch"] = seed = int(digest(given["torch"], key)[:8], 16)
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(seed)


def data_mark(source: Any) -> tuple[int, str]:
    """The number of samples, where it shows, and a digest. `source` is a data module, or holds loaders."""
    sketch = outline.Outline()
    if hasattr(source, "train_dataloader"):
        fields = {name: item for name, item in vars(source).items() if not name.startswith("_hparams")}
        sets = [
            item for item in fields.values() if isinstance(item, torch.utils.data.Dataset) or outline.is_array(item)
        ]
        return sum(map(_length, sets)), digest(sketch.of(fields))[:8]
    loaders = _loaders(source)
    # Lightning adds a sampler for several ranks, and PyTorch's shuffling ones hold nothing but the data set.
    parts = [(loader.dataset, getattr(loader.sampler, "__dict__", {}).get("indices")) for loader in loaders]
    return sum(_length(data) for data, _ in parts), digest(sketch.of(parts) if loaders else type(source).__name__)[:8]


def _length(data: Any) -> int:
    sized = hasattr(type(data), "__len__") and not isinstance(data, IterableDataset) and getattr(data, "shape", 1) != ()
    return len(data) if sized else 0


def _loaders(source: Any) -> list[DataLoader[Any]]:
    if isinstance(source, DataLoader):
        return [source]
    if is_lightnings(type(source).__module__) and hasattr(source, "flattened"):
        source = source.flattened
    inner = source.values() if isinstance(source, dict) else source if type(source) in (list, tuple) else ()
    return [loader for one, _ in zip(inner, range(_NAMED)) for loader in _loaders(one)]


def _counts_in_a_loop(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return len(value) < 8 and all(map(_counts_in_a_loop, value))
    return isinstance(value, (*outline.SCALARS, os.PathLike)) or (outline.is_array(value) and not value.shape)


def _bounded(marks: dict[str, str]) -> dict[str, str]:
    # Those that the agent knows by name come first.
    ordered = sorted(marks.items(), key=lambda item: (not item[0].startswith(("the ", "what ")), item[0]))
    named = {ascii(name)[1:-1][-_NAME_LENGTH:]: value for name, value in ordered[:_NAMED]}
    return named if len(named) == len(ordered) else {**named, "the digest of the other settings": digest(ordered)[:8]}
