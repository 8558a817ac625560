"""Has Lightning write a checkpoint, completely, and fail on every rank or on none."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, Callable

import torch

from bridge_client import _patches, checkpoints
from bridge_client.lightning.internals import Internals


def is_asynchronous(trainer: Any) -> bool:
    return isinstance(trainer.strategy.checkpoint_io, Internals(trainer).package().plugins.io.AsyncCheckpointIO)


def write(trainer: Any, path: str) -> None:
    internals, outer = Internals(trainer), trainer.strategy.checkpoint_io
    inner = outer.checkpoint_io if is_asynchronous(trainer) else outer
    stock = type(inner) is internals.package().plugins.io.TorchCheckpointIO
    save = inner.save_checkpoint

    def save_now(_: object, checkpoint: dict[str, Any], path: str, **options: Any) -> None:
        if stock and not checkpoints.is_url(os.fspath(path)):
            with open(path, "wb") as file:
                torch.save(checkpoint, file)
        else:
            save(checkpoint, path, **options)

    with _errors_put_off(trainer.strategy):
        try:
            internals.finish_async_saves()
            with _patches.method("checkpoint writer", outer, "save_checkpoint", save_now), _plain_errors():
                trainer.save_checkpoint(path, weights_only=False)
        except Exception:
            # The other ranks are in the barrier that ends a save.
            trainer.strategy.barrier()
            raise


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """A sharded save raises the ranks' errors on all of them, wrapped in something that is no `Exception`."""
    try:
        yield
    except BaseException as error:
        shards = sys.modules.get("torch.distributed.checkpoint")
        if shards is None or not isinstance(error, shards.CheckpointException):
            raise
        rank, (cause, _) = next(iter(error.failures.items()))
        raise RuntimeError(f"rank {rank} failed with {type(cause).__name__}: {cause}") from error


@contextlib.contextmanager
def _errors_put_off(strategy: Any) -> Iterator[None]:
    """DeepSpeed's errors in writing are raised when the block ends."""
    errors: list[Exception] = []

    def carry_on(write: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        try:
            write(*arguments, **keywords)
        except Exception as error:
            errors.append(error)

    with contextlib.ExitStack() as patches:
        if (engine := getattr(strategy, "deepspeed_engine", None)) is not None:
            writes = [(getattr(engine, "checkpoint_engine", None), name) for name in ("makedirs", "save")]
            for owner, name in (*writes, (engine, "_copy_recovery_script"), (engine, "_write_latest_tag")):
                patches.enter_context(_patches.method("shard writer", owner, name, carry_on))
        yield
    if errors:
        raise errors[0]
