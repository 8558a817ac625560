"""The traits of a loop under `Resumable`. It has yet to say how long it is, and on what data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bridge_client._identity import hyperparameters
from bridge_client._identity.call_site import CallSite
from bridge_client._identity.model import ModelFingerprint, length
from bridge_client._protocol.fingerprints import OF_THE_MODEL
from bridge_client._state import digests
from bridge_client._state.best_effort import BestEffort
from bridge_client.loops.resumable.parts import Parts


class LoopFingerprint(ModelFingerprint):
    """`loaders` are those that the script has at hand, by name."""

    def __init__(self, parts: Parts, loaders: Mapping[str, Any], name: str, best_effort: BestEffort) -> None:
        self._parts, self._loaders = parts, loaders
        super().__init__(parts.model, name, best_effort)

    def _settings(self) -> None:
        parts = self._parts
        self.traits[f"{OF_THE_MODEL}class"] = ", ".join(type(one).__name__ for one in parts.modules.values())[:200]
        for name, module in parts.modules.items():
            settings = {**hyperparameters.arguments(module), **getattr(vars(module).get("config"), "__dict__", {})}
            self._add({key: one for key, one in settings.items() if isinstance(one, float)}, f"{name}.", firm=(float,))
        for name, optimizer in parts.optimizers.items():
            self.traits[f"the class of {name}"] = type(optimizer).__name__
            self._add({key: one for key, one in optimizer.defaults.items() if one}, f"{name}.", firm=(float, tuple))

    def _data_sets(self) -> None:
        for name, loader in self._loaders.items():
            if (sketch := (first := digests.Digester()).of(loader.dataset)) == digests.Digester().of(loader.dataset):
                self._add_data(
                    f"the data of {name}", length(loader.dataset), digests.of(repr(sketch))[:8], first.left_out
                )

    def _circumstances(self, call: CallSite) -> None:
        sizes = (getattr(loader.batch_sampler, "batch_size", None) for loader in self._loaders.values())
        self._sizes["batch_size"] = next(filter(None, sizes), None)
