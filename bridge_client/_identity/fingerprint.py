"""A fit's fingerprint: the traits that it is recognised by. The agent compares it with those of earlier fits."""

from __future__ import annotations

import abc
import os
import random
import sys
from collections import Counter
from typing import Any

import torch
from torch.utils.data import IterableDataset

from bridge_client._identity import hyperparameters
from bridge_client._identity.call_site import CallSite
from bridge_client._protocol import environment, fingerprints
from bridge_client._protocol.fingerprints import digest
from bridge_client._ranks.group import Group
from bridge_client._startup import start
from bridge_client._state import digests, names
from bridge_client._state.best_effort import BestEffort
from bridge_client._state.spelling import text

# The log can name this many settings of each kind. The rest share one digest, so that a request stays small.
_NAMED = 64
_NAME_LENGTH = 80
_TRAINED = 64

# By the attempt's token and the traits: how many such fits this process has begun.
_order: Counter[str] = Counter()
# By the attempt's token: a digest of each parameter that the latest fits of this process changed, as they left it.
_trained: dict[str, list[set[str]]] = {}


class Fingerprint(abc.ABC):
    """Made before the fit has changed anything. A trait that cannot be read is left out."""

    def __init__(self, module: Any, name: str, best_effort: BestEffort) -> None:
        self._module = module
        self._token = os.environ.get(environment.TOKEN, "")
        self.traits: dict[str, str] = {}
        self._data: dict[str, str] = {}
        self._hints: dict[str, str] = {}
        self._idle: dict[str, str] = {}
        self._samples = 0
        self.has_ckpt_path = False
        self._weights: list[str] = []
        for part in (self._model, self._settings, self._call, self._data_sets, self._circumstances):
            best_effort.run("a trait by which the fit is recognised", part)
        self.traits, self._data = _bounded(self.traits), _bounded(self._data)
        key = digest(self._token, name, self.traits, self._data)
        _order[key] += 1
        self._hints["order"] = str(_order[key])

    def message(self) -> dict[str, Any]:
        return {"marks": self.traits, "data": self._data, "hints": self._hints, "samples": self._samples}

    def fit_ended(self) -> None:
        changed = {*digests.of_weights(self._module)} - {*self._weights}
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
        self.traits["the model's class"] = type(self._module).__name__
        self.traits[fingerprints.SHAPES] = f"{sum(map(torch.numel, parameters))} parameters ({digest(shapes)[:6]})"
        self.traits["the model's layers"] = digest(layers, [parameter.requires_grad for parameter in parameters])[:8]
        self._weights = digests.of_weights(self._module)
        self._hints["weights"] = digest(self._weights)
        trained = _trained.get(self._token, [])
        if inherited := [one for one in self._weights if any(one in fit for fit in trained)]:
            self.traits[fingerprints.INHERITED] = f"weights {digest(inherited)[:8]}"

    @abc.abstractmethod
    def _settings(self) -> None:
        """Calls `_add`."""

    @abc.abstractmethod
    def _data_sets(self) -> None:
        """Calls `_add_data`."""

    @abc.abstractmethod
    def _circumstances(self) -> None:
        """Calls `_add_hints`."""

    def _add(self, settings: Any, prefix: str, firm: tuple[type, ...]) -> None:
        for name, value in hyperparameters.leaves(settings, prefix):
            # A setting that is not set may become a path.
            if value is None or names.means_nothing(name, value):
                self._idle[name] = text(value)
            else:
                # Class weights, say, come from the data.
                from_data = names.is_amount(name) or (digests.is_array(value) and value.shape)
                (self.traits if isinstance(value, firm) and not from_data else self._data)[name] = text(value)

    def _call(self) -> None:
        call = CallSite()
        if site := call.site():
            self.traits[fingerprints.SITE] = site
        self._hints["lines"], self.has_ckpt_path = digest(call.lines()), call.has_ckpt_path
        plain = {name: value for name, value in call.loops().items() if _counts_in_a_loop(value)}
        if plain:
            self.traits[fingerprints.LOOP] = text(
                ", ".join(f"{name}={digests.Digester().of(one)}" for name, one in plain.items())
            )
        self._add_trial(call.trial())

    def _add_trial(self, trial: Any) -> None:
        if trial is not None:
            self.traits.update({f"the trial's {name}": text(value) for name, value in trial.params.items()})
            self._hints["trial"] = str(trial.number)

    def _add_data(self, label: str, samples: int, sketch: str) -> None:
        self._data[f"the {label} data"] = f"{samples} samples ({sketch})" if samples else sketch
        self._samples += samples

    def _add_hints(self, ranks: int, batch_sizes: list[Any], bounds: list[Any], folders: list[Any]) -> None:
        command, task = start.running().command(), environment.task()
        # Tasks that each train a model of their own run the same code.
        if ranks == 1 and task != ("0", "0"):
            self.traits[fingerprints.TASK] = "/".join(task)
        words = list(map(start.masked, command))
        arguments = [word for word in words[1:] if not names.means_nothing(start.name_of(word), word.split("=")[-1])]
        seed = "" if _is_unseeded() else str(torch.initial_seed())
        self._hints.update(
            arguments=digest(words[0], arguments),
            command=digest(words),
            seed=seed,
            chosen_seed=seed if any(word.split("=")[-1] == seed for word in command) else "",
            sizes=digest(batch_sizes, bounds, self._idle),
            limits=digest(bounds),
            ckpt_path=str(self.has_ckpt_path),
            folder=digest([start.masked(str(folder)) for folder in folders]),
        )


def _is_unseeded() -> bool:
    """Whether PyTorch still has the seed that came with the run's random start."""
    return bool(start.running().given.get("torch") == torch.initial_seed())


def draw_anew(group: Group, key: str) -> None:
    """Leave the random start for one that is the same in each attempt, and that no other fit has."""
    if not _is_unseeded():
        return
    given = start.running().given
    given["torch"] = seed = int(digest(given["torch"], key)[:8], 16)
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(seed)
    group.say(
        "warning: this fit begins from the same weights as a finished one that the script has skipped; "
        "if they are random, and the fits must be independent, seed each"
    )


def length(data: Any) -> int:
    sized = hasattr(type(data), "__len__") and not isinstance(data, IterableDataset) and getattr(data, "shape", 1) != ()
    return len(data) if sized else 0


def _counts_in_a_loop(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return len(value) < 8 and all(map(_counts_in_a_loop, value))
    return isinstance(value, (*digests.SCALARS, os.PathLike)) or (digests.is_array(value) and not value.shape)


def _bounded(traits: dict[str, str]) -> dict[str, str]:
    # Those that the agent knows by name come first.
    ordered = sorted(traits.items(), key=lambda item: (not item[0].startswith(("the ", "what ")), item[0]))
    named = {ascii(name)[1:-1][-_NAME_LENGTH:]: value for name, value in ordered[:_NAMED]}
    return named if len(named) == len(ordered) else {**named, "the digest of the other settings": digest(ordered)[:8]}
