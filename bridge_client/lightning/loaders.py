"""Where a loader is in its epoch, and taking a new one to the same place."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from bridge_client.lightning import randomness
from bridge_client.lightning.randomness import Snapshot

Position = dict[str, Any]


def is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def has_persistent_workers(loader: object) -> bool:
    return bool(getattr(loader, "persistent_workers", False) and getattr(loader, "num_workers", 0))


class Tracked:
    """Stands in for a loader where Lightning iterates over it.

    A loader's order is drawn when its iterator is made, or at its first fetch. With the random state of
    both moments and a count, the place can be found again.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.stateful = is_stateful(loader)
        # Generators that the loader drew from while it skipped ahead.
        self.drew_from: set[str] = set()
        self.skipped_by_index = False
        self._iterator: Iterator[Any] = iter(())
        self._ready = False
        self._count = 0
        # Persistent workers draw their seed once, in their first epoch.
        self._born: Snapshot | None = None
        self._made: Snapshot | None = None
        self._first: Snapshot | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Tracked:
        if self._ready:
            self._ready = False
            return self
        self._made, self._first, self._count = randomness.take(self.loader), None, 0
        self._born = self._born or self._made
        self._iterator = iter(self.loader)
        return self

    def __next__(self) -> Any:
        if self._first is None:
            self._first = randomness.take(self.loader)
        batch = next(self._iterator)
        self._count += 1
        return batch

    def position(self) -> Position:
        state = copy.deepcopy(self.loader.state_dict()) if self.stateful else None
        return {"count": self._count, "born": self._born, "made": self._made, "first": self._first, "state": state}

    def stand_by(self) -> None:
        """Make the next iteration an empty one, which starts no worker and loads nothing."""
        self._iterator, self._ready = iter(()), True

    def go_to(self, position: Position, replay: bool, epoch_over: bool) -> None:
        """Make the next iteration continue from `position`. This changes the random state."""
        loader = self.loader
        self._count, self._born, self._made, self._first = (position[key] for key in ("count", "born", "made", "first"))
        self.stand_by()
        if position["state"] is not None and self.stateful:
            randomness.put(self._made or {}, loader)
            loader.load_state_dict(position["state"])
            self._iterator = iter(loader)
            return
        by_index = (
            isinstance(loader, DataLoader)
            and type(loader).__iter__ is DataLoader.__iter__
            and not isinstance(loader.dataset, IterableDataset)
            and not (replay and loader.num_workers)
        )
        with _Skipping.within(loader, self) if by_index else contextlib.nullcontext() as skipping:
            if has_persistent_workers(loader) and (epoch_over or self._born is not self._made):
                randomness.put(self._born or {}, loader)
                iter(loader)
            if epoch_over:
                if skipping:
                    skipping.count = 0
                return
            randomness.put(self._made or {}, loader)
            if skipping:
                skipping.count, self.skipped_by_index = self._count, True
            self._iterator = iter(loader)
        randomness.put(self._first or {}, loader)
        if skipping:
            skipping.skip()
        else:
            self.drop(self._iterator, self._count)

    def drop(self, iterator: Iterator[Any], count: int) -> None:
        next(itertools.islice(iterator, min(count, 1)), None)
        before = randomness.take()
        for _ in itertools.islice(iterator, max(count - 1, 0)):
            pass
        self.drew_from = randomness.differences(before, randomness.take())


class _Skipping:
    """A loader's index sampler that leaves out its first `count` entries, once. With no count, it is empty."""

    def __init__(self, sampler: Any, owner: Tracked) -> None:
        self.count: int | None = None
        self._sampler = sampler
        self._owner = owner
        self._latest: Iterator[Any] = iter(())

    @classmethod
    @contextlib.contextmanager
    def within(cls, loader: Any, owner: Tracked) -> Iterator[_Skipping]:
        # DataLoader forbids assignment to these. Its iterator keeps what it finds.
        field = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = vars(loader)[field]
        vars(loader)[field] = skipping = cls(sampler, owner)
        try:
            yield skipping
        finally:
            vars(loader)[field] = sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        # A loader with workers makes two iterators, and uses the second.
        self._latest = iter(() if self.count is None else self._sampler)
        return self._rest(self._latest)

    def skip(self) -> None:
        if self.count:
            count, self.count = self.count, 0
            self._owner.drop(self._latest, count)

    def _rest(self, indices: Iterator[Any]) -> Iterator[Any]:
        self.skip()
        yield from indices
