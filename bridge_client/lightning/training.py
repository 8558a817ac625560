"""Follows one fit() from Lightning's hooks, which works on any version. The exact layer then moves its safe points."""

from __future__ import annotations

import copy
import functools
import multiprocessing
import secrets
import time
from typing import Any, Callable

from bridge_client._patches import nothing
from bridge_client._protocol import checkpoints
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.work import Work
from bridge_client._session.resume import STATE, Resume
from bridge_client._state import shards
from bridge_client._state.parts import WEIGHTS
from bridge_client._storage.catalog import Catalog
from bridge_client.lightning import fingerprint, loggers, stored, whole, writer
from bridge_client.lightning.adapter import TrainerAdapter
from bridge_client.lightning.exact import HOOKS, Exact, why_not
from bridge_client.lightning.internals import has_start_hooks
from bridge_client.lightning.stored import COUNTERS

_OWN_RESUME = "this is Lightning's own resume, which repeats the epoch's first samples"


class Training(TrainerAdapter):
    def __init__(
        self, trainer: Any, stage: str | None, signal: str | int | None, catalog: Catalog, replay: bool
    ) -> None:
        super().__init__(trainer, stage, signal, catalog, replay)
        self.exact = None if why_not(trainer) else Exact(trainer, self.session)
        self.place = self.exact.place if self.exact else None
        self._resume: Resume | None = None
        # Lightning's own dict, once it is loaded.
        self._checkpoint: dict[str, Any] | None = None
        self._copies: dict[str, Any] = {}
        self._loading = whole.Loading(None, None)
        # Above 1 while a tuner's callback runs the same loop for its trials.
        self._depth = 0
        self._last_step = 0

    def begin(self) -> None:
        super().begin()
        if self.session.is_active:
            self.wrap("install handlers", self._loop_begins)
            if self.exact:
                self.exact.follow_the_data(self.patches)
            if (resume := self.session.resume()) is not None:
                self._take_up(resume)

    def batch_ended(self) -> None:
        """The safe point where there is no exact layer, unless gradients are accumulating."""
        self.session.step_fetched()
        stepped, self._last_step = self.step != self._last_step, self.step
        if self.internals.holds_no_gradients(stepped) and self._depth <= 1:
            self.session.safe_point()

    def abort(self, error: BaseException) -> None:
        try:
            if self.exact and self.session.is_active:
                self.internals.stop_workers()
        finally:
            super().abort(error)

    # Loading

    def _take_up(self, resume: Resume) -> None:
        path, note = resume.checkpoint.path, stored.read_note(resume.checkpoint)
        if not self.internals.has("choose checkpoint"):
            raise BridgeError(f"this Lightning cannot be told to resume; pass ckpt_path={path!r} in a new job")
        own = stored.owner_of(self.session.group, self.trainer)
        if not self.session.is_recognised and note.get("owner", own) != own:
            raise BridgeError(
                f"{path} belongs to {note['owner']}, and this fit() is of {own}; "
                "give each fit() its own name with stage= or REQUEUE_BRIDGE_STAGE"
            )
        self.session.best_effort.run(loggers.PART, lambda: loggers.return_to(self.trainer, note.get("loggers", [])))
        self._resume = resume
        self.wrap("choose checkpoint", functools.partial(self._load, resume))

    def _load(self, resume: Resume, resume_start: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Ours beats the user's ckpt_path. Where that should win, the agent has gone back to it."""
        if self._checkpoint is not None:
            return resume_start(*arguments, **options)
        path, run = resume.checkpoint.path, self.session.best_effort.run
        with self._expecting(path):
            # `on_load_checkpoint` has yet to make its changes.
            self._checkpoint = checkpoint = self.internals.load(resume_start, path)
        ours = stored.Stored(checkpoint, path)
        resume.read(lambda: ours.state(self.trainer.global_rank))
        resume.report("logs", *ours.lost)
        if self.exact and not self.is_sharded():
            self._loading = whole.Loading(self.model, checkpoint.get(stored.KEY))
            patches = self.patches.enter_context(self._loading.patches)
            patches.enter_context(self.internals.wrap("load weights", self._loading.weights))
            patches.enter_context(self.internals.wrap("load optimizers", self._loading.optimizers))
        run("ModelCheckpoint's state", lambda: self._keep_the_best(checkpoint))
        run(loggers.PART, lambda: loggers.restore_csv_tables(self.trainer, ours.tables()))
        self._copies = run("the callbacks' state", lambda: self._copy(checkpoint)) or {}

    def _load_shards_again(self, path: str) -> None:
        with self._expecting(path):
            self.internals.load_shards_again(path)

    def _expecting(self, path: str) -> Any:
        """By rank 0's state, so that all ranks ask for the same."""
        is_needed = self.internals.loads_into_a_template()
        flags = self.session.best_effort.run(STATE, lambda: stored.stepped(path)) if is_needed else None
        return shards.expecting(self.trainer.optimizers, flags or [])

    def _keep_the_best(self, checkpoint: dict[str, Any]) -> None:
        for callback in self.trainer.checkpoint_callbacks:
            # In another folder, ModelCheckpoint would forget which models were best.
            if "dirpath" in (state := checkpoint.get("callbacks", {}).get(callback.state_key, {})):
                state["dirpath"] = callback.dirpath
            if (best := state.get("best_model_path")) and self.trainer.is_global_zero and not checkpoints.exists(best):
                self.session.group.say(
                    f"warning: the best checkpoint that ModelCheckpoint remembers is gone: {best}; unless a later one "
                    "beats it, loading the best will fail. Keep its folder on storage that outlives an attempt"
                )

    def _copy(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Loading may consume these, and they are loaded twice."""
        hooked = [callback.state_key for callback in self.trainer.callbacks if has_start_hooks(callback)]
        states = {key: state for key, state in checkpoint.get("callbacks", {}).items() if key in hooked}
        return copy.deepcopy({"lr_schedulers": checkpoint.get("lr_schedulers"), "callbacks": states})

    # The loop

    def _loop_begins(self, install_handlers: Callable[[], None]) -> None:
        """Not earlier: a tuner's callback runs the same loop for its trials."""
        install_handlers()
        self.session.hooks_begin()
        self.wrap("sigterm broadcast", nothing)
        self.wrap("fit", self._fit)
        if self._resume is not None:
            self.wrap("sanity check", nothing)
        if self.session.trace is not None:
            self.wrap("backward", self.session.trace.backward)
        for callback in self.trainer.checkpoint_callbacks:
            saves = functools.partial(self._checkpointer_saves, callback)
            self.patches.enter_context(self.internals.wrap_checkpointer(callback, saves, self._checkpointer_removes))
        if self.exact:
            self.exact.attach(self.patches, lambda: self._depth == 1)

    def _fit(self, run: Callable[[], None]) -> None:
        self._depth += 1
        try:
            if self._depth > 1:
                return run()
            if self._resume is None or self._checkpoint is None:
                self._train(run, None)
            else:
                # From here on it is emptied as soon as it can be, for it is large.
                checkpoint, self._checkpoint, self._copies = {**self._checkpoint, **self._copies}, {}, {}
                self._resume_with(checkpoint, self._resume, run)
            self.session.model_is_final()
        except BaseException as error:
            # In a rank that `ddp_spawn` has started, Lightning calls no `on_exception`.
            if self._depth == 1 and multiprocessing.parent_process():
                self.session.report_failure(error)
            raise
        finally:
            self._depth -= 1

    def _resume_with(self, checkpoint: dict[str, Any], resume: Resume, run: Callable[[], None]) -> None:
        fit, place, loading = self.session, self.place, self._loading
        is_whole = place is not None and not self.is_sharded()
        if is_whole and fit.group.any(loading.has_failed or resume.saved(WEIGHTS) not in (None, fit.state.weights())):
            # A hook such as `on_fit_start` has set weights, or added some, since Lightning loaded them.
            self.internals.load_again(copy.copy(checkpoint))
        if (goes_on := fit.has_more_to_train(resume)) and resume.is_reopened:
            fit.reopen(resume)
            self._undo_the_end(checkpoint)
        if goes_on and place is not None and fit.group.all(resume.has(COUNTERS)):
            place.go_to(resume, checkpoint, loading, lambda: self._load_shards_again(resume.checkpoint.path))
            run = functools.partial(place.train, resume.facts["place"], run)
        else:
            if fit.state.rebuilding.put(resume):
                self.internals.load_again(checkpoint)
            fit.state.rebuilding.require(resume, loading.weights_error, loading.optimizers_error)
            for name in (*stored.OF_THE_EXACT_LAYER, stored.RESULTS) if goes_on else ():
                resume.report(name, _OWN_RESUME)
        checkpoint.clear()
        loading.end()
        if goes_on:
            self.trainer.should_stop &= not resume.is_reopened
            return self._train(run, resume)
        if place:
            place.restore_end(resume)
        fit.hand_back(resume)

    def _undo_the_end(self, checkpoint: dict[str, Any]) -> None:
        self.trainer.should_stop = False
        for timer in fingerprint.timers_of(self.trainer):
            if timer.time_remaining() <= 0:
                # `max_time` was the script's wall time, and this is another job.
                timer.load_state_dict({})
                checkpoint["callbacks"].pop(timer.state_key, None)

    def _train(self, run: Callable[[], None], resume: Resume | None) -> None:
        self._last_step = self.step
        self.session.training_begins(resume)
        if resume is None and self.exact:
            self.exact.start_afresh()
        elif resume is not None and resume.is_lost_for(_OWN_RESUME):
            self.session.verify(None)
        run()
        self.session.finish(**(self.exact.end if self.exact else {}))

    # ModelCheckpoint

    def _checkpointer_saves(self, callback: Any, save: Callable[[Any, str], None], trainer: Any, path: str) -> None:
        fit = self.session
        if fit.trains_in_vain:
            return
        # A save in any other hook is nothing to resume from.
        is_whole = self._depth == 1 and self.internals.current_hook() in HOOKS and not callback.save_weights_only
        if is_whole:
            fit.rescue_the_sound_one()
            is_whole = self.exact is None or self.exact.could_resume_in_this_hook()
        if is_whole and not (self.is_sharded() and checkpoints.is_url(checkpoints.locate(path))) and fit.would_adopt():
            self._adopt(callback, functools.partial(save, trainer, path), path)
        else:
            with fit.heartbeat.doing(Work.SAVE):
                save(trainer, path)
        monitoring = (one for one in trainer.checkpoint_callbacks if getattr(one, "monitor", None))
        fit.best_is(getattr(next(monitoring, callback), "best_model_path", ""))

    def _checkpointer_removes(self, remove: Callable[..., None], *arguments: Any) -> None:
        if not self.session.trains_in_vain:
            remove(*arguments)

    def _adopt(self, callback: Any, save: Callable[[], None], path: str) -> None:
        fit, internals = self.session, self.internals
        internals.mark_saved(callback, path)
        # With an asynchronous save the file is not there yet, so it is known by a mark inside it.
        mark = checkpoints.MARK + secrets.token_hex(8) if writer.is_asynchronous(self.trainer) else ""
        with fit.saving() as began:
            state = fit.state.capture(**(self.exact.in_a_hook() if self.exact else {}))
            with self.adding(state, mark, is_the_scripts=True):
                save()
            if mark and not internals.async_saves_copy():
                internals.finish_async_saves()
        if not fit.group.all(self.saving.is_whole):
            return
        add = functools.partial(stored.add_to_folder, rank=fit.group.rank, state=state)
        fit.adopt(path, None if mark else time.monotonic() - began, add if self.saves_a_folder() else None, mark)
