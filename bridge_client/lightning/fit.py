"""The bridge during one fit(): where it resumes, where it may stop, and what it records."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import secrets
import time
from collections.abc import Iterator
from typing import Any, Callable, NoReturn

import torch.distributed as dist

from bridge_client import checkpoints, claims, environment, mounts
from bridge_client.checkpoints import Checkpoint
from bridge_client.errors import BridgeError
from bridge_client.folder import Folder
from bridge_client.lightning import exact, loggers, marks, optimizers, outline, script, search, verdict, writer
from bridge_client.lightning.finished import Finished
from bridge_client.lightning.guard import Guard
from bridge_client.lightning.internals import nothing
from bridge_client.lightning.loaders import PLACE
from bridge_client.lightning.resume import Resume
from bridge_client.lightning.session import Session
from bridge_client.lightning.stored import KEY, Stored
from bridge_client.lightning.trace import Trace
from bridge_client.ranks import Ranks

_MAX_NOTE_BYTES = 4096


class FitSession(Session):
    def __init__(self, trainer: Any, stage: str | None, replay: bool, **options: Any) -> None:
        super().__init__(trainer, stage, **options)
        self.is_exact = self._internals.complete()
        self._guard = Guard(speaks=lambda: bool(trainer.is_global_zero))
        self._exact = exact.Exact(trainer, self._internals, replay, self._guard)
        self._settings: optimizers.Settings | None = None
        self._resume: Resume | None = None
        self._verdict: verdict.Verdict | None = None
        self._trace: Trace | None = None
        self._to_add: dict[str, Any] | None = None
        self._depth = 0
        self._unsaved = False
        self._keeps = False
        self._owes_next_batch = False
        self._step_at_fetch = -1
        self._before_validation: bytes | None = None
        self._weights: list[str] | None = None
        self._first_evaluation_batch = False

    def begin(self) -> None:
        self._marks = marks.Marks(self._trainer, self.stage, self._guard)
        super().begin()
        if not self.active or self._silent:
            return
        if self._unreachable:
            raise BridgeError(self._unreachable)
        if self._known or not self._search.under_way:
            self._own_folder()
        found = self.resume_checkpoint()
        if found is None:
            return self._leave_a_used_start()
        if not self._internals.has("choose checkpoint"):
            raise BridgeError(f"this Lightning cannot be told to resume; pass ckpt_path={found.path!r} in a new job")
        note = json.loads(found.note) if found.note.startswith('{"owner"') else {}
        unmarked = self._match is None or self._match.get("unmarked")
        if unmarked and note.get("owner", self._owner()) != self._owner():
            raise BridgeError(
                f"{found.path} belongs to {note['owner']}, and this fit() is of {self._owner()}; "
                "give each fit() its own name with stage= or REQUEUE_BRIDGE_STAGE"
            )
        self._guard.run(loggers.PART, lambda: loggers.return_to(self._trainer, note.get("loggers", [])))
        self._resume = Resume(self._trainer, found, self._match or {}, self._exact, self._ranks, self._guard)

    def fit_starts(self) -> None:
        """The optimizers are made, and not yet restored."""
        self._settings = self._settings or self._guard.run(optimizers.PART, lambda: optimizers.Settings(self._trainer))

    def add_state(self, checkpoint: dict[str, Any]) -> None:
        if self._to_add is not None:
            checkpoint[KEY] = self._to_add

    def failed(self) -> None:
        if self._verdict is not None:
            # The other ranks may be anywhere.
            self._say(self._verdict.line("", Ranks()))
        if self.active and self.is_exact:
            self._internals.stop_workers()
        super().failed()

    # Which fit this is

    def _fit_marks(self) -> dict[str, Any]:
        return self._ranks.on(0, lambda: {**self._marks.message(), "begun": self._was_silent})

    def _has_nothing_to_load(self) -> bool:
        return not self._search.awaits(claims.kind_of(self.stage, self._marks.marks))

    def _leave_a_used_start(self) -> None:
        if self._match and self._match.get("repeats_start") and marks.is_unseeded():
            marks.draw_anew(self.stage)
            self._say(
                "warning: this fit begins from the same weights as a finished one that the script has skipped; "
                "if they are random, and the fits must be independent, seed each"
            )

    def _own_folder(self, default_root: str | None = None) -> Folder:
        return super()._own_folder(str(self._trainer.default_root_dir))

    # Resuming

    def _choose_checkpoint(
        self, resume_start: Callable[..., None], path: Any = None, *more: Any, **options: Any
    ) -> None:
        if self._resume is None or self._resume.is_loaded:
            return super()._choose_checkpoint(resume_start, path, *more, **options)
        # It beats the user's ckpt_path, which is where a fine-tuning run began.
        self._resume.load(resume_start)

    def _loop_begins(self, install_lightnings_handlers: object) -> None:
        # Not earlier: a tuner's callback runs the same loop for its trials.
        super()._loop_begins(install_lightnings_handlers)
        self._listen().around = self._keep_training
        self._finished = Finished(self._trainer, self._exact, self._guard, self._marks.has_ckpt_path)
        # Now, while the files are still those that were imported.
        self._guard.run(script.PART, script.sources)
        # The ranks would wait before each step for a flag that only Lightning's own SIGTERM handler sets.
        self._wrap("sigterm broadcast", nothing)
        self._wrap("fit", self._fit)
        if self._resume is not None:
            self._wrap("sanity check", nothing)
        for callback in self._trainer.checkpoint_callbacks:
            wrapper = functools.partial(self._periodic_save, callback)
            self._cleanup.enter_context(self._internals.wrap_checkpointer(callback, wrapper))
        if self.is_exact:
            self._wrap("load data", self._exact.data.load_data)
            self._wrap("loader ready", self._exact.data.loader_ready)
            self._wrap("train batch", self._train_batch)
            self._wrap("validation", self._validation)
            self._wrap("epoch end", self._epoch_ends)
            self._wrap("training end", self._training_ends)
            self._cleanup.callback(self._exact.data.release)
            if request := os.environ.get(environment.COMPARE):
                self._trace = Trace(self._trainer, self.stage, self._guard, request)
                self._wrap("backward", self._trace.backward)

    def _fit(self, run: Callable[[], None]) -> None:
        self._depth += 1
        try:
            if self._depth > 1:
                return run()
            resume = self._resume if self._resume and self._resume.is_loaded else None
            if resume is None or resume.has_more_to_train(self._finished):
                self._train(run, resume)
            if not self._silent:
                self._guard.run("a digest of the weights", self._marks.fit_ended)
        finally:
            self._depth -= 1

    def _train(self, run: Callable[[], None], resume: Resume | None) -> None:
        if self._watch is not None:
            self._watch.training_begins(self._trainer.global_step)
        if resume is not None:
            self._verdict = resume.go_to_its_place(self._settings)
            if not resume.is_exact:
                self._give_verdict("")
            resume.train(run)
        else:
            if self.is_exact and not self._internals.data_is_due():
                self._internals.drop_loaders()
            run()
        self._give_verdict("")
        self._save_final()

    def _give_verdict(self, first_batch: str) -> None:
        waiting, self._verdict = self._verdict, None
        if waiting is not None:
            self._say(waiting.line(first_batch, self._ranks))

    # Safe points

    def _train_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        # Where the last batch made no optimizer step, gradients are accumulating.
        step = self._internals.steps_taken()
        if (step != self._step_at_fetch or not self._trainer.optimizers) and self._depth == 1:
            if self._trace is not None:
                self._follow(self._trace)
            elif self.stop_requested():
                self._stop_at(self._exact.capture("fetch", True), in_turn=True)
        self._step_at_fetch, self._unsaved = step, True
        stopping = self._trainer.should_stop
        if self._verdict or self._owes_next_batch or self._trace:
            with self._internals.wrap("batch fetched", self._batch_fetched):
                advance(fetcher)
        else:
            advance(fetcher)
        if self._trainer.should_stop and self._listen().seen:
            self._trainer.should_stop = stopping

    def _batch_fetched(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        if self._trace and self._trace.running:
            self._trace.batch(batch)
        if self._verdict or self._owes_next_batch:
            found = verdict.of_batch(batch, self._ranks, self._guard)
            self._give_verdict(found)
            self._tell_next_batch(found)
        return convert(batch)

    def _tell_next_batch(self, found: str) -> None:
        owed, self._owes_next_batch = self._owes_next_batch, False
        if owed and found:
            self._report("UNSPECIFIED", next_batch=found)

    @contextlib.contextmanager
    def _keep_training(self) -> Iterator[None]:
        """Scripts answer a warning with `should_stop`, which would make a half-trained model the stage's result."""
        stopping = self._trainer.should_stop
        yield
        self._trainer.should_stop = stopping

    def batch_ended(self) -> None:
        """The safe point for a Lightning whose loops are unknown."""
        step, self._unsaved = self._trainer.global_step, True
        stepped, self._step_at_fetch = step != max(self._step_at_fetch, 0), step
        if stepped and self.stop_requested():
            self._stop_at(None)

    def _between_steps(self) -> bool:
        return self.is_exact and self._internals.steps_taken() != self._step_at_fetch

    def _validation(self, run: Callable[[], Any]) -> Any:
        if self._depth != 1:
            return run()
        self._exact.data.validation_begins()
        # A stop in mid-validation saves this state, so that the validation runs again from its start.
        may_stop = self._between_steps() and self._trace is None and not self._silent
        self._before_validation = self._exact.capture("validation", True) if may_stop else None
        self._weights = None if self._silent else self._probe()
        with loggers.held_back(self._trainer, lambda: self._batches_left > 0):
            result = run()
        self._before_validation, self._weights, self._unsaved = None, None, True
        return result

    def _probe(self) -> list[str] | None:
        """To notice that a hook has swapped in other weights, as averaging does for validation."""
        return self._guard.run("a digest of the weights", lambda: outline.of_weights(self._trainer.lightning_module))

    def _weights_swapped(self) -> bool:
        return any(self._ranks.gather(self._weights is not None and self._weights != self._probe()))

    def evaluation_begins(self, batches: Any) -> None:
        self._batches_left, self._first_evaluation_batch = 0, True
        # One rank alone may have failed to capture its state.
        if self._trainer.sanity_checking or all(self._ranks.gather(self._before_validation is not None)):
            super().evaluation_begins(batches)

    def evaluation_batch(self) -> None:
        if self._first_evaluation_batch and self._batches_left:
            self._first_evaluation_batch = False
            if self._weights_swapped():
                self._batches_left = 0
        super().evaluation_batch()

    def _stop(self) -> NoReturn:
        self._stop_at(self._before_validation)

    def _stop_at(self, state: bytes | None, in_turn: bool = False) -> NoReturn:
        """`in_turn` says that a training batch would be fetched next."""
        self._give_verdict("")
        if self._unsaved:
            self._save(state, final=False)
            # After the save, which a slow or broken loader must not cost.
            own = self._guard.run(PLACE, self._exact.data.own_order)
            if any(self._ranks.gather(in_turn or bool(own))):
                found = verdict.of_batch(self._guard.run(PLACE, self._internals.peek), self._ranks, self._guard)
                self._tell_next_batch(found if in_turn or not found else verdict.OUT_OF_TURN + found)
        self._leave(self._trainer.global_step)

    # For `rehearse --compare`

    def _follow(self, trace: Trace) -> None:
        if trace.running:
            trace.step_taken()
            if trace.is_over:
                self._end_trace(trace)
        elif not trace.after_save:
            trace.begin()
        elif self.stop_requested():
            if self._unsaved:
                self._save(self._exact.capture("fetch", True), final=False)
            for callback in self._trainer.checkpoint_callbacks:
                self._cleanup.enter_context(self._internals.silence_checkpointer(callback))
            trace.begin()

    def _end_trace(self, trace: Trace) -> NoReturn:
        trace.step_taken()
        self._leave(step=None)

    # Saving

    def _epoch_ends(self, end: Callable[[], None]) -> None:
        if self._depth == 1 and self._finished.epoch_is_cut_short() and self._is_kept():
            self._finished.note_place("fetch")
        end()

    def _training_ends(self, end: Callable[[], None]) -> None:
        if self._trace and self._trace.running:
            self._give_verdict("")
            self._end_trace(self._trace)
        if self._depth == 1 and self._is_kept():
            self._finished.note_place("end")
        end()

    def _is_kept(self) -> bool:
        """Whether this fit is worth checkpoints that no stop asks for."""
        if not self._keeps:
            affords = self._search.affords_a_save(time.monotonic() - self._began)
            self._keeps = self._ranks.gather(affords or bool(self._known))[0]
        return self._keeps

    def _save(self, state: bytes | None, final: bool) -> None:
        def write(path: str) -> None:
            self._with_state(state, lambda: writer.write(self._trainer, path))

        # A loader's state that could not be taken once would fail Lightning's save too.
        with self._internals.without_loader_states() if PLACE in self._guard.lost else contextlib.nullcontext():
            self.save_checkpoint(write, self._trainer.global_step, final=final)
        self._owes_next_batch = not final

    def _save_final(self) -> None:
        started, budget = time.monotonic(), self._search
        budget.last_fit_seconds = started - self._began
        if not self._is_kept():
            if not budget.explained:
                budget.explained = True
                self._say(
                    f"this run has over {search.FITS} fits, so not every short one keeps a checkpoint; "
                    "a later attempt trains those again, unless the script skips the fits that it has finished"
                )
            return
        self._speak_up()
        try:
            self._save(self._finished.capture(), final=True)
        except BridgeError as error:
            # The trained model is in memory, and the code after fit() may still put it to use.
            self._say(f"warning: training has finished, but: {error}")
        budget.saved(time.monotonic() - started, self._known[0].size if self._known else 0)

    def _annotated(self, checkpoint: Checkpoint) -> Checkpoint:
        if not checkpoint.final:
            return checkpoint
        size = self._ranks.on(0, lambda: self._guard.run("its size", lambda: checkpoints.size(checkpoint.path)) or 0)
        return dataclasses.replace(checkpoint, size=size, stopped_early=bool(self._trainer.should_stop))

    def _with_state(self, state: bytes | None, save: Callable[[], None], mark: str = "") -> None:
        states: list[Any] = [state] * self._ranks.size
        if self._ranks.size > 1:
            dist.all_gather_object(states, state)
        guard = self._guard
        self._to_add = Stored(
            ranks=states if all(states) else [],
            csv=guard.run(loggers.PART, lambda: loggers.csv_tables(self._trainer)) or [],
            mark=mark,
            code=guard.run(script.PART, script.sources) or {},
            settings=(self._settings and guard.run(optimizers.PART, self._settings.stored)) or {},
            counters=guard.run("the module's counters", self._finished.counters) or {},
            lost=list(guard.lost.values()),
        ).packed()
        try:
            save()
        finally:
            self._to_add = None

    def _periodic_save(self, callback: Any, save: Callable[[Any, str], None], trainer: Any, filepath: str) -> None:
        """Wraps a save by the user's ModelCheckpoint."""
        place = self._internals.current_hook()
        if self._trace and self._trace.running and self._trace.after_save:
            # These steps are trained again, and must leave nothing behind.
            return None
        if place not in exact.PLACES or callback.save_weights_only or self._depth != 1 or not self._is_kept():
            return save(trainer, filepath)
        self._speak_up()
        self._internals.mark_saved(callback, filepath)
        # With an asynchronous save the file is not there yet, so it is known by a mark inside it.
        mark = checkpoints.MARK + secrets.token_hex(8) if writer.is_asynchronous(trainer) else ""
        between_steps = self._between_steps() or place == "on_train_epoch_end"
        with self._saving() as started:
            state = self._exact.capture(place, between_steps) if self.is_exact else None
            self._with_state(state, lambda: save(trainer, filepath), mark)
            if mark and not self._internals.async_saves_copy():
                self._internals.finish_async_saves()
        seconds = None if mark else time.monotonic() - started
        path = self._ranks.on(0, lambda: checkpoints.locate(filepath))
        fingerprint = self._ranks.on(0, lambda: _lasting_fingerprint(path, mark))
        if fingerprint and not self._weights_swapped():
            self._record(Checkpoint(path, trainer.global_step, False, fingerprint, self._note(), seconds))
            self._owes_next_batch = self.is_exact
        else:
            self._report("TRAINING", save_seconds=seconds)
        self._search.saved(time.monotonic() - started)

    def _owner(self) -> str:
        task = self._ranks.on(0, lambda: os.environ.get("SLURM_PROCID", "0"))
        # Tasks that each train a model of their own run the same code.
        alone = f" in task {task}" if self._ranks.size == 1 and task != "0" else ""
        return type(self._trainer.lightning_module).__name__ + alone

    def _note(self) -> str:
        owner = self._owner()
        places = self._ranks.on(0, lambda: self._guard.run(loggers.PART, lambda: loggers.whereabouts(self._trainer)))
        note = json.dumps({"owner": owner, "loggers": places or []})
        return note if len(note) <= _MAX_NOTE_BYTES else json.dumps({"owner": owner})


def _lasting_fingerprint(path: str, mark: str) -> str:
    """Empty for a checkpoint that the next attempt could not use."""
    try:
        return "" if mounts.dies_with_container(path) else mark or checkpoints.fingerprint(path)
    except OSError:
        return ""
