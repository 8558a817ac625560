"""The private names of Lightning's loops for evaluations. Those of its trainer and of a fit are in `internals`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, Callable

from bridge_client import _patches
from bridge_client.lightning.internals import Internals

# What the loop of an evaluation carries from batch to batch, besides its outputs and sums.
_OF_A_PREDICTION = ("batch_progress", "current_batch_indices")
_OF_A_TEST = (
    "batch_progress",
    "_logged_outputs",
    "_seen_batches_per_dataloader",
    "_has_run",
    "_results.dataloader_idx",
)
_OF_THE_LOGGERS = tuple(
    f"_logger_connector.{name}"
    for name in ("_first_loop_iter", "_current_fx", "_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
)


class EvaluationLoop:
    """That of validate(), test() or predict(), which is its `kind`."""

    def __init__(self, trainer: Any, kind: str) -> None:
        self._trainer, self._loop = trainer, getattr(trainer, f"{kind}_loop")
        self._predicts = kind == "predict"
        self._step = f"{'validation' if kind == 'validate' else kind}_step"
        self._counters = [f"{kind}_loop.{name}" for name in _OF_A_PREDICTION]
        if not self._predicts:
            self._counters = [f"{kind}_loop.{name}" for name in _OF_A_TEST] + [*_OF_THE_LOGGERS]
        # Of the latest batch that the loop has taken.
        self._loader_number = 0

    def can_be_followed(self) -> bool:
        """Not where the module fetches its batches by itself."""
        own = ("_predictions", "epoch_batch_indices") if self._predicts else ("_store_dataloader_outputs",)
        names = ("reset", "on_run_start", "_data_fetcher", "_combined_loader", *own)
        has_all = all(hasattr(self._loop, name) for name in names)
        step = inspect.signature(getattr(self._trainer.lightning_module, self._step))
        has_all = has_all and all(map(Internals(self._trainer).exists, self._counters))
        return has_all and "dataloader_iter" not in step.parameters

    @contextlib.contextmanager
    def around_its_start(self, reset: Callable[..., None], start: Callable[..., None]) -> Iterator[None]:
        """The first makes the iterator, and the second runs the hooks."""
        name = "evaluation's batches"
        with (
            _patches.method(name, self._loop, "reset", reset),
            _patches.method(name, self._loop, "on_run_start", start),
        ):
            yield

    def lengths(self) -> list[float]:
        return list(self._loop.max_batches)

    def loaders(self) -> list[Any]:
        combined = self._loop._combined_loader
        return list(combined.flattened) if combined._mode == "sequential" else []

    def fetcher(self) -> Any:
        return getattr(self._loop._data_fetcher, "plain", self._loop._data_fetcher)

    def feed(self, items: Iterator[Any]) -> None:
        """Have the loop take these, which come from its fetcher. Its teardown drops them."""

        def noted() -> Iterator[Any]:
            for item in items:
                self._loader_number = item[2]
                yield item

        self._loop._data_fetcher = _Fetcher(self.fetcher(), noted())

    def restart(self, stand_in: Callable[[Any], Iterator[Any]] | None) -> Iterator[Any]:
        combined = self._loop._combined_loader
        loaders = [_Iterable(one, stand_in) if stand_in else one for one in combined.flattened]
        with _patches.attribute("combined loader", combined, "_flattened", loaders):
            fetcher: Iterator[Any] = iter(self.fetcher())
        return fetcher

    def keeps_outputs(self) -> bool:
        return self._predicts and bool(self._loop.return_predictions)

    def outputs(self) -> list[list[Any]]:
        """Lists that only grow."""
        return [*self._loop._predictions, *self._loop.epoch_batch_indices] if self._predicts else []

    def logged_sums(self) -> dict[str, Any]:
        return {} if self._predicts else self._loop._results

    def counters(self) -> tuple[dict[str, Any], int]:
        return {path: Internals(self._trainer).get(path) for path in self._counters}, self._loader_number

    @contextlib.contextmanager
    def going_on(self, counters: tuple[dict[str, Any], int]) -> Iterator[None]:
        values, self._loader_number = counters
        for path, value in values.items():
            setattr(*Internals(self._trainer).owner(path), value)
        before, is_first = self._loader_number, [True]

        def loader_ends(sum_up: Callable[[], None]) -> None:
            # The loop believes that it comes from the first loader.
            is_midway = is_first and before and self._loader_number == before and not self._loop._data_fetcher.has_ended
            is_first.clear()
            return None if is_midway else sum_up()

        with _patches.method("evaluation's batches", self._loop, "_store_dataloader_outputs", loader_ends):
            yield


class _Fetcher:
    def __init__(self, plain: Any, items: Iterator[Any]) -> None:
        self.plain, self._items, self.has_ended = plain, items, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    def __next__(self) -> Any:
        try:
            return next(self._items)
        except StopIteration:
            self.has_ended = True
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker may be sent the whole trainer.
        return type(None), ()


class _Iterable:
    def __init__(self, loader: Any, batches: Callable[[Any], Iterator[Any]]) -> None:
        self._loader, self._batches = loader, batches

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._batches(self._loader)
