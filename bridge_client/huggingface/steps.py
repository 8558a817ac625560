"""Follows the trainer's loop to its safe points, and brings a resumed one to where it stood.

Those points are: before an epoch's first hook, before a later step's batches are fetched, and between an evaluation's
batches.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from typing import Any, Callable

from transformers import trainer as trainers

from bridge_client import _patches
from bridge_client._protocol import checkpoints
from bridge_client._protocol.work import Work
from bridge_client._state.parts import LOADERS
from bridge_client.huggingface import files, sharded
from bridge_client.huggingface.adapter import TrainerAdapter
from bridge_client.huggingface.way_back import WayBack, is_ours

Method = Callable[..., Any]
_OWN_RESUME = "this is the trainer's own resume, which does not restore its callbacks"


class Loaded(BaseException):
    """Leaves the loop of a train() that had finished, with what that returned."""


class Steps:
    def __init__(self, adapter: TrainerAdapter, way_back: WayBack | None) -> None:
        self.patches = contextlib.ExitStack()
        self._adapter, self._trainer, self._call = adapter, adapter.trainer, adapter.call
        self._fit, self._batches, self._progress = adapter.fit, adapter.batches, adapter.progress
        self._resume = way_back.resume if way_back else None
        # Until training stands where it stood. None where the resume is the trainer's own.
        self._returning = way_back if way_back and is_ours(way_back.resume) else None
        # No checkpoint has them. Before version 5, those of a stream's last batches go into the next epoch's step.
        self._holds_gradients = False
        # Where the resumed epoch has no step left: whether training stops after it.
        self._stops_after_the_resume: bool | None = None
        self._skips_the_epoch = self._follows_a_step = False
        self._has_resumed = self._returning is not None
        self._save_seconds: float | None = None
        self._last_step = 0

    def attach(self) -> None:
        trainer, hooks = self._trainer, self._trainer.callback_handler
        wrappers = [
            _patches.method("epoch's length", trainer, "set_initial_training_values", self._sizes),
            _patches.method("optimizer as made", trainer, "_load_optimizer_and_scheduler", self._load_optimizer),
            _patches.method("optimizer as made", trainers, "deepspeed_load_checkpoint", self._load_optimizer),
            _patches.method("around the hooks", hooks, "on_train_begin", self._train_begins),
            _patches.method("around the hooks", hooks, "on_epoch_begin", self._epoch_begins),
            _patches.method("around the hooks", hooks, "on_prediction_step", self._evaluation_batch),
            _patches.method("around the hooks", hooks, "on_epoch_end", self._epoch_ends),
            _patches.method("around the hooks", hooks, "on_step_begin", self._hook),
            _patches.method("around the hooks", hooks, "on_pre_optimizer_step", self._hook),
            _patches.method("around the hooks", hooks, "on_substep_end", functools.partial(self._batch_ends, False)),
            _patches.method("around the hooks", hooks, "on_step_end", functools.partial(self._batch_ends, True)),
            _patches.method("step's batches", trainer, "get_batch_samples", self._fetch),
            _patches.method("evaluation's loader", trainer, "get_eval_dataloader", self._evaluations_loader),
            _patches.method("after a step", trainer, "_maybe_log_save_evaluate", self._log_evaluate_save),
            _patches.method("after a step", trainer, "_evaluate", self._evaluate),
            _patches.method("after a step", trainer, "_save_checkpoint", self._trainer_saves),
        ]
        if (way_back := self._returning) is not None:
            wrappers += [
                _patches.method("own resume", trainer, "_load_callback_state", lambda _: self._mislead(way_back)),
                _patches.method("own resume", trainer, "_load_rng_state", _patches.nothing),
                _patches.method("own resume", trainer, "_finalize_training", self._sum_up),
            ]
        for wrapper in wrappers:
            self.patches.enter_context(wrapper)

    def will_load_the_best(self) -> bool:
        state = self._trainer.state
        best = state.best_model_checkpoint if self._trainer.args.load_best_model_at_end else None
        return bool(best) and not str(best).endswith(f"-{state.global_step}")

    # The start

    def _sizes(self, work_out: Method, *arguments: Any, **keywords: Any) -> Any:
        sizes = work_out(*arguments, **keywords)
        self._batches.steps_per_epoch, self._last_step = sizes[1], sizes[-1]
        self._fit.will_end_at(self._last_step)
        return sizes

    def _mislead(self, way_back: WayBack) -> None:
        self._trainer.state.compute_steps(self._trainer.args, self._last_step)
        way_back.mislead()

    def _load_optimizer(self, load: Method, *arguments: Any, **keywords: Any) -> None:
        self._fit.state.optimizers_made()

        def load_it() -> None:
            with contextlib.ExitStack() as undo:
                files.stand_in_for_the_scheduler(self._trainer, undo)
                undo.enter_context(sharded.expecting(self._trainer, self._resume, self._fit.group))
                load(*arguments, **keywords)

        load_it() if self._returning is None else self._returning.load_optimizer(load_it)

    def _train_begins(self, hooks: Method, *arguments: Any, **keywords: Any) -> Any:
        trainer, fit, resume, way_back = self._trainer, self._fit, self._resume, self._returning
        self._batches.loader_is_made(self.patches)
        fit.hooks_begin()
        if fit.trace is not None:
            self.patches.enter_context(_patches.method("step's loss", trainer, "training_step", fit.trace.step))
        if way_back is not None and way_back.resume.is_finished:
            raise Loaded(way_back.result())
        if way_back is not None:
            way_back.prepare()
        if way_back is None or way_back.is_resized:
            self._batches.estimate()
        trainer.control = hooks(*arguments, **keywords)
        # A callback may have set a handler of its own.
        fit.listen()
        fit.best_is(trainer.state.best_model_checkpoint)
        if way_back is None:
            if resume is not None:
                resume.report(files.PROGRESS, _OWN_RESUME)
                resume.report(LOADERS, _OWN_RESUME)
            fit.training_begins(resume)
        elif self._batches.place.is_closed or not self._batches.place.steps:
            self._arrive(way_back)
            self._skips_the_epoch = trainer.control.should_training_stop
            if self._batches.place.epoch >= trainer.state.num_train_epochs:
                self._progress.no_step_follows()
                self._training_ends()
        return trainer.control

    def _arrive(self, way_back: WayBack) -> None:
        """Put back what the hooks and the loader have moved, and do the evaluation that the stop cut short."""
        trainer, resume, place = self._trainer, way_back.resume, self._batches.place
        self._returning, control = None, trainer.control
        had_stopped = resume.facts["stopped_early"] and not resume.is_reopened
        control.should_training_stop = had_stopped or trainer.state.global_step >= trainer.state.max_steps
        way_back.undo_the_hooks()
        if way_back.finds_its_place:
            self._batches.wake(resume)
        if way_back.finds_its_place and not control.should_training_stop:
            resume.report(LOADERS, *self._batches.go_back())
        resume.report(LOADERS)
        self._fit.training_begins(resume)
        if "then_saves" in resume.facts:
            control.should_evaluate, control.should_save = True, resume.facts["then_saves"]
            rest = (self._call.get("trial"), place.epoch, self._call.get("ignore_keys_for_eval"), time.time())
            trainer._maybe_log_save_evaluate(self._progress.loss, None, trainer.model_wrapped, *rest)
            self._follows_a_step = False

    # Epochs and steps

    def _between_steps(self) -> None:
        if not self._holds_gradients:
            self._fit.safe_point()

    def _epoch_begins(self, hooks: Method, *arguments: Any, **keywords: Any) -> Any:
        if self._skips_the_epoch:
            return self._trainer.control
        if not self._batches.place.steps:
            self._between_steps()
        if self._returning is not None:
            self._returning.epoch_begins_again()
        self._fit.epoch_begins()
        control = self._hook(hooks, *arguments, **keywords)
        self._batches.epoch_begins()
        return control

    def _fetch(self, fetch: Method, epoch_iterator: Iterator[Any], *arguments: Any, **keywords: Any) -> Any:
        batches, trainer = self._batches, self._trainer
        if self._returning is not None:
            self._arrive(self._returning)
            if batches.place.is_over or trainer.control.should_training_stop or trainer.control.should_epoch_stop:
                self._stops_after_the_resume = trainer.control.should_training_stop
        if self._skips_the_epoch or self._stops_after_the_resume is not None:
            return fetch(iter(()), *arguments, **keywords)
        batches.follow(epoch_iterator)
        if batches.place.steps and not batches.place.is_over:
            self._between_steps()
        self._fit.heartbeat.step_begins(trainer.state.global_step)
        samples = fetch(batches, *arguments, **keywords)
        if samples[0]:
            batches.step_fetched()
            self._fit.step_fetched()
        return samples

    def _batch_ends(self, has_stepped: bool, hooks: Method, *arguments: Any, **keywords: Any) -> Any:
        self._holds_gradients = not has_stepped
        return self._hook(hooks, *arguments, **keywords)

    def _hook(self, hooks: Method, *arguments: Any, **keywords: Any) -> Any:
        with self._may_end_training(getattr(hooks, "__name__", "")):
            self._trainer.control = hooks(*arguments, **keywords)
        return self._trainer.control

    @contextlib.contextmanager
    def _may_end_training(self, hook: str) -> Iterator[None]:
        before = self._adapter.should_stop
        yield
        if self._adapter.should_stop and not before:
            self._fit.stop_was_set(f"{self._adapter.step}/{self._batches.place.batches}/{hook}")

    def _epoch_ends(self, hooks: Method, *arguments: Any, **keywords: Any) -> Any:
        control, stops, self._stops_after_the_resume = self._trainer.control, self._stops_after_the_resume, None
        if self._skips_the_epoch:
            return control
        if stops is not None:
            # The trainer takes an epoch without a step for one without data.
            control.should_training_stop = stops
        self._fit.heartbeat.beat(Work.BETWEEN_EPOCHS)
        self._batches.epoch_ended(control.should_training_stop)
        return self._hook(hooks, *arguments, **keywords)

    # What follows a step, or an epoch

    def _log_evaluate_save(self, work: Method, loss: Any, *arguments: Any, **keywords: Any) -> None:
        trainer, place = self._trainer, self._batches.place
        self._progress.loss_is(loss)
        self._save_seconds, self._follows_a_step = None, True
        if trainer.control.should_save:
            self._fit.rescue_the_sound_one()
        with self._may_end_training("after"):
            work(loss, *arguments, **keywords)
        self._fit.best_is(trainer.state.best_model_checkpoint)
        if self._save_seconds is not None and not self._holds_gradients:
            self._offer_its_checkpoint()
        if place.is_closed and (trainer.control.should_training_stop or place.epoch >= trainer.state.num_train_epochs):
            self._training_ends()

    def _offer_its_checkpoint(self) -> None:
        trainer, fit, args = self._trainer, self._fit, self._trainer.args
        if args.save_only_model or args.save_on_each_node or args.push_to_hub or not fit.would_adopt():
            return
        output = trainer._get_output_dir(self._call.get("trial"))
        mine = checkpoints.locate(os.path.join(output, f"checkpoint-{trainer.state.global_step}"))
        # A folder with a timestamp may differ between ranks.
        if fit.group.collect(mine, lambda paths: {*paths} == {mine} and files.can_be_resumed(trainer, mine)):
            fit.adopt(mine, self._save_seconds, functools.partial(self._adapter.add_to, state=fit.state.capture()))

    def _evaluate(self, evaluate: Method, *arguments: Any, **keywords: Any) -> Any:
        # Then it is `eval_on_start`, which the first attempt has done.
        if self._has_resumed and not self._follows_a_step:
            return {}
        self._fit.heartbeat.beat(Work.EVALUATION)
        with self._evaluating() if self._follows_a_step else contextlib.nullcontext():
            metrics = evaluate(*arguments, **keywords)
        if self._call.get("trial") is not None:
            self._progress.reports[self._trainer.state.global_step] = getattr(self._trainer, "objective", None)
        return metrics

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        trainer, fit = self._trainer, self._fit
        # A subclass may give the ranks different numbers of batches.
        homes = (getattr(trainer, name).__module__ for name in ("evaluate", "evaluation_loop"))
        in_step = fit.group.size == 1 or all(home.startswith("transformers.") for home in homes)
        may_stop = in_step and not (self._holds_gradients or self._adapter.is_sharded())
        with fit.evaluating(may_stop, then_saves=trainer.control.should_save):
            fit.evaluation_begins(None if may_stop else 0)
            yield

    def _evaluations_loader(self, make: Method, *arguments: Any, **keywords: Any) -> Any:
        loader = make(*arguments, **keywords)
        self._batches.evaluation_loader_is_made()
        return loader

    def _evaluation_batch(self, hooks: Method, *arguments: Any, **keywords: Any) -> Any:
        self._fit.heartbeat.beat(Work.EVALUATION)
        self._fit.evaluation_batch()
        return hooks(*arguments, **keywords)

    def _trainer_saves(self, save: Method, *arguments: Any, **keywords: Any) -> None:
        if not self._fit.trains_in_vain:
            with self._fit.saving() as began:
                save(*arguments, **keywords)
            self._save_seconds = time.monotonic() - began

    def _training_ends(self) -> None:
        self._fit.training_ends()
        self._fit.could_go_on_here(then_loads_the_best=self.will_load_the_best())
        # The trainer now loads its best model, and may wait for an upload.
        self._fit.heartbeat.beat(Work.SAVE)

    def _sum_up(self, sum_up: Method, trial: Any, samples: Any, _: float) -> Any:
        """With the time of all attempts, as the trainer divides the steps of all by it."""
        return sum_up(trial, samples, self._progress.began)
