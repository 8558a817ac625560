"""The place of all of a fit()'s loaders, on one rank."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from bridge_client._protocol.fingerprints import OTHER_DATA
from bridge_client._protocol.work import Work
from bridge_client._session.fit import Fit
from bridge_client._session.resume import RESIZED, Resume
from bridge_client._state import generators, order
from bridge_client._state.best_effort import PLACE
from bridge_client._state.loaders import Tracked
from bridge_client._state.parts import LOADERS
from bridge_client._state.passes import estimated
from bridge_client._state.workers import OfEvaluations
from bridge_client.lightning import fingerprint
from bridge_client.lightning.internals import Internals


class Data:
    def __init__(self, trainer: Any, internals: Internals, fit: Fit) -> None:
        self.tracked: list[Tracked] = []
        self._trainer = trainer
        self._internals = internals
        self._fit, self._best_effort = fit, fit.best_effort
        self._order, self._evaluations = order.Order(), OfEvaluations()
        self._first_data: str | None = None
        self._loaded: dict[str, Any] = {}
        self._stand_ins = contextlib.ExitStack()
        self._standing_by = False
        self._before_fetch: dict[str, Any] | None = None
        # What the resume goes back to, and the number of ranks that saved it.
        self._saved: dict[str, Any] | None = None
        self._ranks_before = 0
        self._resuming: dict[str, Any] | None = None

    def load_data(self, load: Callable[[], None]) -> None:
        """Wraps the call of `train_dataloader()`, which may itself draw random numbers."""
        if self._internals.data_is_due():
            self._loaded = {
                "epoch": self._trainer.current_epoch,
                "random": self._best_effort.run(PLACE, generators.take),
                "attributes": self._best_effort.run(PLACE, self._sources_attributes),
            }
        load()

    def _sources_attributes(self) -> dict[str, Any] | None:
        """Those from which `train_dataloader()` makes a later epoch's loader."""
        attributes = self._fit.state.attributes
        is_later = self._trainer.current_epoch > 0
        return attributes.capture_one(self._internals.data_sources()[0]) if attributes and is_later else None

    def loader_ready(self, load_states: Callable[[], None]) -> None:
        load_states()
        self._release()
        loaders = self._internals.train_loaders()
        self.tracked = [Tracked(loader, self._order, self._best_effort) for loader in loaders]
        self._best_effort.run(PLACE, lambda: self._order.watch(self._loaders()))
        # The fit's fingerprint covers loaders that it was given. Those made for a later epoch bear traces of training.
        passed_over = self._loaded.get("epoch") or not hasattr(self._internals.data_sources()[0], "train_dataloader")
        self._first_data = (
            None
            if passed_over
            else self._best_effort.run("a digest of the data", lambda: fingerprint.data_digest(loaders)[1])
        )
        if self._standing_by:
            for tracked in self.tracked:
                tracked.stand_by()
        self._stand_ins.enter_context(self._internals.iterating(self.tracked, self._iterator_made, self._fetching))

    def validation_begins(self) -> None:
        self._best_effort.run(PLACE, lambda: self._order.watch(self._loaders()))

    def load_validation_data(self, load: Callable[[], None]) -> None:
        load()
        for number, loader in enumerate(self._internals.validation_loaders()):
            if not any(tracked.loader is loader for tracked in self.tracked):
                self._best_effort.run(PLACE, lambda: self._evaluations.meet(number, loader))  # noqa: B023

    def _loaders(self) -> list[Any]:
        return [*self._internals.train_loaders(), *self._internals.validation_loaders()]

    def _stateful(self, loader: object) -> bool:
        return any(tracked.stateful for tracked in self.tracked if tracked.loader is loader)

    def close(self) -> None:
        self._release()
        self._evaluations.release()

    def _release(self) -> None:
        self._stand_ins.close()
        for tracked in self.tracked:
            tracked.release()

    def capture(self) -> dict[str, Any]:
        place, is_over = self._before_fetch or self._positions(), self._internals.epoch_is_over()
        return {
            **place,
            "positions": [one.completes(position, is_over) for one, position in zip(self.tracked, place["positions"])],
            "loaded": self._loaded,
            "batch_sizes": self._batch_sizes(),
            "now": [generators.take(loader) for loader in self._loaders()],
            "order": [self._order.take(loader, self._stateful(loader)) for loader in self._loaders()],
            "first_data": self._first_data,
            "validates": bool(self._internals.validation_loaders()),
            "validation_loaded_in": self._internals.validation_loaded_in,
            "evaluations": self._evaluations.capture(),
        }

    def prepare(self, saved: dict[str, Any] | None) -> None:
        """Make the loaders as they were made before, but start nothing."""
        loaded: dict[str, Any] = saved["loaded"] if saved else {"epoch": self._trainer.current_epoch, "random": None}
        self._internals.drop_loaders()
        self._best_effort.run("the random state", lambda: generators.put(loaded["random"] or {}))
        if (attributes := self._fit.state.attributes) and (kept := loaded.get("attributes")):
            self._best_effort.run(PLACE, lambda: attributes.restore_one(kept))
        self._standing_by = True
        self._internals.load_data_as_in(loaded["epoch"])
        self._standing_by = False

    def restore_end(self, saved: dict[str, Any]) -> None:
        """Leave the loaders as a finished fit left them, for the next fit that uses them."""
        self.prepare(saved)
        self._internals.validation_loaders(set_up=_validates(saved))
        self._put_now(saved, self._loaders())

    def wake(self, resume: Resume) -> None:
        """After `prepare`, and before the hooks for the start of training."""
        saved, fit = resume.saved(LOADERS), self._fit
        self._saved, self._ranks_before = saved, resume.state.ranks if resume.state else fit.group.size
        if saved and self._is_resized(saved):
            resume.report(LOADERS, RESIZED)
        elif saved and len({saved.get("first_data"), self._first_data} - {None}) > 1:
            if not resume.is_lost_for(OTHER_DATA):
                fit.group.say(
                    "warning: the data has changed since the checkpoint; if a split was drawn anew, give it a seed"
                )
            resume.report(LOADERS, OTHER_DATA)
        replays_all = fit.replay.of_all_passes(resume, saved["positions"] if saved else [])
        if saved and not self._is_resized(saved):
            self._best_effort.run(PLACE, lambda: self._wake(saved, None, replays_all))

    def restore(self) -> list[str]:
        """Go to the saved place, and leave the random state as it was there. Returns what is approximate."""

        def go_there(saved: dict[str, Any]) -> list[str]:
            if self._is_resized(saved):
                self._wake(saved := self._rescaled(saved, self._ranks_before), False)
            lost = self._evaluations.restore(_evaluations(saved))
            self._internals.validation_loaders(set_up=_validates(saved))
            if "validation_loaded_in" in saved:
                self._internals.validation_loaded_in = saved["validation_loaded_in"]
            return [*lost, *self._go_to(saved, self._internals.epoch_is_over(), self._loaders())]

        return self._or_start_over(go_there)

    def go_back(self, replays: bool) -> None:
        """Once more, for the batch that has just been fetched."""

        def go_there(saved: dict[str, Any]) -> list[str]:
            self._wake(saved, replays)
            return self._go_to(saved, False, self._internals.train_loaders())

        self._or_start_over(go_there)

    def _or_start_over(self, go_there: Callable[[dict[str, Any]], list[str]]) -> list[str]:
        saved = self._saved
        if saved is not None and (lost := self._best_effort.run(PLACE, lambda: go_there(saved))) is not None:
            return lost
        self._resuming = None
        for tracked in self.tracked:
            tracked.start_over()
        self._internals.restart_fetching()
        return ["the loaders begin this epoch again"]

    def _wake(self, saved: dict[str, Any], replays: bool | None, replays_all: bool = False) -> None:
        for tracked, position in zip(self.tracked, saved["positions"]):
            tracked.dropped = lambda: self._fit.heartbeat.beat(Work.STARTING)
            tracked.wake(position, self._fit.replay.comes_first(tracked) if replays is None else replays, replays_all)

    def _put_now(self, saved: dict[str, Any], loaders: list[Any]) -> None:
        for loader, kept in zip(loaders, saved.get("order", [])):
            self._order.put(kept, loader, self._stateful(loader))
        for loader, snapshot in zip(loaders, saved["now"]):
            generators.put(snapshot, loader)

    def _go_to(self, saved: dict[str, Any], is_over: bool, loaders: list[Any]) -> list[str]:
        lost = [why for one, position in zip(self.tracked, saved["positions"]) for why in one.go_to(position, is_over)]
        self._resuming = saved
        self._internals.restart_fetching()
        found = generators.take()
        self._put_now(saved, loaders)
        shared = generators.differences(found, saved["now"][0])
        if any(tracked.drew_from & shared for tracked in self.tracked):
            lost.append("a loader and the model draw from one global generator, so this epoch's order may differ")
        return lost

    def _is_resized(self, saved: dict[str, Any]) -> bool:
        return (saved["batch_sizes"], self._ranks_before) != (self._batch_sizes(), self._trainer.world_size)

    def _batch_sizes(self) -> list[int | None]:
        # Lightning rebuilds some loaders around their batch sampler.
        samplers = [getattr(tracked.loader, "batch_sampler", None) for tracked in self.tracked]
        return [getattr(sampler, "batch_size", None) for sampler in samplers]

    def _rescaled(self, saved: dict[str, Any], ranks_before: int) -> dict[str, Any]:
        """About as many samples as before count as done."""
        trainer, internals = self._trainer, self._internals
        before, now = (saved["batch_sizes"][0] or 1) * ranks_before, (self._batch_sizes()[0] or 1) * trainer.world_size
        done = min(internals.batches_done() * before // now, trainer.num_training_batches)
        done -= done % trainer.accumulate_grad_batches if done < trainer.num_training_batches else 0
        internals.set_batches_done(done)
        first = saved["positions"][0]
        positions = [
            estimated(position, min(done, position["count"] * before // now))
            for position in (saved["positions"] + [first] * len(self.tracked))[: len(self.tracked)]
        ]
        return {**saved, "positions": positions, "cycle": {}, "prefetch_random": None}

    def _positions(self) -> dict[str, Any]:
        return {"positions": [tracked.position() for tracked in self.tracked], "cycle": self._internals.cycle()}

    def _iterator_made(self) -> None:
        self._before_fetch = None
        if self._resuming is not None:
            self._internals.set_cycle(self._resuming["cycle"])
            generators.put(self._resuming.get("prefetch_random") or {})
            self._resuming = None

    def _fetching(self) -> None:
        # The batch that Lightning holds in hand is fetched again on resume.
        # A single plain loader gets back to this random state by skipping ahead, which saves a copy each step.
        needed = len(self.tracked) > 1 or self.tracked[0].stateful
        self._before_fetch = self._best_effort.run(
            PLACE, lambda: {**self._positions(), "prefetch_random": generators.take() if needed else None}
        )


def _validates(saved: dict[str, Any]) -> bool:
    return bool(saved.get("validates", saved.get("validation_workers")))


def _evaluations(saved: dict[str, Any]) -> dict[object, Any]:
    """Formats 1 and 2 knew only which had persistent workers."""
    started = (number for number, one in enumerate(saved.get("validation_workers", ())) if one)
    return dict(saved.get("evaluations") or {number: {"states": {}} for number in started})
