"""Keeps one log over all attempts. Only rank 0's loggers write."""

from __future__ import annotations

import contextlib
import csv
import functools
import io
import os
import warnings
import zlib
from collections.abc import Iterator
from typing import Any, Callable

from bridge_client import _patches
from bridge_client._protocol import checkpoints
from bridge_client.lightning import internals

PART = "the logs"


def _is(logger: object, *names: str) -> bool:
    """By name, because each of Lightning's packages has its own classes."""
    return any(kind.__name__ in names for kind in type(logger).__mro__)


def whereabouts(trainer: Any) -> list[Any]:
    """Where each logger writes."""
    places: list[Any] = []
    for logger in trainer.loggers:
        if _is(logger, "CSVLogger", "TensorBoardLogger"):
            places.append({"root": checkpoints.locate(logger.save_dir), "version": logger.version})
        else:
            places.append({"mlflow": logger.run_id} if _is(logger, "MLFlowLogger") else {})
    return places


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
        elif checkpoints.exists(place["root"]):
            _close_unused(logger)
            internals.move_logger(logger, place["root"], place["version"])


def _close_unused(logger: Any) -> None:
    getattr(logger.experiment, "close", _patches.nothing)()
    with contextlib.suppress(OSError):
        for entry in os.scandir(logger.log_dir):
            # TensorBoard names a file after its process. This small, it holds only the header.
            if "tfevents" in entry.name and f".{os.getpid()}." in entry.name and entry.stat().st_size < 100:
                os.unlink(entry.path)
        os.rmdir(logger.log_dir)


def csv_tables(trainer: Any) -> list[bytes]:
    """The rows so far, for the checkpoint: a new CSVLogger deletes the old file before any callback runs."""
    tables = []
    for logger in trainer.loggers if trainer.is_global_zero else []:
        logger.save()
        if _is(logger, "CSVLogger"):
            system, path = checkpoints.remote(logger.experiment.metrics_file_path)
            tables.append(zlib.compress(system.cat_file(path) if system.exists(path) else b"", 1))
        elif _is(logger, "TensorBoardLogger"):
            logger.experiment.flush()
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
    for logger in trainer.loggers:
        logger.finalize("success")
        if _is(logger, "WandbLogger") and trainer.is_global_zero:
            logger.experiment.finish()
    patches = contextlib.ExitStack()

    def tear_down(teardown: Callable[[], None]) -> None:
        patches.close()
        teardown()

    patches.enter_context(_patches.attribute("hidden loggers", trainer, "loggers", []))
    patches.enter_context(_patches.method("hidden loggers", trainer.strategy, "teardown", tear_down))
