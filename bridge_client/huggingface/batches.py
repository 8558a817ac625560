"""Where training stands in its data, and going back there.

The trainer works that out from the step, which is wrong for a stream after its first pass.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from accelerate.data_loader import DataLoaderShard

from bridge_client._protocol.work import Work
from bridge_client._session.fit import Fit
from bridge_client._session.resume import Resume
from bridge_client._state.best_effort import PLACE
from bridge_client._state.digests import only_the_batch
from bridge_client._state.loaders import Tracked
from bridge_client._state.order import Order
from bridge_client._state.parts import LOADERS
from bridge_client._state.workers import OfEvaluations


@dataclasses.dataclass
class Place:
    epoch: int = 0
    # Within the epoch.
    steps: int = 0
    batches: int = 0
    is_over: bool = False
    # The hooks for an epoch's end have run, and none since.
    is_closed: bool = False

    @classmethod
    def of(cls, saved: dict[str, Any]) -> Place:
        return cls(*(saved[field.name] for field in dataclasses.fields(cls)))


class Batches:
    """Stands in for the iterator of each epoch. The fit sees each batch before any hook does."""

    # Once the trainer has made its loader.
    tracked: Tracked

    def __init__(self, trainer: Any, fit: Fit) -> None:
        self.place = Place()
        self.steps_per_epoch = 1
        self._trainer, self._fit = trainer, fit
        self._order, self._evaluations = Order(), OfEvaluations()
        # The epoch of the loader's latest pass, and whether that has its iterator.
        self._epoch, self._is_followed = 0, False
        self._saved: dict[str, Any] = {}

    @property
    def _loader(self) -> Any:
        return self._trainer.callback_handler.train_dataloader

    @property
    def inner_loader(self) -> Any:
        return getattr(self._loader, "base_dataloader", self._loader)

    @property
    def is_between_passes(self) -> bool:
        return self.place.is_over or not self.place.steps

    def loader_is_made(self, patches: contextlib.ExitStack) -> None:
        loader, inner = self._loader, self.inner_loader
        # Accelerate's others deal each batch out to the ranks.
        ahead = 0 if loader is inner else 1 if issubclass(type(loader), DataLoaderShard) else None
        self.tracked = Tracked(inner, self._order, self._fit.best_effort, self._iterate, ahead)
        self._fit.best_effort.run(PLACE, lambda: self._order.watch([inner]))
        patches.callback(self.tracked.release)
        patches.callback(self._evaluations.release)

    def evaluation_loader_is_made(self) -> None:
        """The trainer keeps those that have persistent workers."""
        for name, loader in getattr(self._trainer, "_eval_dataloaders", {}).items():
            inner = getattr(loader, "base_dataloader", loader)
            self._fit.best_effort.run(PLACE, lambda: self._evaluations.meet(name, inner))  # noqa: B023

    # Training

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        try:
            batch = self._fit.fetch(self._checked) if self._fit.wants_the_batch else next(self.tracked)
        except StopIteration:
            self.place.is_over = True
            raise
        self.place.batches += 1
        self.place.is_over |= getattr(self._loader, "end_of_dataloader", False)
        return batch

    def epoch_begins(self) -> None:
        self.place.is_closed = False
        if not self.place.steps:
            self._epoch = self.place.epoch
            self.tracked.pass_begins()

    def follow(self, iterator: Iterator[Any]) -> None:
        """The trainer's own, unless the resume has brought one."""
        if not self._is_followed:
            self.tracked.follow(iterator)
        self._is_followed = True

    def step_fetched(self) -> None:
        self.place.steps += 1
        self.place.is_over |= self.place.steps >= self.steps_per_epoch

    def epoch_ended(self, training_stops: bool) -> None:
        """An epoch that the end of training has cut short goes on if the run is extended."""
        if self.place.is_over or not training_stops:
            self.place = Place(self.place.epoch + 1)
        self.place.is_closed, self._is_followed = True, False

    def peek(self) -> Any:
        """The next batch, or None. Training cannot go on after this."""
        batch = None
        if not self.is_between_passes:
            batch = next(self.tracked, None)
        if batch is None:
            self._epoch = self.place.epoch + bool(self.place.steps)
            batch = next(self._iterate(0), None)
        return batch

    # The way back

    def capture(self) -> dict[str, Any]:
        place, tracked = self.place, self.tracked
        ends_its_epoch = self._trainer.control.should_epoch_stop and not place.is_closed and place.steps > 0
        is_over = place.is_over or ends_its_epoch
        return {
            **vars(place),
            "is_over": is_over,
            "pass": self._epoch,
            "position": tracked.completes(tracked.position(), is_over or not place.steps),
            "order": self._order.take(self.inner_loader, tracked.stateful),
            "evaluations": self._evaluations.capture(),
        }

    def estimate(self) -> None:
        """As the trainer does, where it has resumed in its own way."""
        args = self._trainer.args
        epoch, steps = divmod(self._trainer.state.global_step, self.steps_per_epoch)
        steps *= not args.ignore_data_skip
        self.place, self._epoch = Place(epoch, steps, steps * args.gradient_accumulation_steps), epoch
        if steps:
            self.tracked.begins_at(self.place.batches)

    def wake(self, resume: Resume) -> None:
        """After the hooks, as the trainer starts its workers after those of the first epoch."""
        saved = self._saved = resume.saved(LOADERS)
        self._epoch, tracked, replay = saved.get("pass", self.place.epoch), self.tracked, self._fit.replay
        position = saved["position"] = saved.get("position") or _of_format_2(saved)
        replays_all = replay.of_all_passes(resume, [position])
        resume.report(LOADERS, *self._evaluations.restore(saved.get("evaluations", {})))
        tracked.dropped = lambda: self._fit.heartbeat.beat(Work.STARTING)
        tracked.wake(position, replay.comes_first(tracked), replays_all)

    def go_back(self, replays: bool | None = None) -> list[str]:
        """To the place, the first time after `wake`. The caller then restores the random state."""
        tracked = self.tracked
        if replays is not None:
            tracked.wake(self._saved["position"], replays)
        if not self.is_between_passes:
            tracked.dropped, self._is_followed = self._fit.on_the_way_back, True
        lost = tracked.go_to(self._saved["position"], self.is_between_passes)
        now = self._saved.get("order", {})
        self._fit.best_effort.run(PLACE, lambda: self._order.put(now, self.inner_loader, tracked.stateful))
        return lost

    def _checked(self) -> Any:
        self._fit.batch_fetched(only_the_batch(batch := next(self.tracked)))
        return batch

    def _iterate(self, passes_ago: int) -> Iterator[Any]:
        loader: Iterable[Any] = self._loader
        for part in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(self._epoch - passes_ago)
        return iter(loader)


def _of_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    began = saved["at_start"]
    position = {"count": saved["batches"], "made": began, "first": began, "latest": saved["before_latest"]}
    return {**position, "born": {} if saved["epoch"] else began, "state": None}
