"""Moves a fit's safe points to where it can be taken up exactly, and shows it each batch before any hook does."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from bridge_client._session.fit import Fit
from bridge_client._state import shards
from bridge_client.lightning import internals, loggers
from bridge_client.lightning.exact.place import Place


def why_not(trainer: Any) -> str:
    """Why this Lightning gets no exact layer; empty where it does."""
    known = internals.Internals(trainer)
    version, lacking = known.package().__version__, known.lacking()
    return f"this Lightning {version} has no `trainer.{lacking[0]}`" if lacking else ""


class Exact:
    def __init__(self, trainer: Any, fit: Fit) -> None:
        self._trainer, self._fit, self._internals = trainer, fit, internals.Internals(trainer)
        self.place = Place(trainer, self._internals, fit)
        # Of the place where a longer fit would go on.
        self.end: dict[str, Any] = {}
        self._is_the_fit: Callable[[], bool] = bool
        self._step_at_fetch = -1

    def follow_the_data(self, patches: contextlib.ExitStack) -> None:
        """Before `configure_optimizers`, where `estimated_stepping_batches` makes the loaders and their iterator."""
        data = self.place.data
        patches.enter_context(self._internals.wrap("load data", data.load_data))
        patches.enter_context(self._internals.wrap("loader ready", data.loader_ready))
        patches.enter_context(self._internals.wrap("validation data", data.load_validation_data))
        patches.callback(data.close)

    def attach(self, patches: contextlib.ExitStack, is_the_fit: Callable[[], bool]) -> None:
        """`is_the_fit` says no during the sanity check and a tuner's trials."""
        self._is_the_fit = is_the_fit
        for patch in (
            self._internals.wrap("train batch", self._train_batch),
            self._internals.wrap("validation", self._validation),
            self._internals.wrap("epoch end", self._epoch_ends),
            self._internals.wrap("training end", self._training_ends),
        ):
            patches.enter_context(patch)
        patches.callback(setattr, self, "_is_the_fit", bool)

    def start_afresh(self) -> None:
        """Loaders that an earlier call of the trainer has made are not tracked."""
        if not (self._internals.data_is_due() or self.place.data.tracked):
            self._internals.drop_loaders()

    def could_resume_in_this_hook(self) -> bool:
        """If not, the run is better served by an older checkpoint."""
        return not self.place.limits(self.in_a_hook())

    def in_a_hook(self) -> dict[str, Any]:
        """The facts of a save by ModelCheckpoint."""
        hook = str(self._internals.current_hook())
        has_stepped = self._trainer.global_step != self._step_at_fetch or hook == "on_train_epoch_end"
        facts = {"place": hook, "between_steps": self._internals.holds_no_gradients(has_stepped)}
        if self._internals.loads_into_a_template():
            facts["stepped"] = shards.stepped(self._trainer.optimizers, keeps_made_up=True)
        return facts

    def _train_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        trainer, fit, step = self._trainer, self._fit, self._trainer.global_step
        # Where the last batch made no optimizer step, gradients are accumulating.
        has_stepped = step != self._step_at_fetch or not trainer.optimizers
        if self._internals.holds_no_gradients(has_stepped) and self._is_the_fit():
            fit.safe_point(place="fetch")
        self._step_at_fetch, stopping = step, trainer.should_stop
        fit.step_fetched()
        if fit.wants_the_batch:
            with self._internals.wrap("batch fetched", self._batch_fetched):
                fit.fetch(lambda: advance(fetcher))
        else:
            advance(fetcher)
        if trainer.should_stop and not stopping:
            fit.stop_was_set(f"{trainer.current_epoch}/{trainer.fit_loop.total_batch_idx}")

    def _batch_fetched(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        self._fit.batch_fetched(batch)
        return convert(batch)

    def _validation(self, run: Callable[[], Any]) -> Any:
        if not self._is_the_fit():
            return run()
        fit = self._fit
        self.place.data.validation_begins()
        is_between_steps = self._internals.holds_no_gradients(self._trainer.global_step != self._step_at_fetch)
        held_back = loggers.held_back(self._trainer, lambda: fit.may_stop_in_evaluation)
        with fit.evaluating(is_between_steps, place="validation"), held_back:
            return run()

    def _epoch_ends(self, end: Callable[[], None]) -> None:
        trainer = self._trainer
        is_last = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if is_last and self._is_the_fit() and not self._internals.epoch_is_over():
            hooked = any(
                internals.overrides(one, "on_train_epoch_end") for one in (trainer.lightning_module, *trainer.callbacks)
            )
            self._could_go_on("fetch", ran_early=hooked or (trainer.should_stop and trainer.enable_validation))
        end()

    def _training_ends(self, end: Callable[[], None]) -> None:
        if self._is_the_fit():
            self._fit.training_ends()
            self._could_go_on("end", ran_early=False)
        end()

    def _could_go_on(self, place: str, ran_early: bool) -> None:
        if not self.end:
            self.end = {"epochs": self._internals.epochs_done()}
            self._fit.could_go_on_here(place=place, has_ended_its_epoch=ran_early)
