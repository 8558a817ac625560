"""The fingerprint of a fit that trains a PyTorch model: also its shapes, hyperparameters, data and limits."""

from __future__ import annotations

import abc
import glob
import os
import re
from typing import Any

import torch
from torch.utils.data import IterableDataset

from bridge_client._identity import hyperparameters, masks
from bridge_client._identity.call_site import CallSite
from bridge_client._identity.fingerprint import TRAIT, Fingerprint
from bridge_client._identity.format_2 import Format2
from bridge_client._identity.values import spelled
from bridge_client._protocol import checkpoints, environment, fingerprints
from bridge_client._protocol.fingerprints import OF_THE_MODEL, digest
from bridge_client._startup import start
from bridge_client._state import digests
from bridge_client._state.best_effort import BestEffort

_TRAINED = 64
# A seed that a script chooses has 32 bits. Those of the system and of the random start have more.
_CHOSEN_SEEDS = 1 << 32

# By the attempt's token: a digest of each parameter that the latest fits of this process changed, as they left it.
_trained: dict[str, list[set[str]]] = {}


class ModelFingerprint(Fingerprint, abc.ABC):
    """A trait that cannot be read is left out."""

    def __init__(self, module: Any, name: str, best_effort: BestEffort) -> None:
        self._module = module
        self._token = os.environ.get(environment.TOKEN, "")
        self._weights: list[str] = []
        # Whether the script has asked to go on from a checkpoint.
        self.has_ckpt_path = False
        super().__init__(name, best_effort)

    def fields(self, ranks: int, has_begun: bool) -> dict[str, Any]:
        fields = super().fields(ranks, has_begun)
        # Only a run that has been launched before can have fits of an earlier release.
        if not (has_begun or environment.is_first_launch()):
            fields["fit_in_format_2"] = self._best_effort.run(TRAIT, lambda: self._format_2.fields(fields["fit"]))
        return fields

    def fit_ended(self) -> None:
        changed = {*digests.of_weights(self._module)} - {*self._weights}
        earlier = _trained.get(self._token, [])
        _trained.clear()
        _trained[self._token] = [changed, *earlier[: _TRAINED - 1]]

    @abc.abstractmethod
    def _settings(self) -> None:
        """Calls `_add`."""

    @abc.abstractmethod
    def _data_sets(self) -> None:
        """Calls `_add_data`."""

    @abc.abstractmethod
    def _circumstances(self, call: CallSite) -> None:
        """Calls `_add_start`, and fills in `_sizes`."""

    def _read(self, call: CallSite) -> None:
        self._format_2 = Format2(call)
        own = super()._read
        for part in (
            lambda: own(call),
            self._model,
            self._settings,
            self._data_sets,
            lambda: self._circumstances(call),
        ):
            self._best_effort.run(TRAIT, part)

    def _add_place(self, call: CallSite) -> None:
        if call.site:
            self.traits[fingerprints.SITE] = ascii(call.site)[1:-1]
        self._hints.update(lines=digest(call.lines()), sources=digest(call.sources()))

    def _model(self) -> None:
        parameters = [parameter for parameter in self._module.parameters() if not torch.nn.parameter.is_lazy(parameter)]
        shapes = [tuple(parameter.shape) for parameter in parameters]
        # Only PyTorch's own layers: a library may rename its classes.
        layers = [
            (type(layer).__name__, vars(layer).get("p"))
            for layer in self._module.modules()
            if type(layer).__module__.startswith("torch.nn.modules.")
        ]
        self.traits[f"{OF_THE_MODEL}class"] = type(self._module).__name__
        self.traits[fingerprints.SHAPES] = f"{sum(map(torch.numel, parameters))} parameters ({digest(shapes)[:6]})"
        self.traits[f"{OF_THE_MODEL}layers"] = digest(layers, [one.requires_grad for one in parameters])[:8]
        self._weights = digests.of_weights(self._module)
        self._hints["weights"] = digest(self._weights)
        trained = _trained.get(self._token, [])
        if inherited := [one for one in self._weights if any(one in fit for fit in trained)]:
            self.traits[fingerprints.INHERITED] = f"weights {digest(inherited)[:8]}"
        if start.running().given:
            self._hints["repeats"] = "1"
        self._variables[fingerprints.SEED] = chosen_seed()

    def _add(self, settings: Any, prefix: str, firm: tuple[type, ...]) -> None:
        """Those that are not of a `firm` type count as data."""
        for name, value in hyperparameters.leaves(settings, prefix):
            self._format_2.settings.append((name, value, firm))
            if value is not None:
                # Class weights, say, come from the data.
                from_data = digests.is_array(value) and value.shape
                (self.traits if isinstance(value, firm) and not from_data else self._data)[name] = spelled(value)

    def _add_trial(self, trial: Any) -> None:
        super()._add_trial(trial)
        self._format_2.trial = trial or self._format_2.trial

    def _add_data(self, name: str, samples: int, sketch: str, left_out: dict[str, Any]) -> None:
        """`left_out` are the values that the digest has passed over."""
        self._data[name] = f"{samples} samples ({sketch})" if samples else sketch
        self._sizes[f"the size of {name}"] = samples
        self._variables.update({f"{name}: {field}": value for field, value in left_out.items()})
        self._samples += 0 if name.startswith(fingerprints.OF_A_DATA_MODULE) else samples

    def _add_start(self, ckpt_path: object) -> None:
        """What the script has told the trainer to begin from: a path, or a word for its own newest checkpoint."""
        self.has_ckpt_path = bool(ckpt_path)
        if not ckpt_path:
            return
        path = os.fspath(ckpt_path) if isinstance(ckpt_path, (str, os.PathLike)) else ""
        if (written := masks.written(path)) is None and not checkpoints.is_url(path):
            self._hints["resumes"] = "1"
            return
        self.traits[fingerprints.START] = spelled(path)
        if written is not None:
            # The same path holds other weights once the fit that wrote it has been trained again.
            self._hints.update(written=repr(written), weights=digest(self._hints.get("weights"), written))
            self._hints["has_newer"] = "1" * _has_newer(os.path.normpath(path), written)


def _has_newer(path: str, written: float) -> bool:
    """Whether a later checkpoint lies beside it: one of the same kind, whose name differs only in its numbers."""
    alike = "*".join(map(glob.escape, re.split(r"[\d.]*\d", os.path.basename(path))))
    others = glob.iglob(os.path.join(glob.escape(os.path.dirname(path)), alike))
    return any((masks.written(other) or 0) > written for other in others)


def chosen_seed() -> int | None:
    return seed if (seed := torch.initial_seed()) < _CHOSEN_SEEDS else None


def draw_anew(key: str) -> bool:
    """In a script with no seed, leave the random start for the one of this `key`. Returns whether it has."""
    if is_needed := chosen_seed() is None and bool(start.running().given):
        start.running().renew(key)
    return is_needed


def length(data: Any) -> int:
    sized = hasattr(type(data), "__len__") and not isinstance(data, IterableDataset) and getattr(data, "shape", 1) != ()
    return len(data) if sized else 0
