"""Where training stands in its data, and going back there.

The trainer works that out from the step, which is wrong for a stream after its first pass. And its loader collates one
batch ahead, so what a collator draws for the next batch was drawn before the last step.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Callable

from accelerate import skip_first_batches
from torch.utils.data import IterableDataset

from bridge_client._protocol import environment
from bridge_client._session.fit import Fit
from bridge_client._state import generators
from bridge_client._state.best_effort import PLACE
from bridge_client.huggingface.fingerprint import plain


@dataclasses.dataclass
class Place:
    epoch: int = 0
    # Within the epoch.
    steps: int = 0
    batches: int = 0
    is_over: bool = False
    # The hooks for an epoch's end have run, and none since.
    is_closed: bool = False
    # The random state as the epoch began, and before its latest batch was fetched.
    at_start: generators.Snapshot | None = None
    before_latest: generators.Snapshot | None = None


class Batches:
    """Stands in for the iterator of each epoch. The fit sees each batch before any hook does."""

    def __init__(self, trainer: Any, fit: Fit) -> None:
        self.place = Place()
        self.steps_per_epoch = 1
        self.iterator: Iterator[Any] | None = None
        self._trainer = trainer
        self._fit = fit
        # The loader that the iterator is of, where that is not the trainer's.
        self._stand_in: Any = None

    @property
    def _loader(self) -> Any:
        return self._trainer.callback_handler.train_dataloader

    @property
    def inner_loader(self) -> Any:
        return getattr(self._loader, "base_dataloader", self._loader)

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        place, before = self.place, self._random()
        try:
            batch = next(self._rest())
        except StopIteration:
            place.is_over = True
            raise
        place.batches, place.before_latest = place.batches + 1, before
        place.is_over |= getattr(self._loader if self._stand_in is None else self._stand_in, "end_of_dataloader", False)
        if self._fit.wants_the_batch:
            self._fit.batch_fetched(plain(batch))
        return batch

    def capture(self) -> dict[str, Any]:
        place = self.place
        ends_its_epoch = self._trainer.control.should_epoch_stop and not place.is_closed and place.steps > 0
        return {**vars(place), "is_over": place.is_over or ends_its_epoch}

    def estimate(self) -> None:
        """As the trainer does, where it has resumed in its own way."""
        args = self._trainer.args
        epoch, steps = divmod(self._trainer.state.global_step, self.steps_per_epoch)
        steps *= not args.ignore_data_skip
        self.place = Place(epoch, steps, steps * args.gradient_accumulation_steps)

    def epoch_begins(self) -> None:
        self.place.is_closed = False
        self.place.at_start = self.place.at_start or self._random()

    def step_fetched(self) -> None:
        self.place.steps += 1
        self.place.is_over |= self.place.steps >= self.steps_per_epoch

    def epoch_ended(self, training_stops: bool) -> None:
        """An epoch that the end of training has cut short goes on if the run is extended."""
        if self.place.is_over or not training_stops:
            self.place = Place(self.place.epoch + 1)
        self.place.is_closed, self.iterator, self._stand_in = True, None, None

    def go_back(self, dropped: Callable[[], None]) -> None:
        """To the place, within its epoch. The caller then restores the random state."""
        place, loader = self.place, self._loader
        is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
        # Of the two that are loaded again, the second has the batch after it collated.
        skipped = 0 if is_stream or environment.switch(environment.REPLAY, False) else max(place.batches - 2, 0)
        generators.put(place.at_start or {}, self.inner_loader)
        _set_epoch(loader, place.epoch)
        if skipped:
            skip = getattr(self._trainer, "get_resumed_dataloader", skip_first_batches)
            self._stand_in = loader = skip(loader, skipped)
            _set_epoch(loader, place.epoch)
        self.iterator = iter(loader)
        for number in range(skipped + 1, place.batches + 1):
            if number == place.batches:
                generators.put(place.before_latest or {}, self.inner_loader)
            next(self.iterator, None)
            dropped()

    def peek(self) -> Any:
        """The next batch, or None. Training cannot go on after this."""
        place, batch = self.place, None
        if place.steps and not place.is_over:
            batch = next(self._rest(), None)
        if batch is None:
            _set_epoch(self._loader, place.epoch + bool(place.steps))
            batch = next(iter(self._loader), None)
        return batch

    def _rest(self) -> Iterator[Any]:
        # Not `or`: the iterator of a plain loader has a length, which raises for a stream.
        return iter(()) if self.iterator is None else self.iterator

    def _random(self) -> generators.Snapshot | None:
        return self._fit.best_effort.run(PLACE, lambda: generators.take(self.inner_loader))


def _set_epoch(loader: Any, epoch: int) -> None:
    for part in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
        if part is not None and hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
