"""The state of a PyTorch loader's workers, as of any recent batch; and workers that go on from such a state."""

from __future__ import annotations

import collections
import contextlib
import inspect
import math
import queue
import time
import weakref
from collections.abc import Mapping
from typing import Any, Callable

import torch.multiprocessing
from torch.utils.data import DataLoader, IterableDataset

from bridge_client import _patches
from bridge_client._state import generators, reach
from bridge_client._state.order import is_stateful
from bridge_client._state.worker_process import UNKNOWN, Receipt, Worker

# By worker. One that has not made a batch yet has none.
States = dict[int, bytes]
_WORKERS_ARGUMENTS = {"dataset", "collate_fn", "index_queue", "data_queue", "worker_id", "persistent_workers"}
_ITERATORS_FIELDS = {"_data_queue", "_rcvd_idx", "_task_info", "_base_seed"}
# A wrapper may have fetched this many batches that training has not had.
_MAX_AHEAD = 4
_SETTLED_EVERY = 16
_WAIT_SECONDS = 20.0


class Workers:
    """Those of one loader. Only workers that start while this is `attached` are heard from."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        # While a pass is under way, another iterator of the loader is somebody else's.
        self.is_held = False
        # Persistent ones may have started for an earlier fit, or before the trainer asked for its loader again.
        inbox = getattr(loader._iterator, "_data_queue", None) if loader.persistent_workers else None
        self._inbox = inbox if isinstance(inbox, _Inbox) else None
        self._expected: States = {}
        self._seed: int | None = None
        self._is_reviving = False

    @classmethod
    def within(cls, loader: object) -> dict[str, Workers]:
        """By path: those of the loader, or of the loaders that it wraps."""
        found = ((path, one) for path, one in reach.walk(loader) if issubclass(type(one), DataLoader))
        # A data module's method leads to its other loaders.
        return {path: cls(one) for path, one in found if getattr(one, "num_workers", 0) and "__self__" not in path}

    def attached(self) -> contextlib.AbstractContextManager[None]:
        return _patches.method("loader's workers", self.loader, "_get_iterator", self._make)

    @property
    def are_waiting(self) -> bool:
        """Whether they are persistent, and have started."""
        return bool(self.loader.persistent_workers and self.loader._iterator is not None)

    @property
    def are_unheard(self) -> bool:
        """Whether they were there before us."""
        return self.are_waiting and (self._inbox is None or self._inbox.iterator() is not self.loader._iterator)

    @property
    def seconds(self) -> float:
        """How long the batches of this pass would take by themselves."""
        return self._inbox.seconds / int(self.loader.num_workers) if self._inbox else 0.0

    def after(self, count: int | None) -> States:
        """As they were after so many batches of the present iterator; for None, after those that it has given."""
        return self._inbox.states(count) if self._inbox else {}

    def between_passes(self) -> dict[str, Any] | None:
        """What the next pass would begin from; None where that starts new workers."""
        if not self.are_waiting:
            return None
        if self._inbox is None or self.are_unheard:
            states = {0: UNKNOWN}
        else:
            # They load what they have been asked for, also where the pass was cut short.
            states = self._inbox.states(math.inf) if self._inbox.read_ahead() else {0: UNKNOWN}
        return {"seed": getattr(self.loader._iterator, "_base_seed", None), "states": states}

    def expect(self, states: States) -> None:
        """The next workers to start go on from these."""
        self.stop()
        self._expected = states

    def revive(self, saved: Mapping[str, Any]) -> None:
        """Start persistent workers as `between_passes` found them. The next pass then draws no seed for them."""
        self.expect(saved["states"])
        self._seed, self._is_reviving, before = saved.get("seed"), True, generators.take(self.loader)
        try:
            with with_indices(self.loader, ()):
                self.loader._iterator = iterator = self.loader._get_iterator()
            iterator._index_sampler = self.loader._index_sampler
        finally:
            self._seed, self._is_reviving = None, False
            generators.put(before, self.loader)

    def stop(self) -> None:
        iterator = self._inbox.iterator() if self._inbox else None
        for one in (iterator, self.loader._iterator):
            getattr(one, "_shutdown_workers", _patches.nothing)()
        self.loader._iterator, self._inbox, self.is_held = None, None, False

    def _make(self, make: Callable[[], Any]) -> Any:
        is_followed = isinstance(self.loader.multiprocessing_context, _Context)
        if is_followed or (self.is_held and not self.loader.persistent_workers):
            return make()
        context = _Context(self.loader.multiprocessing_context, self._start)
        # The loader takes only a real context by its property.
        with _patches.entry("loader's workers", vars(self.loader), "_DataLoader__multiprocessing_context", context):
            iterator = make()
        states, self._expected, self._inbox = self._expected, {}, None
        if context.is_used and vars(iterator).keys() >= _ITERATORS_FIELDS:
            iterator._data_queue = self._inbox = _Inbox(iterator, states)
            iterator._base_seed = iterator._base_seed if self._seed is None else self._seed
        return iterator

    def _start(self, given: dict[str, Any]) -> None:
        """Changes the arguments of one worker."""
        loader = self.loader
        # New workers of a plain stream are brought to their place only by loading.
        keeps_state = (
            loader.persistent_workers or is_stateful(loader) or not isinstance(loader.dataset, IterableDataset)
        )
        worker = Worker(given, keeps_state, self._expected.get(given["worker_id"]), self._is_reviving)
        given.update(index_queue=worker, data_queue=worker)
        if self._seed is not None:
            given["base_seed"] = self._seed


class OfEvaluations:
    """The persistent workers of a fit's other loaders, which are between passes at any save."""

    def __init__(self) -> None:
        self._workers: dict[object, tuple[Workers, contextlib.ExitStack]] = {}
        # Of loaders that this process has not made yet.
        self._owed: dict[object, Any] = {}

    def meet(self, name: object, loader: Any) -> None:
        """Before each of its passes."""
        known = self._workers.get(name)
        if not (isinstance(loader, DataLoader) and loader.persistent_workers) or (known and known[0].loader is loader):
            return
        if known:
            known[1].close()
        workers, patch = self._workers[name] = Workers(loader), contextlib.ExitStack()
        patch.enter_context(workers.attached())
        if saved := self._owed.pop(name, None):
            workers.revive(saved)

    def capture(self) -> dict[object, Any]:
        return {**self._owed, **{name: one.between_passes() for name, (one, _) in self._workers.items()}}

    def restore(self, saved: Mapping[object, Any]) -> list[str]:
        """Returns what is lost."""
        self._owed = dict(saved)
        for name, (workers, _) in self._workers.items():
            if one := self._owed.pop(name, None):
                workers.revive(one)
        is_lost = any(is_unknown(one) for one in saved.values())
        return ["what the persistent workers of an evaluation draw starts afresh"] * is_lost

    def release(self) -> None:
        for _, patch in self._workers.values():
            patch.close()


