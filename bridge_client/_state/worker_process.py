"""The part that runs in a loader's worker: it sends its state along with each batch, and takes a saved one up.

It stands in for the worker's two queues. The state rides on the batch's number, which PyTorch passes on untouched.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
import time
import types
from typing import Any

import torch

from bridge_client._state import digests, generators, reach
from bridge_client._state.order import Order

# In place of a state that could not be read.
UNKNOWN = b""
_MAX_BYTES = 256 << 10
# Beyond these, a batch goes without its state.
_FREE_SECONDS, _SHARE_OF_TIME = 1.0, 0.05


class Filler:
    """An index that only takes a worker's turn. Its batch is None."""


class Receipt(int):
    """A batch's number, with what its worker has to say."""

    worker: int
    # After the batch. None where it is not kept.
    state: bytes | None
    seconds: float
    # The worker's stream has ended.
    is_last: bool


class Worker:
    """`saved` is a state to go on from: at the next batch, or where a stream `starts_a_pass`, as that begins."""

    def __init__(self, given: dict[str, Any], keeps_state: bool, saved: bytes | None, starts_a_pass: bool) -> None:
        self._indices, self._batches, self._number = given["index_queue"], given["data_queue"], given["worker_id"]
        self._source = types.SimpleNamespace(dataset=given["dataset"], collate_fn=given["collate_fn"])
        self._is_a_stream = isinstance(given["dataset"], torch.utils.data.IterableDataset)
        self._follows_attributes = bool(given["persistent_workers"]) or not self._is_a_stream
        self._keeps_state, self._saved, self._starts_a_pass = keeps_state, saved, starts_a_pass
        self._state: _State | None = None
        # A task whose first result is thrown away.
        self._warming_up: Any = None
        self._again: Any = None
        self._began = 0.0

    def get(self, **options: Any) -> Any:
        """The next task."""
        task, self._again = self._again or self._indices.get(**options), None
        while type(task) is tuple and task[1] is Filler:
            self._batches.put((task[0], None))
            task = self._indices.get(**options)
        self._began = time.monotonic()
        if self._keeps_state and task is not None:
            # A state that is not taken up shows in the check of the first batch.
            with contextlib.suppress(Exception):
                self._prepare(task)
        return task

    def put(self, message: tuple[Any, Any]) -> None:
        number, batch = message
        if self._warming_up is not None:
            self._again, self._warming_up = self._warming_up, None
            return
        if isinstance(number, int):
            number = receipt = Receipt(number)
            receipt.worker, receipt.seconds = self._number, time.monotonic() - self._began
            # torchdata sends a batch with two more values.
            ending = batch[0] if type(batch) is tuple and batch else batch
            receipt.is_last = type(ending).__name__ == "_IterableDatasetStopIteration"
            receipt.state = self._take(receipt.is_last) if self._keeps_state else None
        self._batches.put((number, batch))

    def cancel_join_thread(self) -> None:
        self._batches.cancel_join_thread()

    def close(self) -> None:
        self._batches.close()

    def _prepare(self, task: Any) -> None:
        # By now the script's `worker_init_fn` has run.
        state = self._state = self._state or _State(self._source, self._follows_attributes, not self._is_a_stream)
        is_a_batch = type(task) is tuple
        state.is_stale |= not is_a_batch
        if not self._saved or is_a_batch == (self._starts_a_pass and self._is_a_stream):
            return
        if pickle.loads(self._saved)["starts_late"] and not (self._is_a_stream or state.starts_late):
            # What the data set does at its first sample, such as seeding itself, must come before the saved state.
            self._warming_up, state.starts_late = task, True
        else:
            saved, self._saved = self._saved, None
            state.put(saved, with_attributes=self._starts_a_pass or not self._is_a_stream)

    def _take(self, is_last: bool) -> bytes:
        with contextlib.suppress(Exception):
            if self._state is not None:
                self._state.is_stale |= is_last
                return self._state.take()
        return UNKNOWN


class _State:
    def __init__(self, source: object, follows_attributes: bool, warms_up: bool) -> None:
        # The data set has made or changed something at its first batch.
        self.starts_late = False
        # Its attributes may have changed in a way that a glance does not show, as when a pass shuffles a list.
        self.is_stale = False
        self._source, self._warms_up, self._count = source, warms_up, 0
        self._order = Order(_MAX_BYTES, is_in_a_worker=True) if follows_attributes else None
        self._fields = [] if self._order is None else self._order.watch([source])
        self._glance = _glance(self._fields)
        self._attributes = b""
        self._began, self._spent = time.monotonic(), 0.0
        self._at_first = _glance(self._look_around())

    def take(self) -> bytes:
        began = time.thread_time()
        if self._spent > _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._began):
            return UNKNOWN
        self._count += 1
        # Ever more seldom: most generators are there from the first batch on.
        if not self._count & (self._count - 1):
            around = self._look_around()
            if self._count == 1 and _glance(around) != self._at_first:
                self._started_late()
        # A data set may replace a generator by a new one at any time.
        for name, (fields, field) in self._homes.items():
            self._generators[name] = (
                fields[field] if generators.is_generator(fields.get(field)) else self._generators[name]
            )
        has_moved = self._glance != (glance := _glance(self._fields))
        if self._order is not None and (has_moved or self.is_stale):
            self._attributes = pickle.dumps(self._order.take_attributes(self._source))
        self._glance, self.is_stale = glance, False
        states = {name: _plain(generators.read(one)) for name, one in self._generators.items()}
        taken = pickle.dumps({"generators": states, "attributes": self._attributes, "starts_late": self.starts_late})
        self._spent += time.thread_time() - began
        return taken

    def put(self, saved: bytes, with_attributes: bool) -> None:
        fields = pickle.loads(saved)
        if fields["starts_late"]:
            self._started_late()
        if self._order is not None and with_attributes and fields["attributes"]:
            self._order.put_attributes(pickle.loads(fields["attributes"]), self._source)
        self._look_around()
        for name in self._generators.keys() & fields["generators"].keys():
            state = fields["generators"][name]
            native = torch.frombuffer(bytearray(state), dtype=torch.uint8) if type(state) is bytes else state
            generators.write(self._generators[name], native)
        self.is_stale = True

    def _started_late(self) -> None:
        self.starts_late = True
        if self._order is not None and self._warms_up:
            self._order.first_batch_is_made()

    def _look_around(self) -> list[dict[str, Any]]:
        """Finds the generators, and gives the attributes of all that is in reach."""
        reached = reach.walk(self._source)
        self._generators = {**generators.of_the_process(), **reach.owned_generators(reached)}
        fields = [one for _, value in reached if type(one := getattr(value, "__dict__", None)) is dict]
        names = {id(one): name for name, one in self._generators.items()}
        self._homes = {
            names[id(value)]: (one, field) for one in fields for field, value in one.items() if id(value) in names
        }
        return fields


def _glance(owners: list[dict[str, Any]]) -> list[Any]:
    """Changes when an attribute is set, or an item is added or dropped."""
    return [_at_a_glance(one) for fields in owners for one in fields.values()]


def _at_a_glance(value: Any) -> Any:
    kind = type(value)
    if kind in (list, collections.deque) and value:
        return len(value), id(value[0]), id(value[-1])
    return value if kind in (int, float) else (id(value), len(value)) if kind in (dict, set) else id(value)


def _plain(state: Any) -> Any:
    """A tensor takes ten times as long to pickle."""
    return digests.bytes_of(state) if isinstance(state, torch.Tensor) else state
