"""Has a PyTorch loader begin a pass in its middle, without loading what comes before."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable

from bridge_client import _patches
from bridge_client._state.worker_process import Filler
from bridge_client._state.workers import Workers, with_indices


class Skipping:
    """A loader's index sampler without its first entries. Workers take batches in turn, which `fillers` keep."""

    def __init__(self, loader: Any, count: int, fillers: int, drop: Callable[[Iterator[Any], int], int]) -> None:
        self._loader, self._sampler = loader, loader._index_sampler
        self._count, self._fillers, self._drop = count, fillers, drop
        self._latest: Iterator[Any] = iter(())

    @contextlib.contextmanager
    def in_place(self, workers: Workers | None) -> Iterator[None]:
        """For the pass that begins in this block."""
        if workers and workers.are_waiting:
            self._loader._iterator._index_sampler = self
        with _patches.method("index sampler", self._loader, "_get_iterator", self._make):
            yield
        if workers and workers.are_waiting:
            self._loader._iterator._index_sampler = self._sampler

    def _make(self, make: Callable[[], Any]) -> Any:
        with with_indices(self._loader, self):
            return make()

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker's data set may lead back to the loader.
        return list, ()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        # A loader with workers makes two iterators, and uses the second.
        self._latest = iter(self._sampler)
        return self._rest(self._latest)

    def skip(self) -> None:
        if self._count:
            count, self._count = self._count, 0
            self._drop(self._latest, count)

    def _rest(self, indices: Iterator[Any]) -> Iterator[Any]:
        self.skip()
        yield from [Filler] * self._fillers
        yield from indices
