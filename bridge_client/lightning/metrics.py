"""What one rank has gathered so far in the epoch: for `self.log`, and in TorchMetrics."""

from __future__ import annotations

import io
import pickle
from typing import Any, Callable

from bridge_client._state.digests import is_from
from bridge_client._state.pickling import Bounded, TooLarge, Unpickler

# What TorchMetrics' metrics, collections and wrappers keep besides the states that they declare.
_UNDECLARED = (
    *("_update_count", "_groups", "_groups_checked", "_state_is_copy"),
    *("_num_vals_seen", "min_val", "max_val", "_increment_called"),
)


class Metrics:
    def __init__(self, trainer: Any, sums: Callable[[], dict[str, Any]]) -> None:
        """`sums` gives what `self.log` has gathered."""
        self._trainer = trainer
        self._sums = sums

    def capture(self, most: int) -> bytes | None:
        """None where they are too large. They refer to live objects, which are kept by name."""
        buffer, names = Bounded(most), {id(value): name for name, value in self._live().items()}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> str | None:
                return names.get(id(value))

        states = {
            name: {
                field: vars(metric)[field]
                for field in (*vars(metric).get("_defaults", ()), *_UNDECLARED)
                if field in vars(metric)
            }
            for name, metric in self._metrics().items()
        }
        try:
            Pickler(buffer).dump((dict(self._sums()), states))
        except TooLarge:
            return None
        return buffer.getvalue()

    def restore(self, saved: bytes) -> bool:
        """False where the module no longer has the same metrics."""
        live, buffer = self._live(), io.BytesIO(saved)

        class Reader(Unpickler):
            def persistent_load(self, name: str) -> Any:
                return live[name]

        try:
            unpickler = Reader(buffer)
            sums, states = unpickler.load()
            # Formats 1 and 2 kept the module's lists of step outputs here.
            lists = unpickler.load() if buffer.tell() < len(saved) else {}
        except KeyError:
            return False
        self._sums().update(sums)
        self._grow_trackers(states)
        for name, metric in self._metrics().items():
            # Not the groups of a collection that has had other members since.
            members = {member for group in states.get(name, {}).get("_groups", {}).values() for member in group}
            if not members or members == metric._modules.keys():
                vars(metric).update(states.get(name, {}))
        for name, items in lists.items():
            if type(present := vars(self._trainer.lightning_module).get(name)) is list and not present:
                present.extend(items)
        return True

    def _grow_trackers(self, states: dict[str, Any]) -> None:
        """A MetricTracker gains a copy of its metric for each epoch."""
        for name, tracker in self._metrics().items():
            while hasattr(type(tracker), "increment") and f"{name}.{len(tracker)}" in states:
                tracker.increment()

    def _live(self) -> dict[str, Any]:
        metrics = {f"metric {name}": metric for name, metric in self._metrics().items()}
        return {**metrics, "strategy": self._trainer.strategy}

    def _metrics(self) -> dict[str, Any]:
        modules = self._trainer.lightning_module.named_modules()
        return {name: module for name, module in modules if is_from("torchmetrics", module)}
