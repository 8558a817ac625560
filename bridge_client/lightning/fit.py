"""The bridge during one fit(): where it resumes, where it may stop, and what it records."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import os
import secrets
import time
from collections.abc import Iterator
from typing import Any, Callable, NoReturn

import torch
import torch.distributed as dist

from bridge_client import checkpoints, mounts
from bridge_client.checkpoints import Checkpoint
from bridge_client.errors import BridgeError
from bridge_client.lightning import exact, loggers, writer
from bridge_client.lightning.internals import nothing
from bridge_client.lightning.session import Session

KEY = "requeue_bridge"
FORMAT = 1
_MAX_NOTE_BYTES = 4096


class FitSession(Session):
    def __init__(self, trainer: Any, stage: str | None, replay: bool, **options: Any) -> None:
        super().__init__(trainer, stage, **options)
        self.is_exact = self._internals.complete()
        self._exact = exact.Exact(trainer, self._internals, replay)
        self._resume_from: Checkpoint | None = None
        self._loaded: dict[str, Any] | None = None
        self._copies: dict[str, Any] = {}
        self._to_add: dict[str, Any] | None = None
        self._depth = 0
        self._unsaved = False
        self._step_at_fetch = -1
        self._before_validation: bytes | None = None
        self._weights: torch.Tensor | None = None
        self._first_evaluation_batch = False

    def begin(self) -> None:
        super().begin()
        if not self.active:
            return
        if self._unreachable:
            raise BridgeError(self._unreachable)
        self._own_folder(str(self._trainer.default_root_dir))
        self._resume_from = found = self.resume_checkpoint()
        if found is None:
            return
        if not self._internals.has("choose checkpoint"):
            raise BridgeError(f"this Lightning cannot be told to resume; pass ckpt_path={found.path!r} in a new job")
        note = json.loads(found.note) if found.note.startswith('{"owner"') else {}
        if note.get("owner", self._owner()) != self._owner():
            raise BridgeError(
                f"{found.path} belongs to {note['owner']}, and this fit() is of {self._owner()}; "
                "give each fit() its own name with stage= or REQUEUE_BRIDGE_STAGE"
            )
        loggers.return_to(self._trainer, note.get("loggers", []))

    def add_state(self, checkpoint: dict[str, Any]) -> None:
        if self._to_add is not None:
            checkpoint[KEY] = self._to_add

    def failed(self) -> None:
        if self.active and self.is_exact:
            self._internals.stop_workers()
        super().failed()

    # Resuming

    def _choose_checkpoint(
        self, resume_start: Callable[..., None], path: Any = None, *more: Any, **options: Any
    ) -> None:
        if self._resume_from is None or self._loaded is not None:
            return super()._choose_checkpoint(resume_start, path, *more, **options)
        # It beats the user's ckpt_path, which is where a fine-tuning run began.
        checkpoint = self._internals.load(resume_start, self._resume_from.path)
        ours = checkpoint.get(KEY, {})
        if ours.get("format", FORMAT) > FORMAT:
            raise BridgeError(f"{self._resume_from.path} is from a newer requeue-bridge; upgrade it")
        for callback in self._trainer.checkpoint_callbacks:
            # In another folder, ModelCheckpoint would forget which models were best.
            if "dirpath" in (state := checkpoint.get("callbacks", {}).get(callback.state_key, {})):
                state["dirpath"] = callback.dirpath
        loggers.restore_csv_tables(self._trainer, [_bytes(table) for table in ours.get("csv", [])])
        # Loading may consume these, and they are loaded twice.
        hooked = [callback.state_key for callback in self._trainer.callbacks if exact.has_start_hooks(callback)]
        states = {key: state for key, state in checkpoint.get("callbacks", {}).items() if key in hooked}
        self._copies = copy.deepcopy({"lr_schedulers": checkpoint.get("lr_schedulers"), "callbacks": states})
        # Lightning's own dict, in which `on_load_checkpoint` has yet to make its changes.
        self._loaded = checkpoint

    def _loop_begins(self, install_lightnings_handlers: object) -> None:
        # Not earlier: a tuner's callback runs the same loop for its trials.
        super()._loop_begins(install_lightnings_handlers)
        self._listen().around = self._keep_training
        # The ranks would wait before each step for a flag that only Lightning's own SIGTERM handler sets.
        self._wrap("sigterm broadcast", nothing)
        self._wrap("fit", self._fit)
        if self._resume_from is not None:
            self._wrap("sanity check", nothing)
        for callback in self._trainer.checkpoint_callbacks:
            wrapper = functools.partial(self._periodic_save, callback)
            self._cleanup.enter_context(self._internals.wrap_checkpointer(callback, wrapper))
        if self.is_exact:
            self._wrap("load data", self._exact.data.load_data)
            self._wrap("loader ready", self._exact.data.loader_ready)
            self._wrap("train batch", self._train_batch)
            self._wrap("validation", self._validation)
            self._cleanup.callback(self._exact.data.release)

    def _fit(self, run: Callable[[], None]) -> None:
        self._depth += 1
        try:
            if self._depth > 1:
                return run()
            found, loaded = self._resume_from, {**(self._loaded or {}), **self._copies}
            self._loaded, self._copies = {}, {}
            states = [_bytes(state) for state in loaded.get(KEY, {}).get("ranks", [])]
            if found is not None and found.final:
                self._exact.restore_end(states)
                return self._say(f"this stage has finished, so it is not trained again; loaded {found.path}")
            if self._watch is not None:
                self._watch.training_begins(self._trainer.global_step)
            if states and self.is_exact:
                self._exact.resume(states, loaded, run, self._say_resumed)
            else:
                if found is not None:
                    self._say_resumed(["this is Lightning's own resume, which repeats the epoch's first samples"])
                elif self.is_exact and not self._internals.data_is_due():
                    self._internals.drop_loaders()
                loaded.clear()
                run()
            self._save_final()
        finally:
            self._depth -= 1

    def _say_resumed(self, notes: list[str]) -> None:
        notes = list(dict.fromkeys(note for one_rank in self._ranks.gather(notes) for note in one_rank))
        how = f"; approximate: {'; '.join(notes)}" if notes else ", exactly"
        self._say(
            f"resumed at step {self._trainer.global_step} from {self._resume_from and self._resume_from.path}{how}"
        )

    # Safe points

    def _train_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        # Where the last batch made no optimizer step, gradients are accumulating.
        step = self._internals.steps_taken()
        if (step != self._step_at_fetch or not self._trainer.optimizers) and self._depth == 1 and self.stop_requested():
            self._stop_at(self._exact.capture("fetch", True))
        self._step_at_fetch, self._unsaved = step, True
        stopping = self._trainer.should_stop
        advance(fetcher)
        if self._trainer.should_stop and self._listen().seen:
            self._trainer.should_stop = stopping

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
        # A stop in mid-validation saves this state, so that the validation runs again from its start.
        self._before_validation = self._exact.capture("validation", True) if self._between_steps() else None
        self._weights = exact.weights_probe(self._trainer.lightning_module)
        with loggers.held_back(self._trainer, lambda: self._batches_left > 0):
            result = run()
        self._before_validation, self._weights, self._unsaved = None, None, True
        return result

    def _weights_swapped(self) -> bool:
        mine = self._weights is not None and not self._weights.equal(
            exact.weights_probe(self._trainer.lightning_module)
        )
        return any(self._ranks.gather(mine))

    def evaluation_begins(self, batches: Any) -> None:
        self._batches_left, self._first_evaluation_batch = 0, True
        if self._trainer.sanity_checking or self._before_validation is not None:
            super().evaluation_begins(batches)

    def evaluation_batch(self) -> None:
        if self._first_evaluation_batch and self._batches_left:
            self._first_evaluation_batch = False
            if self._weights_swapped():
                self._batches_left = 0
        super().evaluation_batch()

    def _stop(self) -> NoReturn:
        self._stop_at(self._before_validation)

    def _stop_at(self, state: bytes | None) -> NoReturn:
        if self._unsaved:
            self._save(state, final=False)
        self._leave(self._trainer.global_step)

    # Saving

    def _save(self, state: bytes | None, final: bool) -> None:
        def write(path: str) -> None:
            self._with_state(state, lambda: writer.write(self._trainer, path))

        self.save_checkpoint(write, self._trainer.global_step, final=final)

    def _save_final(self) -> None:
        try:
            self._save(self._exact.capture_end(), final=True)
        except BridgeError as error:
            # The trained model is in memory, and the code after fit() may still put it to use.
            self._say(f"warning: training has finished, but: {error}")

    def _with_state(self, state: bytes | None, save: Callable[[], None], mark: str = "") -> None:
        states: list[Any] = [state] * self._ranks.size
        if self._ranks.size > 1:
            dist.all_gather_object(states, state)
        # As tensors, so that the checkpoint still loads with weights_only=True.
        self._to_add = {
            "format": FORMAT,
            "mark": mark,
            "ranks": [_tensor(one) for one in states if one is not None],
            "csv": [_tensor(table) for table in loggers.csv_tables(self._trainer)],
        }
        try:
            save()
        finally:
            self._to_add = None

    def _periodic_save(self, callback: Any, save: Callable[[Any, str], None], trainer: Any, filepath: str) -> None:
        """Wraps a save by the user's ModelCheckpoint."""
        place = self._internals.current_hook()
        if place not in exact.PLACES or callback.save_weights_only or self._depth != 1:
            return save(trainer, filepath)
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
        else:
            self._report("TRAINING", save_seconds=seconds)

    def _owner(self) -> str:
        task = self._ranks.on(0, lambda: os.environ.get("SLURM_PROCID", "0"))
        # Tasks that each train a model of their own run the same code.
        alone = f" in task {task}" if self._ranks.size == 1 and task != "0" else ""
        return type(self._trainer.lightning_module).__name__ + alone

    def _note(self) -> str:
        owner = self._owner()
        note = self._ranks.on(0, lambda: json.dumps({"owner": owner, "loggers": loggers.whereabouts(self._trainer)}))
        return note if len(note) <= _MAX_NOTE_BYTES else json.dumps({"owner": owner})


def _lasting_fingerprint(path: str, mark: str) -> str:
    """Empty for a checkpoint that the next attempt could not use."""
    try:
        return "" if mounts.dies_with_container(path) else mark or checkpoints.fingerprint(path)
    except OSError:
        return ""


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _bytes(tensor: torch.Tensor) -> bytes:
    return bytes(tensor.tolist())
