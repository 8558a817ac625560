"""What a rank has in memory that the trainer's checkpoint lacks, or that its resume passes over."""

from __future__ import annotations

import dataclasses
import pickle
import re
import time
from typing import Any

from transformers import EarlyStoppingCallback
from transformers.trainer_callback import ExportableState

from bridge_client._state import code, optimizers, randomness
from bridge_client._state.best_effort import BestEffort
from bridge_client.huggingface import marks
from bridge_client.huggingface.batches import Batches
from bridge_client.huggingface.holdings import Holdings

PART = "the state for an exact resume"
_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos", "objective")
# Of `TrainerState`: what follows from this attempt's arguments.
_OF_THE_ARGUMENTS = re.compile(r"(max|logging|eval|save)_steps|num_train_epochs|train_batch_size|is_\w+_process_zero")


class Progress:
    """Made before the first hook runs."""

    def __init__(self, trainer: Any, batches: Batches, best_effort: BestEffort) -> None:
        self.settings: optimizers.Settings | None = None
        # What a search's trial has been told, by step.
        self.reports: dict[int, Any] = {}
        self.began = time.time()
        self._trainer = trainer
        self._batches = batches
        self._best_effort = best_effort
        self.holdings: Holdings | None = None
        self._trained_at_first = self._trains()
        self._loss: Any = None
        self._owed_loss: Any = None

    def note_settings(self) -> None:
        """The optimizer is made, and not yet restored."""
        trainer = self._trainer

        def parts() -> tuple[list[Any], list[Any]]:
            return [trainer.optimizer], [trainer.lr_scheduler]

        self.settings = self.settings or self._best_effort.run(optimizers.PART, lambda: optimizers.Settings(parts))

    def watch(self) -> None:
        """Callbacks, subclasses and models keep their counts and results in plain attributes."""
        self.holdings = Holdings(self._trainer)

    @property
    def loss(self) -> Any:
        """The sum since the last line of the log. Before version 5 it is a local of the trainer's loop."""
        return getattr(self._trainer, "_tr_loss", self._loss)

    def loss_is(self, loss: Any) -> None:
        if loss is not self._owed_loss and self._owed_loss is not None:
            loss += self._owed_loss
            self._owed_loss = None
        self._loss = loss

    def no_step_follows(self) -> None:
        if self._owed_loss is not None:
            self._trainer._total_loss_scalar += self._owed_loss.item()

    def has_converged(self) -> bool:
        return any(
            one.early_stopping_patience_counter >= one.early_stopping_patience
            for one in self._trainer.callback_handler.callbacks
            if isinstance(one, EarlyStoppingCallback)
        )

    def sizes(self) -> list[int]:
        args = self._trainer.args
        return [args.world_size, self._trainer._train_batch_size, args.gradient_accumulation_steps]

    def capture(self, **more: Any) -> bytes | None:
        return self._best_effort.run(PART, lambda: pickle.dumps({**self._fields(), **more}))

    def _fields(self) -> dict[str, Any]:
        trainer, control, place = self._trainer, self._trainer.control, self._batches.place
        ends_its_epoch = control.should_epoch_stop and not place.is_closed and place.steps > 0
        return {
            "place": {**vars(place), "is_over": place.is_over or ends_its_epoch},
            "state": {field.name: getattr(trainer.state, field.name) for field in dataclasses.fields(trainer.state)},
            "sums": {name: vars(trainer)[name] for name in _SUMS if name in vars(trainer)},
            "loss": self.loss,
            "seconds": time.time() - self.began,
            "stopped_early": control.should_training_stop and trainer.state.global_step < trainer.state.max_steps,
            "converged": self.has_converged(),
            "reports": self.reports,
            "attributes": self.holdings.attributes() if self.holdings else {},
            "states": self.holdings.states() if self.holdings else {},
            "trains": {name: now for name, now in self._trains().items() if now != self._trained_at_first.get(name)},
            "is_training": trainer.model.training,
            "random": randomness.take(self._batches.inner_loader),
            "sizes": self.sizes(),
            "limits": marks.limits(trainer),
            "settings": self.settings.stored() if self.settings else {},
            "code": code.sources(),
            "lost": list(self._best_effort.lost.values()),
        }

    def _trains(self) -> dict[str, bool]:
        return {name: one.requires_grad for name, one in self._trainer.model.named_parameters()}

    def restore_state(self, kept: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(item for item in kept["state"].items() if not _OF_THE_ARGUMENTS.fullmatch(item[0]))
        # The trainer's save fails on a callback that has been added since.
        for one in trainer.callback_handler.callbacks:
            if isinstance(one, ExportableState):
                trainer.state.stateful_callbacks.setdefault(type(one).__name__, one.state())
        vars(trainer).update(kept["sums"])
        self.reports, self.began = kept["reports"], time.time() - kept["seconds"]
        if kept["loss"] is not None and hasattr(trainer, "_tr_loss"):
            trainer._tr_loss.copy_(kept["loss"])
        elif kept["loss"] is not None:
            self._loss = self._owed_loss = kept["loss"].to(trainer.args.device)

    def restore_attributes(self, kept: dict[str, Any], goes_on: bool) -> list[str]:
        """Returns those that are not as they were. Where training `goes_on`, the hooks for its start have run."""
        # A callback may have frozen or thawed layers.
        trains = {**self._trained_at_first, **kept["trains"]} if "trains" in kept else {}
        for name, parameter in self._trainer.model.named_parameters():
            if trains.get(name, parameter.requires_grad) != parameter.requires_grad:
                parameter.requires_grad_(trains[name])
        return self.holdings.restore(kept, goes_on) if self.holdings else []
        return self.holdings.restore(kept, goes_on) if self.holdings else []
