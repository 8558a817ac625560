"""What one rank has gathered so far in the epoch: for `self.log`, in TorchMetrics, and in the module's lists."""

from __future__ import annotations

import io
import pickle
from typing import Any

from bridge_client.lightning.internals import Internals, overrides

# Every rank holds every rank's state during a save.
_MAX_BYTES = 4 * 1024 * 1024
_OUTPUTS = (int, float, str, tuple, list, dict)


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_BYTES:
            raise pickle.PicklingError("too large")
        return super().write(data)


class Sums:
    def __init__(self, trainer: Any, internals: Internals) -> None:
        self._trainer = trainer
        self._internals = internals
        self._constants = {name for name, items in self._lists().items() if items}

    def capture(self) -> bytes | None:
        """The sums refer to live objects, which are kept by name."""
        buffer, names = _Bounded(), {id(value): name for name, value in self._live().items()}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> str | None:
                return names.get(id(value))

        states = {
            name: {**metric.metric_state, "_update_count": metric.update_count}
            for name, metric in self._metrics().items()
        }
        lists = {
            name: items
            for name, items in self._lists().items()
            if name not in self._constants and items and (isinstance(items[0], _OUTPUTS) or hasattr(items[0], "shape"))
        }
        try:
            pickler = Pickler(buffer)
            pickler.dump((dict(self._internals.logged_sums()), states))
            pickler.dump(lists)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            return None
        return buffer.getvalue()

    def restore(self, saved: bytes) -> bool:
        """False where the module no longer has the same metrics."""
        live, buffer = self._live(), io.BytesIO(saved)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> Any:
                return live[name]

        try:
            unpickler = Unpickler(buffer)
            sums, states = unpickler.load()
            lists = unpickler.load() if buffer.tell() < len(saved) else {}
        except KeyError:
            return False
        self._internals.logged_sums().update(sums)
        for name, metric in self._metrics().items():
            vars(metric).update(states.get(name, {}))
        for name, items in self._lists().items():
            items[:] = items or lists.get(name, [])
        return True

    def _live(self) -> dict[str, Any]:
        metrics = {f"metric {name}": metric for name, metric in self._metrics().items()}
        return {**metrics, "strategy": self._trainer.strategy}

    def _metrics(self) -> dict[str, Any]:
        modules = self._trainer.lightning_module.named_modules()
        return {name: module for name, module in modules if hasattr(type(module), "metric_state")}

    def _lists(self) -> dict[str, list[Any]]:
        """Lightning's manual has modules keep each step's outputs in a list, for `on_train_epoch_end` to reduce."""
        module = self._trainer.lightning_module
        fields = vars(module) if overrides(module, "on_train_epoch_end") else {}
        return {name: value for name, value in fields.items() if type(value) is list}
