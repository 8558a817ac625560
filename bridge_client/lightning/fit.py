"""One fit(): where it resumes, and where it stops. This is the base, which works on any Lightning."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Callable, NoReturn

from bridge_client._identity.fingerprint import draw_anew
from bridge_client._patches import nothing
from bridge_client._protocol import fingerprints
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.work import Work
from bridge_client._ranks.group import Group
from bridge_client._session.verdict import Verdict
from bridge_client._state import code
from bridge_client._state.best_effort import BestEffort
from bridge_client.lightning import loggers, marks
from bridge_client.lightning.finished import Finished
from bridge_client.lightning.resume import Resume
from bridge_client.lightning.saves import Saves, owner_of, read_note
from bridge_client.lightning.session import Session

if TYPE_CHECKING:
    from bridge_client.lightning.exact import Exact


class Fit:
    """`exact` is the layer on top, where the callback has added it. It then takes over the safe points."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.best_effort = BestEffort(speaks=lambda: bool(session.trainer.is_global_zero))
        self.saves = Saves(session, self.best_effort)
        self.exact: Exact | None = None
        # Of a resume, until the first batch has been checked.
        self.verdict: Verdict | None = None
        # Above 1 while a tuner's callback runs the same loop for its trials.
        self.depth = 0
        self._trainer = session.trainer
        self._resume: Resume | None = None
        self._last_step = 0

    def begin(self) -> None:
        session, loop = self.session, self.session.loop
        self._marks = marks.Marks(self._trainer, loop.stage, self.best_effort)
        session.begin(self._marks.message, session.search.awaits(fingerprints.kind_of(loop.stage, self._marks.marks)))
        if not loop.active:
            return
        session.wrap("install handlers", self._loop_begins)
        if not session.silent:
            self._find_checkpoint(session.group)

    def batch_ended(self, group: Group) -> None:
        """The base's safe point, unless gradients are accumulating."""
        step, self.saves.unsaved = self._trainer.global_step, True
        stepped, self._last_step = step != self._last_step, step
        if self.session.internals.holds_no_gradients(stepped) and self.depth <= 1:
            if self.session.stop_requested(group):
                self.stop(group, None)
            if self.session.loop.save_requested(group):
                self.saves.save_and_go_on(group, lambda: None)

    def evaluation_begins(self, group: Group, batches: Any) -> None:
        self.session.batches_left = 0
        if self._trainer.sanity_checking or (self.exact and self.exact.may_stop_in_validation(group)):
            self.session.evaluation_begins(group, batches)

    def evaluation_batch(self, group: Group) -> None:
        state = self.exact.before_validation_batch(group) if self.exact else None
        if self.session.stops_at_this_batch(group):
            self.stop(group, state)

    def stop(self, group: Group, state: bytes | None, in_turn: bool = False) -> NoReturn:
        """`state` is this rank's for an exact resume. `in_turn` says that a training batch would be fetched next."""
        self.give_verdict(group)
        if self.saves.unsaved:
            self.saves.save(group, state)
            if self.exact:
                # After the save, which a slow or broken loader must not cost.
                self.exact.look_ahead(group, in_turn)
        self.session.leave(group, self._trainer.global_step)

    def give_verdict(self, group: Group, first_batch: str = "") -> None:
        waiting, self.verdict = self.verdict, None
        if waiting is not None:
            group.say(waiting.line(group, first_batch))

    def abort(self, error: BaseException) -> None:
        try:
            if self.verdict is not None and self.session.group.rank == 0:
                # The other ranks may be anywhere.
                self.give_verdict(Group())
            if self.exact and self.session.loop.active:
                self.session.internals.stop_workers()
        finally:
            self.session.abort(error)

    def _find_checkpoint(self, group: Group) -> None:
        session, store, match = self.session, self.session.store, self.session.loop.match or {}
        if session.loop.unreachable:
            raise BridgeError(session.loop.unreachable)
        if store.known or not session.search.under_way:
            store.folder(group)
        found = store.newest_good(group, may_be_gone=bool(match.get("left_behind")))
        session.loop.training_begins((found.step or 0) if found else 0)
        if found is not None:
            self._take_up(group, found, match)
        elif match.get("repeats_start"):
            draw_anew(group, session.loop.stage)

    def _take_up(self, group: Group, found: Checkpoint, match: dict[str, Any]) -> None:
        if not self.session.internals.has("choose checkpoint"):
            raise BridgeError(f"this Lightning cannot be told to resume; pass ckpt_path={found.path!r} in a new job")
        note = read_note(found)
        if (not match or match.get("unmarked")) and note.get("owner") not in (
            None,
            own := owner_of(group, self._trainer),
        ):
            raise BridgeError(
                f"{found.path} belongs to {note['owner']}, and this fit() is of {own}; "
                "give each fit() its own name with stage= or REQUEUE_BRIDGE_STAGE"
            )
        self.best_effort.run(loggers.PART, lambda: loggers.return_to(self._trainer, note.get("loggers", [])))
        self._resume = Resume(
            self._trainer, found, match, self.exact.place if self.exact else None, self.best_effort, group.say
        )
        self.session.wrap("choose checkpoint", self._resume.choose)

    def _loop_begins(self, install_handlers: Callable[[], None]) -> None:
        """Not earlier: a tuner's callback runs the same loop for its trials."""
        install_handlers()
        session, place = self.session, self.exact.place if self.exact else None
        session.loop.listen().around = self._keep_training
        self.saves.finished = Finished(self._trainer, place, self.best_effort, self._marks.has_ckpt_path)
        # Now, while the files are still those that were imported.
        self.best_effort.run(code.PART, code.sources)
        session.wrap("sigterm broadcast", nothing)
        session.wrap("fit", functools.partial(self._fit, session.group))
        if self._resume is not None:
            session.wrap("sanity check", nothing)
        for callback in self._trainer.checkpoint_callbacks:
            wrapper = functools.partial(self._checkpointer_saves, session.group, callback)
            session.patches.enter_context(session.internals.wrap_checkpointer(callback, wrapper))
        if self.exact:
            self.exact.attach()

    def _fit(self, group: Group, run: Callable[[], None]) -> None:
        self.depth += 1
        try:
            if self.depth > 1:
                return run()
            resume = self._resume if self._resume and self._resume.is_loaded else None
            if resume is None or resume.has_more_to_train(group, self.saves.finished):
                self._train(group, run, resume)
            if not self.session.silent:
                self.best_effort.run("a digest of the weights", self._marks.fit_ended)
        except BaseException as error:
            # In a rank that `ddp_spawn` has started, Lightning calls no `on_exception`.
            if self.depth == 1 and multiprocessing.parent_process():
                self.session.loop.report_end(error)
            raise
        finally:
            self.depth -= 1

    def _train(self, group: Group, run: Callable[[], None], resume: Resume | None) -> None:
        self.session.loop.training_begins(self._trainer.global_step)
        self._last_step = self._trainer.global_step
        if resume is not None:
            self.verdict = resume.go_to_its_place(group, self.saves.settings)
            if not resume.is_exact:
                self.give_verdict(group)
            resume.train(run)
        else:
            if self.exact:
                self.exact.start_afresh()
            run()
        self.give_verdict(group)
        self.saves.save_final(group)

    def _checkpointer_saves(
        self, group: Group, callback: Any, save: Callable[[Any, str], None], trainer: Any, filepath: str
    ) -> None:
        if self.exact and self.exact.trains_in_vain:
            return
        if self.depth == 1 and self.saves.wants(group, callback):
            self.saves.adopt(group, callback, functools.partial(save, trainer, filepath), filepath, self.exact)
        else:
            with self.session.loop.heartbeat.doing(Work.SAVE):
                save(trainer, filepath)
        monitoring = (one for one in trainer.checkpoint_callbacks if getattr(one, "monitor", None))
        self.session.loop.best = getattr(next(monitoring, callback), "best_model_path", "")

    def undo_stop_for_a_warning(self, group: Group) -> None:
        """A callback has just set `should_stop`: on all ranks, or only on one that a signal has reached."""
        topic = f"should-stop/{self._trainer.current_epoch}/{self._trainer.fit_loop.total_batch_idx}"
        if self.session.loop.any_rank_was_signalled(group, topic):
            self._trainer.should_stop = False

    @contextlib.contextmanager
    def _keep_training(self) -> Iterator[None]:
        """Scripts answer a warning with `should_stop`, which would make a half-trained model the stage's result."""
        stopping = self._trainer.should_stop
        try:
            yield
        finally:
            self._trainer.should_stop = stopping
