"""One loader of the script's, with the wrapper that Accelerate or Fabric has put around it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from bridge_client._state import generators
from bridge_client._state.best_effort import BestEffort
from bridge_client._state.loaders import Tracked
from bridge_client._state.order import Order
from bridge_client.loops.resumable.given import is_a

Saved = dict[str, Any]


def inner_of(loader: Any) -> Any:
    fields = getattr(loader, "__dict__", {})
    return (
        fields["_dataloader"]
        if is_a(loader, "lightning", "_FabricDataLoader")
        else fields.get("base_dataloader", loader)
    )


def is_a_loader(value: object) -> bool:
    return issubclass(type(inner_of(value)), DataLoader)


def own_numbers(source: object) -> generators.Snapshot:
    """Its generators, seeds and epochs, without those of the process."""
    return {name: one for name, one in generators.take(source).items() if name.startswith("loader")}


class Feed:
    """`loader` may be anything that can be iterated."""

    def __init__(self, loader: Any, order: Order, best_effort: BestEffort) -> None:
        self.loader, self.inner, self._order = loader, inner_of(loader), order
        kinds = {kind.__name__ for kind in type(loader).__mro__}
        # Accelerate's dispatcher deals each batch out to the ranks.
        ahead = None if "DataLoaderDispatcher" in kinds else int("DataLoaderShard" in kinds)
        self.tracked = Tracked(self.inner, order, best_effort, self._iterate, ahead, is_lazy=loader is not self.inner)
        # The wrapper's count of passes, as the latest began.
        self._counts = self._counted()

    @property
    def is_opaque(self) -> bool:
        """Whether it may hold iterators of loaders, as a `zip` does."""
        return not isinstance(self.inner, DataLoader)

    @property
    def batch_size(self) -> int | None:
        return getattr(getattr(self.inner, "batch_sampler", None), "batch_size", None)

    def pass_begins(self) -> None:
        self._counts = self._counted()
        self.tracked.pass_begins()
        self.tracked.follow(iter(self.loader))

    def take(self, is_between_passes: bool) -> Saved:
        tracked = self.tracked
        is_stateful = tracked.stateful and not is_between_passes
        return {
            "position": tracked.at_rest() if is_between_passes else tracked.completes(tracked.position(), False),
            "order": self._order.take(self.inner, is_stateful),
            "numbers": own_numbers(self.inner),
            "counts": self._counted() if is_between_passes else self._counts,
            "counts_at_first": self._counts,
            "batch_size": self.batch_size,
        }

    def go_to(
        self, saved: Saved, is_between_passes: bool, replays: bool = False, replays_all: bool = False
    ) -> list[str]:
        """Changes the random state. Returns what is lost."""
        self._counts = saved["counts_at_first"]
        self.tracked.wake(saved["position"], replays, replays_all)
        lost = self.tracked.go_to(saved["position"], is_between_passes)
        if is_between_passes:
            self._count(saved["counts"])
            lost = lost or ["an iterator that runs on from pass to pass begins anew"] * bool(
                saved["position"]["runs_on"]
            )
        return lost

    def put_now(self, saved: Saved) -> None:
        """After `go_to`: what the samplers and the data set held."""
        self._order.put(saved["order"], self.inner, saved["position"]["state"] is not None)
        generators.put(saved["numbers"], self.inner)

    def _counted(self) -> dict[str, int]:
        fields = {} if self.loader is self.inner else vars(self.loader)
        return {name: fields[name] for name in ("iteration", "_num_iter_calls") if name in fields}

    def _count(self, counts: dict[str, int]) -> None:
        for name, count in counts.items():
            setattr(self.loader, name, count)

    def _iterate(self, passes_ago: int) -> Iterator[Any]:
        self._count({name: count - passes_ago for name, count in self._counts.items()})
        iterator: Iterator[Any] = iter(self.loader)
        return iterator
