"""The place of all of a fit()'s loaders, on one rank."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from bridge_client._protocol.fingerprints import OTHER_DATA
from bridge_client._session.resume import RESIZED
from bridge_client._state import generators, order
from bridge_client._state.best_effort import PLACE, BestEffort
from bridge_client._state.loaders import Tracked, has_persistent_workers, unvouched
from bridge_client.lightning import fingerprint
from bridge_client.lightning.internals import Internals


class Data:
    def __init__(self, trainer: Any, internals: Internals, replay: bool, best_effort: BestEffort) -> None:
        self._trainer = trainer
        self._internals = internals
        self._replay = replay
        self._best_effort = best_effort
        self._order = order.Order()
        self._first_data: str | None = None
        self._tracked: list[Tracked] = []
        self._loaded: dict[str, Any] = {}
        self._stand_ins = contextlib.ExitStack()
        self._standing_by = False
        self._before_fetch: dict[str, Any] | None = None
        self._resuming: dict[str, Any] | None = None

    def load_data(self, load: Callable[[], None]) -> None:
        """Wraps the call of `train_dataloader()`, which may itself draw random numbers."""
        if self._internals.data_is_due():
            self._loaded = {
                "epoch": self._trainer.current_epoch,
                "random": self._best_effort.run(PLACE, generators.take),
            }
        load()

    def loader_ready(self, load_states: Callable[[], None]) -> None:
        load_states()
        self.release()
        loaders = self._internals.train_loaders()
        self._tracked = [Tracked(loader, self._replay, self._order, self._best_effort) for loader in loaders]
        self._best_effort.run(PLACE, lambda: self._order.watch(self._loaders()))
        # The fit's fingerprint covers loaders that it was given. Those made for a later epoch bear traces of training.
        passed_over = self._loaded.get("epoch") or not hasattr(self._internals.data_sources()[0], "train_dataloader")
        self._first_data = (
            None
            if passed_over
            else self._best_effort.run("a digest of the data", lambda: fingerprint.data_digest(loaders)[1])
        )
        if self._standing_by:
            for tracked in self._tracked:
                tracked.stand_by()
        self._stand_ins.enter_context(self._internals.iterating(self._tracked, self._iterator_made, self._fetching))

    def validation_begins(self) -> None:
        self._best_effort.run(PLACE, lambda: self._order.watch(self._loaders()))

    def own_order(self) -> list[str]:
        return [name for tracked in self._tracked for name in order.own_order(tracked.loader)]

    def _loaders(self) -> list[Any]:
        return [*self._internals.train_loaders(), *self._internals.validation_loaders()]

    def _stateful(self, loader: object) -> bool:
        return any(tracked.stateful for tracked in self._tracked if tracked.loader is loader)

    def release(self) -> None:
        self._stand_ins.close()
        # Left to the garbage collector, each worker would take five seconds to end.
        for tracked in self._tracked:
            tracked.stand_by()

    def capture(self) -> dict[str, Any]:
        validation = self._internals.validation_loaders()
        return {
            **(self._before_fetch or self._positions()),
            "loaded": self._loaded,
            "batch_sizes": self._batch_sizes(),
            "now": [generators.take(loader) for loader in self._loaders()],
            "order": [self._order.take(loader, self._stateful(loader)) for loader in self._loaders()],
            "first_data": self._first_data,
            # PyTorch keeps a persistent loader's workers in this attribute.
            "validation_workers": [getattr(loader, "_iterator", None) is not None for loader in validation],
        }

    def prepare(self, saved: dict[str, Any] | None) -> None:
        """Make the loaders as they were made before, but start nothing."""
        loaded: dict[str, Any] = saved["loaded"] if saved else {"epoch": self._trainer.current_epoch, "random": None}
        self._internals.drop_loaders()
        self._best_effort.run("the random state", lambda: generators.put(loaded["random"] or {}))
        self._standing_by = True
        self._internals.load_data_as_in(loaded["epoch"])
        self._standing_by = False

    def restore_end(self, saved: dict[str, Any]) -> None:
        """Leave the loaders as a finished fit left them, for the next fit that uses them."""
        self.prepare(saved)
        self._internals.validation_loaders(set_up=bool(saved["validation_workers"]))
        self._put_now(saved)

    def restore(self, saved: dict[str, Any] | None, ranks_before: int) -> list[str]:
        """Go to the saved place, and leave the random state as it was there. Returns what is approximate."""
        notes = None if saved is None else self._best_effort.run(PLACE, lambda: self._go_to(saved, ranks_before))
        if notes is not None:
            return notes
        self._resuming = None
        for tracked in self._tracked:
            tracked.start_over()
        self._internals.restart_fetching()
        return ["the loaders begin this epoch again"]

    def _put_now(self, saved: dict[str, Any]) -> None:
        for loader, kept in zip(self._loaders(), saved.get("order", [])):
            self._order.put(kept, loader, self._stateful(loader))
        for loader, snapshot in zip(self._loaders(), saved["now"]):
            generators.put(snapshot, loader)

    def _go_to(self, saved: dict[str, Any], ranks_before: int) -> list[str]:
        notes = []
        if (saved["batch_sizes"], ranks_before) != (self._batch_sizes(), self._trainer.world_size):
            notes.append(RESIZED)
            saved = self._rescaled(saved, ranks_before)
        elif len({saved.get("first_data"), self._first_data} - {None}) > 1:
            notes.append(OTHER_DATA)
        validation = self._internals.validation_loaders(set_up=bool(saved["validation_workers"]))
        for loader, running in zip(validation, saved["validation_workers"]):
            if running and has_persistent_workers(loader):
                iter(loader)
        over = self._internals.epoch_is_over()
        for tracked, position in zip(self._tracked, saved["positions"]):
            tracked.go_to(position, over)
        self._resuming = saved
        self._internals.restart_fetching()

        found = generators.take()
        self._put_now(saved)
        shared = generators.differences(found, saved["now"][0])
        for tracked, position in zip(self._tracked, saved["positions"]):
            if tracked.drew_from & shared:
                notes.append("a loader and the model draw from one global generator, so this epoch's order may differ")
            for name in unvouched(tracked.loader) if tracked.stateful else []:
                notes.append(f"{name} restores its own state, which may leave something out, such as a shuffle buffer")
            if getattr(tracked.loader, "num_workers", 0) and not tracked.stateful:
                if has_persistent_workers(tracked.loader) and position["born"] is not position["made"]:
                    notes.append("random numbers drawn inside persistent workers, if any, start afresh")
                elif tracked.skipped_by_index and position["count"]:
                    notes.append("random augmentation inside workers, if any, differs in this epoch (see replay=True)")
        return notes

    def _batch_sizes(self) -> list[int | None]:
        # Lightning rebuilds some loaders around their batch sampler.
        samplers = [getattr(tracked.loader, "batch_sampler", None) for tracked in self._tracked]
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
            {**position, "count": min(done, position["count"] * before // now), "state": None}
            for position in (saved["positions"] + [first] * len(self._tracked))[: len(self._tracked)]
        ]
        return {**saved, "positions": positions, "cycle": {}, "prefetch_random": None}

    def _positions(self) -> dict[str, Any]:
        return {"positions": [tracked.position() for tracked in self._tracked], "cycle": self._internals.cycle()}

    def _iterator_made(self) -> None:
        self._before_fetch = None
        if self._resuming is not None:
            self._internals.set_cycle(self._resuming["cycle"])
            generators.put(self._resuming.get("prefetch_random") or {})
            self._resuming = None

    def _fetching(self) -> None:
        # The batch that Lightning holds in hand is fetched again on resume.
        # A single plain loader gets back to this random state by skipping ahead, which saves a copy each step.
        needed = len(self._tracked) > 1 or self._tracked[0].stateful
        self._before_fetch = self._best_effort.run(
            PLACE, lambda: {**self._positions(), "prefetch_random": generators.take() if needed else None}
        )
