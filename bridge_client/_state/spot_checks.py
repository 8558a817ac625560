"""Has PyTorch's loaders leave out some batches of a pass without loading them, while the rest keep their numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator
from typing import Any, Callable

from torch.utils.data import DataLoader, IterableDataset

from bridge_client import _patches
from bridge_client._state.workers import Workers, with_indices

# In place of a batch that was left out.
LEFT_OUT = object()


def can_leave_out(loader: object) -> bool:
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and getattr(loader, "in_order", True)
    )


class Sparse:
    """For loaders that follow one another, whose batches are numbered through."""

    def __init__(self, left_out: Container[int]) -> None:
        self._left_out, self._count = left_out, 0
        self._patches = contextlib.ExitStack()

    def batches(self, outer: Any, loader: Any) -> Iterator[Any]:
        """`outer` is `loader`, or gives its batches one for one."""
        first = self._count
        indices = _Indices(loader._index_sampler, lambda at: first + at in self._left_out)

        def make(plain: Callable[[], Any]) -> Any:
            with with_indices(loader, indices):
                return plain()

        # Persistent workers keep the sampler that they began with.
        (workers := Workers(loader)).stop()
        self._patches.callback(workers.stop)
        self._patches.enter_context(_patches.method("index sampler", loader, "_get_iterator", make))
        return self._with_gaps(iter(outer))

    def close(self) -> None:
        self._patches.close()

    def _with_gaps(self, batches: Iterator[Any]) -> Iterator[Any]:
        while (batch := LEFT_OUT if self._count in self._left_out else next(batches, self)) is not self:
            self._count += 1
            yield batch


class _Indices:
    def __init__(self, sampler: Any, is_left_out: Callable[[int], bool]) -> None:
        self._sampler, self._is_left_out = sampler, is_left_out

    def __iter__(self) -> Iterator[Any]:
        return (one for at, one in enumerate(self._sampler) if not self._is_left_out(at))

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker's data set may lead back to the loader.
        return list, ()
