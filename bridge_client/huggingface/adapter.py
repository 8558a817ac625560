"""What a `Fit` asks of the Hugging Face `Trainer`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from transformers import EarlyStoppingCallback

from bridge_client._session.adapter import FitAdapter
from bridge_client._session.fit import Fit
from bridge_client._staging import snapshot
from bridge_client._state import buffers, code, digests, shards, unsaved
from bridge_client._state.attribute_state import Owner
from bridge_client._state.best_effort import PLACE, BestEffort
from bridge_client._state.loaders import Tracked
from bridge_client._state.parts import BUFFERS, LOADERS, WEIGHTS, Part
from bridge_client.huggingface import compared, files, fingerprint, owners, sharded, tensors
from bridge_client.huggingface.batches import Batches
from bridge_client.huggingface.loggers import Loggers
from bridge_client.huggingface.progress import Progress


class TrainerAdapter(FitAdapter):
    """`call` has the arguments of the trainer's loop."""

    def __init__(self, trainer: Any, stage: str | None, signal: str | int | None, call: dict[str, Any]) -> None:
        self.trainer, self.call = trainer, call
        # Ours are not under `output_dir`: scripts refuse one that is not empty, and upload all that is in it.
        self.fit = fit = Fit(self, stage, [signal])
        self.batches = Batches(trainer, fit)
        self.progress = Progress(trainer)
        self.loggers = Loggers(trainer, fit)
        watch = None if self.is_sharded() else lambda: unsaved.Unsaved(tensors.left_out(trainer.model))
        self._unsaved = watch and fit.best_effort.run(unsaved.PART, watch)

    @property
    def step(self) -> int:
        return int(self.trainer.state.global_step)

    @property
    def model(self) -> Any:
        return self.trainer.model

    @property
    def wrapped_model(self) -> Any:
        return self.trainer.model_wrapped

    def fingerprint(self, stage: str, best_effort: BestEffort) -> fingerprint.TrainerFingerprint:
        return fingerprint.TrainerFingerprint(self.trainer, stage, best_effort, self.call)

    # Its checkpoints

    def save(self, path: str, state: bytes | None, final: bool) -> None:
        trainer = self.trainer
        self.add_to(folder := files.write(trainer, path, final), state)
        best = trainer.state.best_model_checkpoint
        if best and trainer.args.load_best_model_at_end and self.fit.group.rank == 0 and not final:
            snapshot.later(functools.partial(files.keep_best, folder, best))

    def add_to(self, folder: str, state: bytes | None) -> None:
        files.write_rank(folder, self.fit.group.rank, state)
        if self.fit.group.rank == 0 and self._unsaved is not None:
            tensors.write(self.model, self._unsaved, files.tensors_in(folder))

    def is_sharded(self) -> bool:
        return files.is_sharded(self.trainer)

    def saves_a_folder(self) -> bool:
        return True

    # Its state

    def parts(self, final: bool) -> Mapping[str, Part]:
        progress = Part("the trainer's state", self.progress.capture, self.progress.restore)
        parts = {files.PROGRESS: progress, LOADERS: Part(PLACE, self.batches.capture)}
        parts[BUFFERS] = buffers.part(self.model, self.trainer.model_wrapped, self.is_sharded())
        if self.is_sharded():
            parts[sharded.BESIDE_THE_ADAPTER] = sharded.beside_the_adapter(self.trainer, self.fit.group)
            parts[WEIGHTS] = shards.part(self.model, [self.trainer.optimizer], final)
        return parts

    def facts(self) -> dict[str, Any]:
        facts = {"sizes": self.sizes(), "is_training": self.model.training, "epochs": self.trainer.state.epoch}
        stepped = shards.stepped([self.trainer.optimizer]) if self.trainer.is_fsdp_enabled else None
        has_the_adapter = self._unsaved is not None and bool(tensors.adapters_of(self.model))
        return {**facts, sharded.STEPPED: stepped, tensors.HAS_THE_ADAPTER: has_the_adapter}

    def sizes(self) -> list[int]:
        args = self.trainer.args
        return [args.world_size, self.trainer._train_batch_size, args.gradient_accumulation_steps]

    def owners(self) -> Mapping[str, Owner]:
        return owners.of(self.trainer)

    def saved_objects(self) -> list[Any]:
        return [self.trainer.args, *self.trainer.callback_handler.callbacks]

    def kept_by_the_framework(self) -> Mapping[str, Mapping[str, Any]]:
        return compared.state_of(self.trainer, self.progress.loss)

    def optimizers(self) -> tuple[list[Any], list[Any]]:
        return [self.trainer.optimizer], [self.trainer.lr_scheduler]

    def loader(self) -> object:
        return self.batches.inner_loader

    # Its logs

    def log_places(self) -> Any:
        return self.loggers.places()

    def event_writers(self) -> list[Any]:
        return self.loggers.event_writers()

    def wind_down(self) -> None:
        self.loggers.wind_down()

    # Its data

    def peek(self) -> Any:
        return digests.only_the_batch(self.batches.peek())

    def hooks_precede_the_fetch(self) -> bool:
        hooks = (one.on_epoch_begin for one in self.trainer.callback_handler.callbacks)
        return not self.batches.place.steps and any(code.is_own(hook) for hook in hooks if inspect.isroutine(hook))

    def loaders(self) -> list[Tracked]:
        return [self.batches.tracked]

    def epoch_is_over(self) -> bool:
        return self.batches.is_between_passes

    def go_back(self, replays: bool) -> None:
        self.batches.go_back(replays)

    # Its end

    @property
    def should_stop(self) -> bool:
        return bool(self.trainer.control.should_training_stop)

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.trainer.control.should_training_stop = value

    def stops_early(self) -> bool:
        return self.should_stop and self.step < self.trainer.state.max_steps

    def has_converged(self) -> bool:
        return any(
            one.early_stopping_patience_counter >= one.early_stopping_patience
            for one in self.trainer.callback_handler.callbacks
            if isinstance(one, EarlyStoppingCallback)
        )

    def limits(self) -> list[Any]:
        return fingerprint.limits(self.trainer)

    def is_at_limit(self, step: int, facts: Mapping[str, Any]) -> bool:
        steps, epochs = self.limits()
        return bool(step >= steps if steps > 0 else facts["epochs"] >= epochs)
