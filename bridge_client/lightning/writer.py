"""Has Lightning write a checkpoint, completely, and fail on every rank or on none."""

from __future__ import annotations

import os
from typing import Any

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

    try:
        internals.finish_async_saves()
        with _patches.method("checkpoint writer", outer, "save_checkpoint", save_now):
            trainer.save_checkpoint(path, weights_only=False)
    except Exception:
        # The other ranks are in the barrier that ends a save.
        trainer.strategy.barrier()
        raise
