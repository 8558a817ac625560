"""Follows the trainer's loop to its safe points, and brings a resumed one to where it stood.

Those points are: before an epoch's first hook, before a later step's batches are fetched, and between an evaluation's
batches.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any, Callable

from bridge_client import _patches
from bridge_client._protocol.work import Work
from bridge_client._state import code
from bridge_client.huggingface import files
from bridge_client.huggingface.points import Points
from bridge_client.huggingface.progress import PART
from bridge_client.huggingface.resume import Resume

Method = Callable[..., Any]


class Loaded(BaseException):
    """Leaves the loop of a train() that had finished, with what that returned."""


class Steps:
    """`call` has the arguments of the trainer's loop."""

    def __init__(self, trainer: Any, points: Points, call: dict[str, Any]) -> None:
        # The progress before the trainer sums up and loads its best model.
        self.at_the_end: bytes | None = None
        self._trainer, self._points, self._call = trainer, points, call
        self._loop, self._batches, self._progress = points.loop, points.batches, points.progress
        # Until training stands where it stood.
        self._returning = points.resume if points.resume and points.resume.kept else None
        # Where the resumed epoch has no step left: whether training stops after it.
        self._stops_after_the_resume: bool | None = None
        self._skips_the_epoch = self._follows_a_step = False
        self._has_resumed = self._returning is not None
        self._save_seconds: float | None = None

    def attach(self, patches: contextlib.ExitStack) -> None:
        trainer, hooks = self._trainer, self._trainer.callback_handler
        wrappers = [
            _patches.method("epoch's length", trainer, "set_initial_training_values", self._sizes),
            _patches.method("optimizer as made", trainer, "_load_optimizer_and_scheduler", self._load_optimizer),
            _patches.method("around the hooks", hooks, "on_train_begin", self._train_begins),
            _patches.method("around the hooks", hooks, "on_epoch_begin", self._epoch_begins),
            _patches.method("around the hooks", hooks, "on_prediction_step", self._evaluation_batch),
            _patches.method("around the hooks", hooks, "on_epoch_end", self._epoch_ends),
            _patches.method("around the hooks", hooks, "on_step_begin", self._hook),
            _patches.method("around the hooks", hooks, "on_pre_optimizer_step", self._hook),
            _patches.method("around the hooks", hooks, "on_substep_end", functools.partial(self._batch_ends, False)),
            _patches.method("around the hooks", hooks, "on_step_end", functools.partial(self._batch_ends, True)),
            _patches.method("step's batches", trainer, "get_batch_samples", self._fetch),
            _patches.method("after a step", trainer, "_maybe_log_save_evaluate", self._log_evaluate_save),
            _patches.method("after a step", trainer, "_evaluate", self._evaluate),
            _patches.method("after a step", trainer, "_save_checkpoint", self._trainer_saves),
        ]
        if (resume := self._returning) is not None:
            wrappers += [
                _patches.method("own resume", trainer, "_load_callback_state", lambda _: self._mislead(resume)),
                _patches.method("own resume", trainer, "_load_rng_state", _patches.nothing),
                _patches.method("own resume", trainer, "_finalize_training", self._sum_up),
            ]
        if (trace := self._points.trace) is not None:
            wrappers.append(_patches.method("step's loss", trainer, "training_step", trace.step))
        for wrapper in wrappers:
            patches.enter_context(wrapper)
        listener = self._loop.listen()
        patches.callback(setattr, listener, "around", listener.around)
        listener.around = self._points.keep_training

    def will_load_the_best(self) -> bool:
        state = self._trainer.state
        best = state.best_model_checkpoint if self._trainer.args.load_best_model_at_end else None
        return bool(best) and not str(best).endswith(f"-{state.global_step}")

    # The start

    def _sizes(self, work_out: Method, *arguments: Any, **keywords: Any) -> Any:
        sizes = work_out(*arguments, **keywords)
        self._batches.steps_per_epoch, self._loop.last_step = sizes[1], sizes[-1]
        return sizes

    def _mislead(self, resume: Resume) -> None:
        self._trainer.state.compute_steps(self._trainer.args, self._loop.last_step)
        resume.mislead(self._batches, self._progress)

    def _load_optimizer(self, load: Method, *arguments: Any, **keywords: Any) -> None:
        self._progress.note_settings()
        with contextlib.ExitStack() as undo:
            files.stand_in_for_the_scheduler(self._trainer, undo)
            load(*arguments, **keywords)

    def _train_begins(self, hooks: Method, *arguments: Any, **keywords: Any) -> Any:
        trainer, points, resume, progress = self._trainer, self._points, self._returning, self._progress
        points.best_effort.run(PART, progress.watch)
        if resume is not None and "output" in resume.kept:
            raise Loaded(resume.give_result(points.group, progress))
        progress.note_settings()
        # Now, while the files are still those that were imported.
        points.best_effort.run(code.PART, code.sources)
        if points.resume is not None:
            points.resume.prepare(points.group, progress, points.saves.weights())
        if resume is None or resume.is_resized:
            self._batches.estimate()
        trainer.control = hooks(*arguments, **keywords)
        # A callback may have set a handler of its own.
        self._loop.listen()
        self._loop.best = trainer.state.best_model_checkpoint
        if resume is not None and (self._batches.place.is_closed or not self._batches.place.steps):
            self._arrive(resume)
            self._skips_the_epoch = trainer.control.should_training_stop
            if self._batches.place.epoch >= trainer.state.num_train_epochs:
                progress.no_step_follows()
                self._training_ends()
        return trainer.control

    def _arrive(self, resume: Resume) -> None:
        """Put back what the hooks and the loader have moved, and do the evaluation that the stop cut short."""
        trainer, kept, place = self._trainer, resume.kept, self._batches.place
        self._returning, control = None, trainer.control
        control.should_training_stop = kept["stopped_early"] or trainer.state.global_step >= trainer.state.max_steps
        resume.undo_the_hooks(self._points.saves.weights())
        resume.restore_attributes(self._progress)
        if place.steps and not (place.is_over or control.should_training_stop or resume.is_resized):
            self._batches.go_back(self._points.on_the_way_back)
        self._loop.training_begins(trainer.state.global_step)
        resume.restore_random(self._batches.inner_loader)
        if "then_saves" in kept:
            control.should_evaluate, control.should_save = True, kept["then_saves"]
            rest = (self._call.get("trial"), place.epoch, self._call.get("ignore_keys_for_eval"), time.time())
            trainer._maybe_log_save_evaluate(self._progress.loss, None, trainer.model_wrapped, *rest)
            self._follows_a_step = False

    # Epochs and steps

    def _epoch_begins(self, hooks: Method, *arguments: Any, **keywords: Any) -> Any:
        if self._skips_the_epoch:
            return self._trainer.control
        if not self._batches.place.steps:
            self._points.between_steps()
        control = self._hook(hooks, *arguments, **keywords)
        self._batches.epoch_begins()
        return control

    def _fetch(self, fetch: Method, epoch_iterator: Iterator[Any], *arguments: Any, **keywords: Any) -> Any:
        batches, trainer = self._batches, self._trainer
        if (resume := self._returning) is not None:
            self._arrive(resume)
            if batches.place.is_over or trainer.control.should_training_stop or trainer.control.should_epoch_stop:
                self._stops_after_the_resume = trainer.control.should_training_stop
        if self._skips_the_epoch or self._stops_after_the_resume is not None:
            return fetch(iter(()), *arguments, **keywords)
        if batches.iterator is None:
            batches.iterator = epoch_iterator
        if batches.place.steps and not batches.place.is_over:
            self._points.between_steps()
        self._loop.heartbeat.step_begins(trainer.state.global_step)
        samples = fetch(batches, *arguments, **keywords)
        if samples[0]:
            batches.step_fetched()
            self._points.saves.unsaved = True
        return samples

    def _batch_ends(self, has_stepped: bool, hooks: Method, *arguments: Any, **keywords: Any) -> Any:
        self._points.holds_gradients = not has_stepped
        return self._hook(hooks, *arguments, **keywords)

    def _hook(self, hooks: Method, *arguments: Any, **keywords: Any) -> Any:
        with self._points.training_on(getattr(hooks, "__name__", "")):
            self._trainer.control = hooks(*arguments, **keywords)
        return self._trainer.control

    def _epoch_ends(self, hooks: Method, *arguments: Any, **keywords: Any) -> Any:
        control, stops, self._stops_after_the_resume = self._trainer.control, self._stops_after_the_resume, None
        if self._skips_the_epoch:
            return control
        if stops is not None:
            # The trainer takes an epoch without a step for one without data.
            control.should_training_stop = stops
        self._loop.heartbeat.beat(Work.BETWEEN_EPOCHS)
        self._batches.epoch_ended(control.should_training_stop)
        return self._hook(hooks, *arguments, **keywords)

    # What follows a step, or an epoch

    def _log_evaluate_save(self, work: Method, loss: Any, *arguments: Any, **keywords: Any) -> None:
        trainer, points, place = self._trainer, self._points, self._batches.place
        self._progress.loss_is(loss)
        self._save_seconds, self._follows_a_step = None, True
        with points.training_on("after"):
            work(loss, *arguments, **keywords)
        self._loop.best = trainer.state.best_model_checkpoint
        is_last = trainer.control.should_training_stop or place.epoch >= trainer.state.num_train_epochs
        if points.trace is not None and points.trace.running:
            points.trace.step_taken()
            if points.trace.is_over or is_last:
                points.leave(None)
        elif self._save_seconds is not None and not points.holds_gradients and points.saves.are_worth_it(points.group):
            output = trainer._get_output_dir(self._call.get("trial"))
            points.saves.adopt(points.group, output, self._progress.capture(), self._save_seconds)
        if is_last and place.is_closed:
            self._training_ends()

    def _evaluate(self, evaluate: Method, *arguments: Any, **keywords: Any) -> Any:
        # Then it is `eval_on_start`, which the first attempt has done.
        if self._has_resumed and not self._follows_a_step:
            return {}
        self._loop.heartbeat.beat(Work.EVALUATION)
        with self._points.evaluating() if self._follows_a_step else contextlib.nullcontext():
            metrics = evaluate(*arguments, **keywords)
        if self._call.get("trial") is not None:
            self._progress.reports[self._trainer.state.global_step] = getattr(self._trainer, "objective", None)
        return metrics

    def _evaluation_batch(self, hooks: Method, *arguments: Any, **keywords: Any) -> Any:
        self._points.in_an_evaluation()
        return hooks(*arguments, **keywords)

    def _trainer_saves(self, save: Method, *arguments: Any, **keywords: Any) -> None:
        trace = self._points.trace
        # The steps of a comparison are trained again, and must leave nothing behind.
        if not (trace and trace.running and trace.after_save):
            with self._loop.saving() as began:
                save(*arguments, **keywords)
            self._save_seconds = time.monotonic() - began

    def _training_ends(self) -> None:
        self.at_the_end = self._progress.capture()
        if self.will_load_the_best() and self._points.saves.unsaved:
            self._points.saves.save_at_the_end(self._points.group, self.at_the_end, final=False)
        # The trainer now loads its best model, and may wait for an upload.
        self._loop.heartbeat.beat(Work.SAVE)

    def _sum_up(self, sum_up: Method, trial: Any, samples: Any, _: float) -> Any:
        """With the time of all attempts, as the trainer divides the steps of all by it."""
        return sum_up(trial, samples, self._progress.began)