def is_unknown(between_passes: Mapping[str, Any] | None) -> bool:
    return between_passes is not None and UNKNOWN in between_passes["states"].values()


def with_indices(loader: Any, indices: object) -> contextlib.AbstractContextManager[None]:
    """An iterator that is made in this block keeps them. DataLoader forbids assignment to the field."""
    field = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return _patches.entry("index sampler", vars(loader), field, indices)


class _Context:
    """Stands in for a loader's multiprocessing context."""

    def __init__(self, context: Any, change: Callable[[dict[str, Any]], None]) -> None:
        self.is_used = False
        self._context, self._change = context, change

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context or torch.multiprocessing, name)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker's data set may lead back to the loader.
        return type(None), ()

    def Process(self, target: Callable[..., None], args: tuple[Any, ...], **options: Any) -> Any:
        call = inspect.signature(target).bind(*args)
        if call.arguments.keys() >= _WORKERS_ARGUMENTS:
            self._change(call.arguments)
            self.is_used = True
        return self.__getattr__("Process")(target=target, args=call.args, **options)


class _Inbox:
    """Stands in for the queue from which an iterator takes its workers' batches."""

    def __init__(self, iterator: Any, states: States) -> None:
        # Its workers end when nothing refers to it.
        self.iterator = weakref.ref(iterator)
        self.seconds = 0.0
        self._queue = iterator._data_queue
        # Those of the latest batches, and the states before these.
        self._receipts: dict[int, Receipt] = {}
        self._settled = dict(states)
        self._ended: set[int] = set()
        self._early: collections.deque[Any] = collections.deque()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def get(self, **options: Any) -> Any:
        return self._early.popleft() if self._early else self._receive(**options)

    def states(self, count: float | None) -> States:
        count = self._given() if count is None else count
        later = (one for number, one in sorted(self._receipts.items()) if number < count)
        return {**self._settled, **{one.worker: one.state for one in later if one.state is not None}}

    def read_ahead(self) -> bool:
        """Receive all that the workers have been asked for, and keep it for the iterator. False if it does not come."""
        iterator: Any = self.iterator()
        deadline = time.monotonic() + _WAIT_SECONDS
        while any(
            len(task) == 1 and number not in self._receipts and task[0] not in self._ended
            for number, task in list(iterator._task_info.items())
        ):
            if time.monotonic() > deadline:
                return False
            with contextlib.suppress(queue.Empty):
                self._early.append(self._receive(timeout=0.1))
        return True

    def _receive(self, **options: Any) -> Any:
        number, batch = self._queue.get(**options)
        if isinstance(number, Receipt):
            self._receipts[int(number)], self.seconds = number, self.seconds + number.seconds
            self._ended.update([number.worker] * number.is_last)
            if not number % _SETTLED_EVERY:
                self._settle(self._given() - _MAX_AHEAD)
        elif not isinstance(number, int):
            # A worker is ready for a new pass, whose numbers begin at 0 once all are.
            self._settle(math.inf)
            self.seconds, self._ended = 0.0, set()
        return number, batch

    def _settle(self, count: float) -> None:
        self._settled = self.states(count)
        self._receipts = {number: one for number, one in self._receipts.items() if number >= count}

    def _given(self) -> float:
        return getattr(self.iterator(), "_rcvd_idx", math.inf)
