"""What the trainer has in memory that its checkpoint lacks, or that its resume passes over."""

from __future__ import annotations

import dataclasses
import re
import time
from typing import Any

from transformers.trainer_callback import ExportableState

_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos", "objective")
# Of `TrainerState`: what follows from this attempt's arguments.
_OF_THE_ARGUMENTS = re.compile(r"(max|logging|eval|save)_steps|num_train_epochs|train_batch_size|is_\w+_process_zero")


class Progress:
    def __init__(self, trainer: Any) -> None:
        # What a search's trial has been told, by step.
        self.reports: dict[int, Any] = {}
        self.began = time.time()
        self._trainer = trainer
        self._loss: Any = None
        self._owed_loss: Any = None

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

    def capture(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "state": {field.name: getattr(trainer.state, field.name) for field in dataclasses.fields(trainer.state)},
            "sums": {name: vars(trainer)[name] for name in _SUMS if name in vars(trainer)},
            "loss": self.loss,
            "seconds": time.time() - self.began,
            "reports": self.reports,
        }

    def restore(self, kept: dict[str, Any]) -> None:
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
        trial: Any = getattr(trainer, "_trial", None)
        # Optuna takes no reports where a study has several aims.
        if hasattr(trial, "report") and len(getattr(getattr(trial, "study", None), "directions", ())) == 1:
            for step, objective in self.reports.items():
                trial.report(objective, step)
