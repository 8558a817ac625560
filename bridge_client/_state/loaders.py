"""Where a loader is in its pass, and taking a new one to the same place.

There are three ways back. The short cut skips indices, or gives the loader its own saved state, and hands each worker
the state that it had. A replay loads the pass's earlier batches and drops them. And where an iterator runs on from one
pass to the next, only a replay of all passes gets it there.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import pickle
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from bridge_client import _patches
from bridge_client._state import generators, reach
from bridge_client._state.best_effort import PLACE, BestEffort
from bridge_client._state.digests import is_from
from bridge_client._state.generators import Snapshot
from bridge_client._state.order import Order, Saved, is_stateful, parts
from bridge_client._state.passes import Pass, Position, is_replayable, pass_of
from bridge_client._state.pickling import loads
from bridge_client._state.skipping import Skipping
from bridge_client._state.worker_process import UNKNOWN
from bridge_client._state.workers import Workers, is_unknown

_MAX_HISTORY_BYTES = 4 << 20


class Tracked:
    """Stands in for a loader, and counts its batches.

    A wrapper may lie between: `iterate` makes its iterator for so many passes ago, and it fetches `ahead` batches
    before it gives one. That is None where its batches are not the loader's, one for one. One that `is_lazy` makes
    the loader's iterator only at its first batch, as all do that fetch ahead.
    """

    def __init__(
        self,
        loader: Any,
        order: Order,
        best_effort: BestEffort,
        iterate: Callable[[int], Iterator[Any]] | None = None,
        ahead: int | None = 0,
        is_lazy: bool = False,
    ) -> None:
        self.loader = loader
        self._is_eager = ahead == 0 and not is_lazy
        self.stateful = self._is_eager and bool(best_effort.run(PLACE, lambda: _keeps_its_place(loader)))
        # Called for each batch that is loaded and dropped.
        self.dropped: Callable[[], None] = _patches.nothing
        # Generators that the loader drew from while it skipped ahead.
        self.drew_from: set[str] = set()
        # Where the way back was a short cut: how long a replay would take.
        self.replay_seconds: float | None = None
        # And whether it lacked the state of a worker, so that no first batch can prove it.
        self.is_in_doubt = False
        self._order, self._best_effort, self._ahead = order, best_effort, ahead
        self._iterate = iterate or (lambda _: iter(loader))
        self._workers = best_effort.run(PLACE, lambda: Workers.within(loader)) or {}
        self._patches = contextlib.ExitStack()
        for workers in self._workers.values():
            self._patches.enter_context(workers.attached())
        # A wrapper that fetches ahead has drawn for the next batch before the last step. The last are loaded again.
        self._reloads = ahead + (not self._workers) if ahead else int(is_lazy and ahead == 0)
        self._pass = Pass()
        self._iterator: Iterator[Any] = iter(())
        self._owned: dict[str, Any] = {}
        self._running: set[tuple[str, int]] = set()
        # Which batch of the pass the workers' first is.
        self._offset = 0
        self._waited = 0.0
        self._ready = self._resumed = self._replays = self._has_replayed_all = False

    @property
    def has_workers(self) -> bool:
        return bool(self._workers)

    def release(self) -> None:
        # Left to the garbage collector, each worker would take five seconds to end.
        self.stand_by()
        self._patches.close()
        # These lead back to the trainer, which the script may want to free.
        self._iterate, self.dropped = lambda _: iter(()), _patches.nothing

    # Training

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Tracked:
        if not self._ready:
            self.pass_begins()
            self.follow(self._iterate(0))
        self._ready = False
        return self

    def __next__(self) -> Any:
        now, began = self._pass, time.monotonic()
        if now.first is None:
            now.first, order = self._moment()
            now.order = now.order[0], order
        latest = self._random() if self._ahead != 0 and not self._workers else None
        try:
            batch = next(self._iterator)
        except StopIteration:
            now.is_exhausted = True
            raise
        now.count, now.latest, self._waited = now.count + 1, latest, self._waited + time.monotonic() - began
        for workers in self._workers.values():
            workers.is_held = workers.loader is self.loader
        return batch

    def pass_begins(self) -> None:
        """Its iterator is about to be made, and then goes to `follow`."""
        self._forget_the_resume()
        self._pass = self._best_effort.run(PLACE, self._next_pass) or Pass(history=None)
        self._offset, self._waited, self.replay_seconds, self.is_in_doubt = 0, 0.0, None, False
        for workers in self._workers.values():
            workers.is_held = False

    def follow(self, iterator: Iterator[Any]) -> None:
        self._iterator, self._ready = iterator, False
        self._pass.first_state = self._best_effort.run(PLACE, self._state)

    def begins_at(self, count: int) -> None:
        """As `pass_begins`, where the framework skips so many batches in its own way."""
        self.pass_begins()
        self._pass.count = self._offset = count

    def pass_ends(self) -> None:
        """Its workers end as they would without us, and the script may go through the loader in its own way."""
        self._iterator = iter(())
        for workers in self._workers.values():
            workers.is_held = False

    def start_over(self) -> None:
        """Make the next iteration an ordinary one."""
        self._ready = False

    def stand_by(self) -> None:
        """Make the next iteration an empty one, which starts no worker and loads nothing."""
        self._iterator, self._ready = iter(()), True

    # Its place

    def position(self) -> Position:
        """Cheap enough for each step. A save `completes` it."""
        own = self._workers.get("")
        count = None if self.stateful else self._pass.count - self._reloads - self._offset
        workers = {"count": self.loader.num_workers, "states": own.after(count)} if own else None
        return {**vars(self._pass), "seconds": self._seconds(), "state": self._state(), "workers": workers}

    def at_rest(self) -> Position:
        """Where its next pass is a new one. Its own state would lead back into the last, and asking may start one."""
        fields = {**vars(self._pass), "seconds": self._seconds(), "state": None, "first_state": None, "workers": None}
        return self.completes(fields, is_over=True)

    def completes(self, position: Position, is_over: bool) -> Position:
        """`is_over` says that training takes no further batch of this pass."""
        now = self._running_now()
        runs_on = now if is_over and not self._pass.history else now & self._running
        more: Position = {"runs_on": sorted({path for path, _ in runs_on}) if not self.stateful else []}
        if is_over:
            more.update(next=self._waiting(), count=self._pass.count, is_exhausted=self._pass.is_exhausted)
        return {**position, **more}

    def unproven(self, is_over: bool) -> list[str]:
        """The classes that restore their own state, or run in workers, and that only a check could vouch for."""
        keeping = [type(part) for _, part in parts(self.loader) if self.stateful and is_stateful(part)]
        names = [kind.__name__ for kind in keeping if not kind.__module__.startswith("torchdata.")][:1]
        if self._workers and not is_over and self._pass.count:
            names.append(f"{type(getattr(self.loader, 'dataset', self.loader)).__name__} in its workers")
        return names

    # The way back

    def wake(self, position: Position, replays: bool, replays_all: bool = False) -> None:
        """What was there before the pass. Persistent workers get the data set as it is now, with its first numbers."""
        now = self._pass = pass_of(position)
        self._replays, self._has_replayed_all = replays, replays_all and is_replayable(position)
        if self._has_replayed_all:
            return self._replay_history(now)
        now.history = None if position.get("runs_on") else now.history
        for path, workers in self._workers.items():
            waiting = position.get("next", now.waiting).get(path)
            if waiting is None and "waiting" not in position and workers.loader.persistent_workers:
                # Formats 1 and 2.
                waiting = {"states": {}} if now.born is not now.made else None
            if waiting is None:
                workers.stop()
            elif not self.stateful or ("next" in position and position["state"] is None):
                has_a_short_cut = "next" not in position and not replays and self._hands_out_turns()
                states = self._states(position) if has_a_short_cut else None
                self._put(now.born, now.born_order)
                workers.revive({**waiting, "states": states} if states else waiting)

    def go_to(self, position: Position, is_over: bool) -> list[str]:
        """After `wake`: make the next iteration go on from there. Changes the random state. Returns what is lost."""
        now, loader, own, replays = self._pass, self.loader, self._workers.get(""), self._replays
        self.stand_by()
        self._offset, self._waited, self.replay_seconds, self.drew_from = 0, 0.0, None, set()
        if position["state"] is not None and self.stateful:
            self._load(position, replays and not is_over and now.count > 0 and now.first_state is not None)
        elif not is_over or self._has_replayed_all:
            skips = not (replays or self._has_replayed_all) and self._skips_by_index()
            self._find(position, max(now.count - self._reloads, 0) if skips else 0, is_over)
        elif own and loader.persistent_workers and not own.are_waiting and now.made is not None:
            own.revive({"states": {}})
        self._running, self._owned = self._running_now(), reach.owned_generators(reach.walk(loader))
        now.seconds = 0.0 if self.replay_seconds is None else now.seconds
        self.is_in_doubt = self.replay_seconds is not None and UNKNOWN in (self._states(position) or {}).values()
        waiting = position.get("next", now.waiting).values()
        is_lost = any(map(is_unknown, waiting)) and not self._has_replayed_all
        return ["what a loader's persistent workers draw starts afresh"] * is_lost

    def _find(self, position: Position, skipped: int, is_over: bool) -> None:
        """Make the pass's iterator again, leave out so many indices, and load the rest of the way."""
        now, own = self._pass, self._workers.get("")
        fillers = skipped % self.loader.num_workers if own and self._hands_out_turns() else 0
        skipping = Skipping(self.loader, skipped, fillers, self._drop) if skipped else None
        if own and skipped and self._hands_out_turns() and not own.are_waiting:
            own.expect(self._states(position) or {})
        self._offset, self.replay_seconds = skipped - fillers, now.seconds if skipped else None
        self._put(now.made, now.order[0])
        with skipping.in_place(own) if skipping else contextlib.nullcontext():
            self._iterator = iterator = self._iterate(0)
            generators.put(now.first or {}, self.loader)
            # With workers, the sampler has gone ahead by now, unless a wrapper has yet to start it.
            if not (own and self._is_eager):
                self._order.put(now.order[1], self.loader, self.stateful)
            if skipping and self._is_eager:
                skipping.skip()
            next(itertools.islice(iterator, fillers, fillers), None)
            rest = now.count - skipped + (is_over and now.is_exhausted)
            if rest and now.latest:
                self._drop(self._noted(iterator), rest - 1)
                generators.put(now.latest, self.loader, reach.owned_generators(reach.walk(self.loader)))
                rest = 1
            if rest:
                self._drop(self._noted(iterator), rest)
        if is_over:
            self.stand_by()

    def _load(self, position: Position, replays: bool) -> None:
        """Give a stateful loader its state: that of its place, or that of the pass's start."""
        now, loader, own = self._pass, self.loader, self._workers.get("")
        self._put(now.made, now.order[0])
        if own:
            waiting = position.get("next", now.waiting if replays else {}).get("")
            own.expect((waiting["states"] if waiting else None if replays else self._states(position)) or {})
        # As a pass begins, the state of a Hugging Face stream is still that of the pass before.
        is_afresh = replays and is_from("datasets", getattr(loader, "dataset", None))
        loader.load_state_dict({} if is_afresh else copy.deepcopy(now.first_state if replays else position["state"]))
        self._resumed = True
        if is_afresh or not now.count:
            self._forget_the_resume()
        self._iterator = iter(loader)
        if now.count and is_from("litdata", loader) and loader.generator is None:
            self._iterator = self._seeded_as_at_first(self._iterator)
        if replays:
            generators.put(now.first or {}, loader)
            if self._drop(self._noted(self._iterator), now.count) < now.count:
                # Else the rest of the epoch would be left out.
                self._load(position, replays=False)
        elif now.count and now.first_state is not None:
            self.replay_seconds = now.seconds

    def _replay_history(self, now: Pass) -> None:
        self._put(now.born, now.born_order)
        for ago, packed in zip(range(len(now.history or ()), 0, -1), now.history or ()):
            made, first, fetches = loads(zlib.decompress(packed))
            generators.put(made, self.loader)
            iterator = self._iterate(ago)
            generators.put(first or {}, self.loader)
            self._drop(self._noted(iterator), fetches)

    def _drop(self, iterator: Iterator[Any], count: int) -> int:
        """Returns how many there were."""
        dropped = sum(1 for _ in itertools.islice(iterator, min(count, 1)))
        before = generators.take()
        dropped += sum(1 for _ in itertools.islice(iterator, max(count - 1, 0)))
        self.drew_from = generators.differences(before, generators.take())
        return dropped

    def _noted(self, batches: Iterator[Any]) -> Iterator[Any]:
        began = time.monotonic()
        # Not a `for`, which would ask the iterator to begin.
        while (batch := next(batches, self)) is not self:
            self._waited += time.monotonic() - began
            self.dropped()
            yield batch
            began = time.monotonic()

    def _skips_by_index(self) -> bool:
        loader = self.loader
        return (
            self._ahead is not None
            and isinstance(loader, DataLoader)
            and type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))
            and not isinstance(loader.dataset, IterableDataset)
        )

    def _hands_out_turns(self) -> bool:
        """Whether each worker can be given the very batches that it would have had."""
        is_stock = getattr(type(self.loader), "_get_iterator", None) is DataLoader._get_iterator
        return self._skips_by_index() and is_stock and getattr(self.loader, "in_order", True)

    def _states(self, position: Position) -> dict[int, bytes] | None:
        saved = position.get("workers")
        return saved["states"] if saved and saved["count"] == self.loader.num_workers else None

    def _put(self, snapshot: Snapshot | None, order: Saved) -> None:
        generators.put(snapshot or {}, self.loader)
        self._order.put(order, self.loader, self.stateful)

    def _next_pass(self) -> Pass:
        last, waiting, (made, order) = self._pass, self._waiting(), self._moment()
        reached = reach.walk(self.loader)
        self._running, self._owned = self._running_now(reached), reach.owned_generators(reached)
        begun = Pass(made=made, born=made, order=(order, {}), born_order=order, waiting=waiting)
        if last.made is None:
            return begun
        history = None
        if self._running and last.history is not None and sum(map(len, last.history)) < _MAX_HISTORY_BYTES:
            fetches = last.count + last.is_exhausted
            history = (*last.history, zlib.compress(pickle.dumps((last.made, last.first, fetches)), 1))
        return dataclasses.replace(
            begun,
            born=last.born,
            born_order=last.born_order,
            history=history,
            history_seconds=last.history_seconds + self._seconds(),
        )

    def _running_now(self, reached: Iterable[tuple[str, Any]] = ()) -> set[tuple[str, int]]:
        held = {(path, id(one)) for path, one in reached or reach.walk(self.loader) if reach.is_running(one)}
        return held | {(path, id(one.loader._iterator)) for path, one in self._workers.items() if one.are_unheard}

    def _waiting(self) -> dict[str, Any]:
        return {path: workers.between_passes() for path, workers in self._workers.items()}

    def _seconds(self) -> float:
        return self._pass.seconds + max([self._waited, *(workers.seconds for workers in self._workers.values())])

    def _state(self) -> Any:
        return copy.deepcopy(self.loader.state_dict()) if self.stateful else None

    def _random(self) -> Snapshot | None:
        return self._best_effort.run(PLACE, lambda: generators.take(given=self._owned))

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
        self.loader.generator = torch.Generator().set_state((self._pass.first or {})["torch"])
        try:
            first = list(itertools.islice(batches, 1))
        finally:
            self.loader.generator = None
        yield from first
        yield from batches


def _keeps_its_place(loader: Any) -> bool:
    # The sampler that Lightning adds for DDP hides the state of the one inside, and the loader would reshuffle.
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
    dataset = getattr(loader, "dataset", None)
    hidden = isinstance(sampler, DistributedSampler) and not (is_stateful(sampler) or is_stateful(dataset))
    return is_stateful(loader) and not hidden
