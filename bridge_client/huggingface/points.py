"""What a train() does at a safe point: stop, or save and go on. And the check of the batch after a save."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Callable, NoReturn

from bridge_client._protocol import environment
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import Interrupted
from bridge_client._protocol.work import Work
from bridge_client._ranks.group import Group
from bridge_client._session import verdict
from bridge_client._session.connection import Connection
from bridge_client._session.trace import Trace
from bridge_client._state.best_effort import PLACE, BestEffort
from bridge_client.huggingface import files, marks
from bridge_client.huggingface.batches import Batches
from bridge_client.huggingface.progress import Progress
from bridge_client.huggingface.resume import Resume
from bridge_client.huggingface.saves import Saves


class Points:
    """All ranks make the same calls."""

    def __init__(
        self, trainer: Any, loop: Connection, group: Group, saves: Saves, best_effort: BestEffort, resume: Resume | None
    ) -> None:
        self.loop, self.group, self.saves, self.best_effort = loop, group, saves, best_effort
        self.batches = Batches(trainer, best_effort, self._fetched)
        self.progress = Progress(trainer, self.batches, best_effort)
        # Until its first batch has been checked.
        self.resume = resume
        self.trace: Trace | None = None
        if request := os.environ.get(environment.COMPARE):
            self.trace = Trace(
                trainer.model, lambda: trainer.state.global_step, group.rank, loop.stage, best_effort, request
            )
        # No checkpoint has them. Before version 5, those of a stream's last batches go into the next epoch's step.
        self.holds_gradients = False
        self._trainer = trainer
        self._before_evaluation: tuple[bytes | None, list[str] | None] | None = None

    def between_steps(self) -> None:
        loop, group, saves, trace = self.loop, self.group, self.saves, self.trace
        if self.holds_gradients:
            return
        if trace is not None:
            if not trace.running and (not trace.after_save or loop.stop_requested(group)):
                if saves.unsaved:
                    saves.save(group, self.progress.capture())
                trace.begin()
        elif loop.stop_requested(group):
            self._stop(self.progress.capture, in_turn=True)
        elif loop.save_requested(group) and saves.unsaved and saves.are_worth_it(group):
            saves.save_and_go_on(group, self.progress.capture())

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """A stop in here saves the state from before, and the resume evaluates again."""
        trainer = self._trainer
        # A subclass may give the ranks different numbers of batches.
        homes = (getattr(trainer, name).__module__ for name in ("evaluate", "evaluation_loop"))
        in_step = self.group.size == 1 or all(home.startswith("transformers.") for home in homes)
        if in_step and self.trace is None and not (self.holds_gradients or files.is_sharded(trainer)):
            progress = self.progress.capture(then_saves=trainer.control.should_save)
            self._before_evaluation = progress, self.saves.weights()
        yield
        self._before_evaluation, self.saves.unsaved = None, True

    def in_an_evaluation(self) -> None:
        self.loop.heartbeat.beat(Work.EVALUATION)
        if self._before_evaluation is not None and self.loop.stop_requested(self.group):
            (progress, weights), self._before_evaluation = self._before_evaluation, None
            # Averaged weights may have been swapped in.
            if self.group.all(weights == self.saves.weights()):
                self._stop(lambda: progress, in_turn=False)

    def on_the_way_back(self) -> None:
        """A stream may take long to get to its place."""
        self.loop.heartbeat.beat(Work.STARTING)
        if self.trace is None and self.loop.stop_requested(self.group):
            self.leave(self._trainer.state.global_step)

    def give_verdict(self, first_batch: str | None) -> None:
        resume, self.resume = self.resume, None
        if resume is not None:
            self.group.say(resume.verdict(self.group, first_batch))

    def leave(self, step: int | None) -> NoReturn:
        self.loop.request(self.group, Checkpoint("", step), self.saves.store.newest_path)
        self.loop.close(self.group, done=False)
        raise Interrupted

    def _stop(self, capture: Callable[[], bytes | None], in_turn: bool) -> NoReturn:
        """`in_turn` says that a training batch would be fetched next."""
        if self.saves.unsaved:
            self.saves.save(self.group, capture())
        # After the save, which a slow or broken loader must not cost.
        if self.saves.owes_next_batch or self.resume is not None:
            self._check(self.best_effort.run(PLACE, self.batches.peek), in_turn)
        self.leave(self._trainer.state.global_step)

    def _fetched(self, batch: Any) -> None:
        if self.trace is not None and self.trace.running:
            self.trace.batch(marks.plain(batch))
        if self.saves.owes_next_batch or self.resume is not None:
            self._check(batch, in_turn=True)

    def _check(self, batch: Any, in_turn: bool) -> None:
        found = verdict.of_batch(self.group, marks.plain(batch), self.best_effort)
        self.give_verdict(found if in_turn else "")
        owed, self.saves.owes_next_batch = self.saves.owes_next_batch, False
        if owed and found:
            self.loop.report(self.group, "UNSPECIFIED", next_batch=found if in_turn else verdict.OUT_OF_TURN + found)

    @contextlib.contextmanager
    def training_on(self, hook: str) -> Iterator[None]:
        """Scripts answer a warning with `should_training_stop`, which would make a half-trained model the result."""
        trainer, group = self._trainer, self.group
        before = trainer.control.should_training_stop
        yield
        if before or not trainer.control.should_training_stop or trainer.state.global_step >= trainer.state.max_steps:
            return
        topic = f"should-stop/{trainer.state.global_step}/{self.batches.place.batches}/{hook}"
        heard = self.loop.listen().was_passed_on
        if not self.progress.has_converged() and group.any_rank(
            topic, heard, lambda: 15 if group.peek("signal") else 1
        ):
            trainer.control.should_training_stop = False

    @contextlib.contextmanager
    def keep_training(self) -> Iterator[None]:
        """The same, where the script's handler sets it."""
        before, holdings = self._trainer.control.should_training_stop, self.progress.holdings
        try:
            with holdings.around_a_handler() if holdings else contextlib.nullcontext():
                yield
        finally:
            self._trainer.control.should_training_stop = before
