"""Takes the trainer's callbacks for TensorBoard, W&B and MLflow back to where they wrote. Only rank 0's write."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

from bridge_client import _patches
from bridge_client._protocol import checkpoints
from bridge_client._session import wandb_runs
from bridge_client._session.fit import Fit
from bridge_client._session.logs import PART
from bridge_client._state import event_files
from bridge_client._state.best_effort import say_once

_TENSORBOARD, _WANDB, _MLFLOW = "TensorBoardCallback", "WandbCallback", "MLflowCallback"


class Loggers:
    def __init__(self, trainer: Any, fit: Fit) -> None:
        self._trainer, self._fit = trainer, fit
        self._places: dict[str, str] = {}

    def event_writers(self) -> list[Any]:
        return [one.tb_writer for one in self._callbacks(_TENSORBOARD).values() if one.tb_writer is not None]

    def places(self) -> dict[str, str]:
        """By callback, its folder or its run."""
        for name, callback in self._callbacks(_TENSORBOARD).items():
            if event_files.of(callback.tb_writer):
                # tensorboardX has the first.
                folder = getattr(callback.tb_writer, "logdir", None) or callback.tb_writer.get_logdir()
                self._places[name] = checkpoints.locate(folder)
        for name, callback in self._callbacks(_MLFLOW).items():
            if callback._auto_end_run and (run := callback._ml_flow.active_run()):
                self._places[name] = run.info.run_id
        return dict(self._places)

    def go_back(self, patches: contextlib.ExitStack, is_a_trial: bool) -> None:
        """Before any hook."""
        places, run = self._fit.logs.places or {}, self._fit.best_effort.run
        for name, callback in self._callbacks(_TENSORBOARD).items():
            if name in places:
                run(PART, functools.partial(self._write_to, places[name], callback, patches, is_a_trial))
        for name, callback in self._callbacks(_MLFLOW).items():
            if name in places:
                setup = functools.partial(_set_up_mlflow, callback, places[name])
                patches.enter_context(_patches.method("MLflow's run", callback, "setup", setup))

    def hand_back(self) -> None:
        """A train() leaves its W&B run open, and the script may log to it."""
        trainer = self._trainer
        for callback in self._callbacks(_WANDB).values():
            hook = functools.partial(callback.on_train_begin, trainer.args, trainer.state, trainer.control)
            self._fit.best_effort.run(PART, functools.partial(hook, model=trainer.model))

    def wind_down(self) -> None:
        """Before any rank exits, which ends the others. Left alone, W&B would record a failure."""

        def finish() -> None:
            for writer in self.event_writers():
                writer.close()
            if self._callbacks(_WANDB) and (run := wandb_runs.active()) is not None:
                run.finish()
            for callback in self._callbacks(_MLFLOW).values():
                if callback._auto_end_run and callback._ml_flow.active_run():
                    callback._ml_flow.end_run()

        self._fit.best_effort.run(PART, finish)

    def _callbacks(self, kind: str) -> dict[str, Any]:
        """By name: their module is slow to import."""
        found = (
            one
            for one in self._trainer.callback_handler.callbacks
            if any(base.__name__ == kind and base.__module__.startswith("transformers.") for base in type(one).__mro__)
        )
        return {f"{kind} {at}": one for at, one in enumerate(found if self._fit.group.rank == 0 else ())}

    def _write_to(self, folder: str, callback: Any, patches: contextlib.ExitStack, is_a_trial: bool) -> None:
        if callback.tb_writer is not None or not checkpoints.exists(folder):
            return
        if is_a_trial:
            # Its hook derives a folder for each trial.
            writer = functools.partial(_writer_in, folder, callback._SummaryWriter)
            patches.enter_context(_patches.attribute("TensorBoard's folder", callback, "_SummaryWriter", writer))
        else:
            # For good, since an evaluation after train() logs there too. Before version 5, the arguments have it.
            (callback if hasattr(callback, "logging_dir") else self._trainer.args).logging_dir = folder


def _writer_in(folder: str, make: Callable[..., Any], log_dir: object = None, **options: Any) -> Any:
    return make(log_dir=folder, **options)


def _set_up_mlflow(callback: Any, run_id: str, setup: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    mlflow = callback._ml_flow

    def start_run(start: Callable[..., Any], *given: Any, **options: Any) -> Any:
        try:
            run = start(*given, **{**options, "run_id": callback._run_id or run_id})
        except Exception as error:
            say_once(f"warning: the MLflow run {run_id} cannot go on ({type(error).__name__}), so a new one begins")
            return start(*given, **options)
        # It has them, and refuses one that has changed, such as a folder with a timestamp.
        patches.enter_context(_patches.method("MLflow's run", mlflow, "log_params", _patches.nothing))
        return run

    with contextlib.ExitStack() as patches:
        patches.enter_context(_patches.method("MLflow's run", mlflow, "start_run", start_run))
        setup(*arguments, **keywords)
