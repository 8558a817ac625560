"""Moves a fit's safe points to where it can be taken up exactly, and checks the batch that comes after each save."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable, NoReturn

from bridge_client._protocol import environment
from bridge_client._ranks.group import Group
from bridge_client._session import verdict
from bridge_client._session.trace import Trace
from bridge_client._state import digests
from bridge_client._state.best_effort import PLACE
from bridge_client.lightning import internals, loggers
from bridge_client.lightning.exact.place import Place
from bridge_client.lightning.fit import Fit


def why_not(trainer: Any) -> str:
    """Why this Lightning gets no exact layer; empty where it does."""
    known = internals.Internals(trainer)
    version, (oldest, newest) = known.package().__version__, internals.TESTED
    if not oldest <= tuple(int(part) for part in version.split(".")[:2]) <= newest:
        return f"Lightning {version} is not one of {oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]}, which it knows"
    return "" if known.complete() else f"the loops of this Lightning {version} are not those that it knows"


class Exact:
    def __init__(self, fit: Fit, replay: bool) -> None:
        self._fit, self._session, self._best_effort = fit, fit.session, fit.best_effort
        self._trainer, self._internals = fit.session.trainer, fit.session.internals
        self.place = Place(self._trainer, self._internals, replay, fit.best_effort)
        self._trace: Trace | None = None
        self._step_at_fetch = -1
        # From the start of the validation under way: the state to save, and a digest of the weights.
        self._before_validation: bytes | None = None
        self._weights: list[str] | None = None
        self._first_validation_batch = False

    def attach(self) -> None:
        session, data = self._session, self.place.data
        session.wrap("load data", data.load_data)
        session.wrap("loader ready", data.loader_ready)
        session.wrap("train batch", functools.partial(self._train_batch, session.group))
        session.wrap("validation", self._validation)
        session.wrap("epoch end", functools.partial(self._epoch_ends, session.group))
        session.wrap("training end", functools.partial(self._training_ends, session.group))
        session.patches.callback(data.release)
        if request := os.environ.get(environment.COMPARE):
            module, rank = self._trainer.lightning_module, self._trainer.global_rank
            self._trace = Trace(
                module, lambda: self._trainer.global_step, rank, session.loop.stage, self._best_effort, request
            )
            session.wrap("backward", self._trace.backward)

    def start_afresh(self) -> None:
        """Loaders that an earlier call of the trainer has made are not tracked."""
        if not self._internals.data_is_due():
            self._internals.drop_loaders()

    # Training

    def _train_batch(self, group: Group, advance: Callable[[Any], None], fetcher: Any) -> None:
        trainer, fit, step = self._trainer, self._fit, self._trainer.global_step
        # Where the last batch made no optimizer step, gradients are accumulating.
        if self._internals.holds_no_gradients(step != self._step_at_fetch or not trainer.optimizers) and fit.depth == 1:
            if self._trace is not None:
                self._follow(group, self._trace)
            elif self._session.stop_requested(group):
                fit.stop(group, self.place.capture("fetch", True), in_turn=True)
            elif self._session.loop.save_requested(group):
                fit.saves.save_and_go_on(group, lambda: self.place.capture("fetch", True))
        self._step_at_fetch, fit.saves.unsaved = step, True
        stopping = trainer.should_stop
        if fit.verdict or fit.saves.owes_next_batch or self._trace:
            with self._internals.wrap("batch fetched", functools.partial(self._batch_fetched, group)):
                advance(fetcher)
        else:
            advance(fetcher)
        if trainer.should_stop and not stopping:
            fit.undo_stop_for_a_warning(group)

    def _batch_fetched(self, group: Group, convert: Callable[[Any], Any], batch: Any) -> Any:
        if self._trace and self._trace.running:
            self._trace.batch(batch)
        if self._fit.verdict or self._fit.saves.owes_next_batch:
            found = verdict.of_batch(group, batch, self._best_effort)
            self._fit.give_verdict(group, found)
            self._tell_next_batch(group, found)
        return convert(batch)

    def look_ahead(self, group: Group, in_turn: bool) -> None:
        """At a stop, fetch the batch that a resume must begin with."""
        own = self._best_effort.run(PLACE, self.place.data.own_order)
        if in_turn or group.any(own):
            found = verdict.of_batch(group, self._best_effort.run(PLACE, self._internals.peek), self._best_effort)
            self._tell_next_batch(group, found if in_turn or not found else verdict.OUT_OF_TURN + found)

    def _tell_next_batch(self, group: Group, found: str) -> None:
        owed, self._fit.saves.owes_next_batch = self._fit.saves.owes_next_batch, False
        if owed and found:
            self._session.loop.report(group, "UNSPECIFIED", next_batch=found)

    def capture_in_hook(self) -> bytes | None:
        """For a save by ModelCheckpoint."""
        hook = str(self._internals.current_hook())
        return self.place.capture(
            hook, self._trainer.global_step != self._step_at_fetch or hook == "on_train_epoch_end"
        )

    def _epoch_ends(self, group: Group, end: Callable[[], None]) -> None:
        saves = self._fit.saves
        if self._fit.depth == 1 and saves.finished.epoch_is_cut_short() and saves.are_worth_it(group):
            saves.finished.note_place("fetch")
        end()

    def _training_ends(self, group: Group, end: Callable[[], None]) -> None:
        if self._trace and self._trace.running:
            self._fit.give_verdict(group)
            self._end_trace(group, self._trace)
        if self._fit.depth == 1 and self._fit.saves.are_worth_it(group):
            self._fit.saves.finished.note_place("end")
        end()

    # Validation

    def _validation(self, run: Callable[[], Any]) -> Any:
        if self._fit.depth != 1:
            return run()
        session = self._session
        self.place.data.validation_begins()
        # A stop in mid-validation saves this state, so that the validation runs again from its start.
        is_between_steps = self._internals.holds_no_gradients(self._trainer.global_step != self._step_at_fetch)
        may_stop = is_between_steps and self._trace is None and not session.silent
        self._before_validation = self.place.capture("validation", True) if may_stop else None
        self._weights, self._first_validation_batch = None if session.silent else self._probe(), True
        with loggers.held_back(self._trainer, lambda: session.batches_left > 0):
            result = run()
        self._before_validation, self._weights, self._fit.saves.unsaved = None, None, True
        return result

    def may_stop_in_validation(self, group: Group) -> bool:
        # One rank alone may have failed to capture its state.
        return group.all(self._before_validation is not None)

    def before_validation_batch(self, group: Group) -> bytes | None:
        """The state that a stop here would save."""
        first, self._first_validation_batch = self._first_validation_batch, False
        if first and self._session.batches_left and self.weights_swapped(group):
            self._session.batches_left = 0
        return self._before_validation

    def weights_swapped(self, group: Group) -> bool:
        """Whether a hook has swapped in other weights, as averaging does for validation."""
        return group.any(self._weights is not None and self._weights != self._probe())

    def _probe(self) -> list[str] | None:
        return self._best_effort.run(
            "a digest of the weights", lambda: digests.of_weights(self._trainer.lightning_module)
        )

    # For `rehearse --compare`

    @property
    def trains_in_vain(self) -> bool:
        """These steps are trained again, and must leave nothing behind."""
        return bool(self._trace and self._trace.running and self._trace.after_save)

    def _follow(self, group: Group, trace: Trace) -> None:
        if trace.running:
            trace.step_taken()
            if trace.is_over:
                self._end_trace(group, trace)
        elif not trace.after_save:
            trace.begin()
        elif self._session.stop_requested(group):
            if self._fit.saves.unsaved:
                self._fit.saves.save(group, self.place.capture("fetch", True))
            for callback in self._trainer.checkpoint_callbacks:
                self._session.patches.enter_context(self._internals.silence_checkpointer(callback))
            trace.begin()

    def _end_trace(self, group: Group, trace: Trace) -> NoReturn:
        trace.step_taken()
        self._session.leave(group, step=None)
