"""Where a loader is in its epoch, and taking a new one to the same place."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from bridge_client import _patches
from bridge_client._state import generators
from bridge_client._state.best_effort import PLACE, BestEffort
from bridge_client._state.digests import is_from
from bridge_client._state.generators import Snapshot
from bridge_client._state.order import Order, Saved, is_stateful, parts

Position = dict[str, Any]


def _keeps_its_place(loader: Any, replay: bool) -> bool:
    dataset = getattr(loader, "dataset", None)
    if replay and is_from("datasets", dataset):
        # The state of a Hugging Face stream leaves out its shuffle buffer.
        return False
    # The sampler that Lightning adds for DDP hides the state of the one inside, and the loader would reshuffle.
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
    hidden = isinstance(sampler, DistributedSampler) and not (is_stateful(sampler) or is_stateful(dataset))
    return is_stateful(loader) and not hidden


def unvouched(loader: Any) -> list[str]:
    """The parts of a stateful loader whose own state no test has shown to be complete."""
    if type(loader).__name__ == "StreamingDataLoader" and type(loader.dataset).__name__ == "StreamingDataset":
        return []
    keeping = (type(part) for _, part in parts(loader) if is_stateful(part))
    return [kind.__name__ for kind in keeping if not kind.__module__.startswith("torchdata.")][:1]


def has_persistent_workers(loader: object) -> bool:
    return bool(getattr(loader, "persistent_workers", False) and getattr(loader, "num_workers", 0))


class Tracked:
    """Stands in for a loader where Lightning iterates over it.

    A loader's order is drawn when its iterator is made, or at its first fetch. With the random state of
    both moments and a count, the place can be found again.
    """

    def __init__(self, loader: Any, replay: bool, order: Order, best_effort: BestEffort) -> None:
        self.loader = loader
        self.stateful = bool(best_effort.run(PLACE, lambda: _keeps_its_place(loader, replay)))
        self._replay = replay
        self._order = order
        self._best_effort = best_effort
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
        # What the samplers and data sets held at those two moments.
        self._order_made: Saved = {}
        self._order_first: Saved = {}
        self._resumed = False

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Tracked:
        if self._ready:
            self._ready = False
            return self
        (self._made, self._order_made), self._first, self._count = self._moment(), None, 0
        self._born = self._born or self._made
        self._forget_the_resume()
        self._iterator = iter(self.loader)
        return self

    def __next__(self) -> Any:
        if self._first is None:
            self._first, self._order_first = self._moment()
        batch = next(self._iterator)
        self._count += 1
        return batch

    def position(self) -> Position:
        state = copy.deepcopy(self.loader.state_dict()) if self.stateful else None
        moments = {"born": self._born, "made": self._made, "first": self._first}
        return {"count": self._count, **moments, "state": state, "order": (self._order_made, self._order_first)}

    def _moment(self) -> tuple[Snapshot, Saved]:
        taken = self._best_effort.run(
            PLACE, lambda: (generators.take(self.loader), self._order.take(self.loader, self.stateful))
        )
        return taken or ({}, {})

    def _forget_the_resume(self) -> None:
        """These two would resume again in each later epoch, and so cut it short."""
        if self._resumed and is_from("litdata", self.loader):
            self.loader.restore = False
        if self._resumed and is_from("datasets", dataset := getattr(self.loader, "dataset", None)):
            vars(dataset)["_starting_state_dict"] = None
        self._resumed = False

    def _seeded_as_at_first(self, batches: Iterator[Any]) -> Iterator[Any]:
        """litdata's iterator draws its workers' seed at its first batch, which the model's generator must not feel."""
        self.loader.generator = torch.Generator().set_state((self._first or {})["torch"])
        try:
            first = list(itertools.islice(batches, 1))
        finally:
            self.loader.generator = None
        yield from first
        yield from batches

    def start_over(self) -> None:
        """Make the next iteration an ordinary one."""
        self._ready = False

    def stand_by(self) -> None:
        """Make the next iteration an empty one, which starts no worker and loads nothing."""
        self._iterator, self._ready = iter(()), True

    def go_to(self, position: Position, epoch_over: bool) -> None:
        """Make the next iteration continue from `position`. This changes the random state."""
        loader = self.loader
        self._count, self._born, self._made, self._first = (position[key] for key in ("count", "born", "made", "first"))
        self._order_made, self._order_first = position.get("order", ({}, {}))
        self.stand_by()
        if position["state"] is not None and self.stateful:
            generators.put(self._made or {}, loader)
            self._order.put(self._order_made, loader, self.stateful)
            loader.load_state_dict(position["state"])
            self._resumed = True
            if not self._count:
                self._forget_the_resume()
            self._iterator = iter(loader)
            if self._count and is_from("litdata", loader) and loader.generator is None:
                self._iterator = self._seeded_as_at_first(self._iterator)
            return
        by_index = (
            isinstance(loader, DataLoader)
            and type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))
            and not isinstance(loader.dataset, IterableDataset)
            and not (self._replay and loader.num_workers)
        )
        skipping = _Skipping(loader, self) if by_index else None
        start = skipping.start if skipping else loader.__iter__
        if has_persistent_workers(loader) and (epoch_over or self._born is not self._made):
            generators.put(self._born or {}, loader)
            start()
        if skipping:
            skipping.count, self.skipped_by_index = (0, False) if epoch_over else (self._count, True)
        if epoch_over:
            return
        generators.put(self._made or {}, loader)
        self._order.put(self._order_made, loader, self.stateful)
        self._iterator = start()
        generators.put(self._first or {}, loader)
        if not getattr(loader, "num_workers", 0):
            # With workers, the sampler has skipped ahead by now.
            self._order.put(self._order_first, loader, self.stateful)
        if skipping:
            skipping.skip()
        else:
            self.drop(self._iterator, self._count)

    def drop(self, iterator: Iterator[Any], count: int) -> None:
        next(itertools.islice(iterator, min(count, 1)), None)
        before = generators.take()
        for _ in itertools.islice(iterator, max(count - 1, 0)):
            pass
        self.drew_from = generators.differences(before, generators.take())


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
        with _patches.entry("index sampler", vars(self._owner.loader), self._field, self):
            iterator: Iterator[Any] = iter(self._owner.loader)
        return iterator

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
