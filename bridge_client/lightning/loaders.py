"""Where a loader is in its epoch, and taking a new one to the same place."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from bridge_client.lightning import randomness
from bridge_client.lightning.randomness import Snapshot

Position = dict[str, Any]


def is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _keeps_its_place(loader: Any) -> bool:
    """The sampler that Lightning adds for DDP hides the state of the one inside, and the loader would reshuffle."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
    hidden = isinstance(sampler, DistributedSampler) and not (is_stateful(sampler) or is_stateful(loader.dataset))
    return is_stateful(loader) and not hidden


def has_persistent_workers(loader: object) -> bool:
    return bool(getattr(loader, "persistent_workers", False) and getattr(loader, "num_workers", 0))


class Tracked:
    """Stands in for a loader where Lightning iterates over it.

    A loader's order is drawn when its iterator is made, or at its first fetch. With the random state of
    both moments and a count, the place can be found again.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.stateful = _keeps_its_place(loader)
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
            and type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))
            and not isinstance(loader.dataset, IterableDataset)
            and not (replay and loader.num_workers)
        )
        skipping = _Skipping(loader, self) if by_index else None
        start = skipping.start if skipping else loader.__iter__
        if has_persistent_workers(loader) and (epoch_over or self._born is not self._made):
            randomness.put(self._born or {}, loader)
            start()
        if skipping:
            skipping.count, self.skipped_by_index = (0, False) if epoch_over else (self._count, True)
        if epoch_over:
            return
        randomness.put(self._made or {}, loader)
        self._iterator = start()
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

    def __init__(self, loader: Any, owner: Tracked) -> None:
        self.count: int | None = None
        self._field = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = vars(loader)[self._field]
        self._owner = owner
        self._latest: Iterator[Any] = iter(())

    def start(self) -> Iterator[Any]:
        """An iterator of the loader that draws its indices from here."""
        # DataLoader forbids assignment to this field. Its iterator keeps what it finds.
        fields = vars(self._owner.loader)
        fields[self._field] = self
        try:
            iterator: Iterator[Any] = iter(self._owner.loader)
            return iterator
        finally:
            fields[self._field] = self._sampler

    def __bool__(self) -> bool:
        return True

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
