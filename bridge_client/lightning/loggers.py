"""Keeps one log over all attempts. Only rank 0's loggers write."""

from __future__ import annotations

import contextlib
import csv
import functools
import io
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from typing import Any, Callable

from bridge_client import _patches
from bridge_client._protocol import checkpoints
from bridge_client._session import logs, wandb_runs
from bridge_client._session.fit import Fit
from bridge_client._state import event_files
from bridge_client.lightning import internals

PART = logs.PART
# A URL with a password or a token.
_SECRET = re.compile(r"://([^/]*:[^/]*@|.*\?)")
# Those that this process has gone back to.
_mlflow_runs: set[str] = set()


def _is(logger: object, *names: str) -> bool:
    """By name, because each of Lightning's packages has its own classes."""
    return any(kind.__name__ in names for kind in type(logger).__mro__)


def whereabouts(trainer: Any) -> list[Any]:
    """Where each logger writes."""
    places: list[Any] = []
    for logger in trainer.loggers:
        if _is(logger, "CSVLogger", "TensorBoardLogger"):
            root = checkpoints.locate(logger.save_dir)
            places.append({"root": None if _SECRET.search(root) else root, "version": logger.version})
        else:
            places.append({"mlflow": logger.run_id} if _is(logger, "MLFlowLogger") else {})
    return places


def event_writers(trainer: Any) -> list[Any]:
    return [logger.experiment for logger in trainer.loggers if _is(logger, "TensorBoardLogger")]


def unopened_wandb(trainer: Any) -> list[Any]:
    """The loggers that will call `wandb.init()` themselves."""
    found = (logger for logger in trainer.loggers if _is(logger, "WandbLogger") and wandb_runs.active() is None)
    return [logger for logger in found if getattr(logger, "_experiment", True) is None]


def reopen_wandb(loggers: list[Any], fit: Fit) -> None:
    """Now that the fit is known, `wandb.init()` gives its run."""
    if loggers and fit.logs.is_in_another_wandb_run():
        fit.group.say(f"the W&B run {wandb_runs.active().id} was opened before the fit was known, and is not its run")
        wandb_runs.active().finish()
        for logger in loggers:
            logger._experiment = None
        for logger in loggers:
            _ = logger.experiment


def go_back(trainer: Any, fit: Fit, patches: contextlib.ExitStack) -> None:
    """To where an earlier launch of this fit wrote, before any other callback's setup()."""
    if not (places := fit.logs.places):
        return
    return_to(trainer, places)
    for logger, now, place in zip(trainer.loggers, whereabouts(trainer), places):
        if now == place and hasattr(logger, "_default_hp_metric"):
            patches.enter_context(_patches.attribute("first hp_metric", logger, "_default_hp_metric", False))
        elif now == place and _is(logger, "CSVLogger") and not fit.known:
            system, table = checkpoints.remote(f"{logger.log_dir}/metrics.csv")
            if system.exists(table):
                system.mv(table, f"{table}.undone")


def keep_first_parameters(trainer: Any, patches: contextlib.ExitStack) -> None:
    """An MLflow run that goes on would raise for one that has changed, such as a folder with a timestamp."""

    def log(logger: Any, log_now: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        with contextlib.suppress(Exception) if logger.run_id in _mlflow_runs else contextlib.nullcontext():
            log_now(*arguments, **keywords)

    for logger in (one for one in trainer.loggers if _is(one, "MLFlowLogger")):
        patches.enter_context(
            _patches.method("MLflow's run", logger, "log_hyperparams", functools.partial(log, logger))
        )


def return_to(trainer: Any, places: list[Any]) -> None:
    """Lightning has just opened a new version or run for each logger. Drop that, and go back to the old."""
    for logger, now, place in zip(trainer.loggers, whereabouts(trainer) if trainer.is_global_zero else [], places):
        if place == now or place.keys() != now.keys():
            continue
        if "mlflow" in place:
            with contextlib.suppress(Exception):
                # Raises where the old run is gone, as with a store inside the container.
                logger.experiment.update_run(place["mlflow"], status="RUNNING")
                if not logger.experiment.get_run(now["mlflow"]).data.metrics:
                    logger.experiment.delete_run(now["mlflow"])
                internals.move_mlflow_logger(logger, place["mlflow"])
                _mlflow_runs.add(place["mlflow"])
        elif checkpoints.exists(root := place["root"] or logger.save_dir):
            _close_unused(logger)
            internals.move_logger(logger, root, place["version"])


def _close_unused(logger: Any) -> None:
    files = event_files.of(logger.experiment)
    getattr(logger.experiment, "close", _patches.nothing)()
    with contextlib.suppress(OSError):
        for path in files:
            # This small, it holds only the header.
            if os.path.getsize(path) < 100:
                os.unlink(path)
        os.rmdir(logger.log_dir)


def csv_tables(trainer: Any) -> list[bytes]:
    """The rows so far, for the checkpoint: a new CSVLogger deletes the old file before any callback runs."""
    tables = []
    for logger in trainer.loggers if trainer.is_global_zero else []:
        logger.save()
        if _is(logger, "CSVLogger"):
            system, path = checkpoints.remote(logger.experiment.metrics_file_path)
            tables.append(zlib.compress(system.cat_file(path) if system.exists(path) else b"", 1))
    return tables


def restore_csv_tables(trainer: Any, tables: list[bytes]) -> None:
    loggers = [logger for logger in trainer.loggers if _is(logger, "CSVLogger") and trainer.is_global_zero]
    for logger, table in zip(loggers, map(zlib.decompress, tables)):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Experiment logs directory")
            writer = logger.experiment
        system, path = checkpoints.remote(writer.metrics_file_path)
        if table:
            system.pipe_file(path, table)
            writer.metrics_keys = next(csv.reader(io.StringIO(table.decode())))
        elif system.exists(path):
            # Lightning 2.2 keeps the old file, whose rows are all from after the checkpoint.
            system.rm(path)


@contextlib.contextmanager
def held_back(trainer: Any, may_stop: Callable[[], bool]) -> Iterator[None]:
    """Log a validation's steps only once it is sure to end. One that is stopped runs, and logs, again."""
    held: list[Callable[[], None]] = []

    def flush() -> None:
        while held:
            held.pop(0)()

    def log(log_now: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        held.append(functools.partial(log_now, *arguments, **keywords))
        if not may_stop():
            flush()

    with contextlib.ExitStack() as stack:
        for logger in trainer.loggers:
            stack.enter_context(_patches.method("logger metrics", logger, "log_metrics", log))
        yield
    flush()


def finish(trainer: Any) -> None:
    """Before any rank exits, which ends the others. Left to Lightning, the loggers would record a failure."""
    loggers = list(trainer.loggers)
    patches = contextlib.ExitStack()

    def tear_down(teardown: Callable[[], None]) -> None:
        patches.close()
        teardown()

    patches.enter_context(_patches.attribute("hidden loggers", trainer, "loggers", []))
    patches.enter_context(_patches.method("hidden loggers", trainer.strategy, "teardown", tear_down))
    for logger in loggers:
        logger.finalize("success")
        if _is(logger, "WandbLogger") and trainer.is_global_zero:
            logger.experiment.finish()
