"""Has Lightning write a checkpoint, completely, and fail on every rank or on none."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable

import torch

from bridge_client import _patches
from bridge_client._protocol import checkpoints
from bridge_client._ranks.group import Group
from bridge_client._state import shards
from bridge_client._storage import put_off
from bridge_client._storage.shares import plain_errors
from bridge_client.lightning.internals import Internals, overrides


def is_asynchronous(trainer: Any) -> bool:
    internals = Internals(trainer)
    kind = internals.package().plugins.io.AsyncCheckpointIO
    return isinstance(trainer.strategy.checkpoint_io, kind) and not internals.saves_a_folder()


def write(group: Group, trainer: Any, path: str) -> None:
    internals, outer = Internals(trainer), trainer.strategy.checkpoint_io
    inner = outer.checkpoint_io if is_asynchronous(trainer) else outer
    stock = type(inner) is internals.package().plugins.io.TorchCheckpointIO
    save = inner.save_checkpoint
    # Whether the other ranks will wait for this one in the barrier that ends a save.
    is_awaited = True

    def save_now(_: object, checkpoint: dict[str, Any], path: str, **options: Any) -> None:
        if stock and not checkpoints.is_url(os.fspath(path)):
            with open(path, "wb") as file:
                torch.save(checkpoint, file)
        else:
            save(checkpoint, path, **options)

    def dump_together(dump: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """A rank that failed alone would leave the others in the collectives of the save."""
        nonlocal is_awaited
        is_awaited, made = False, []

        def prepare() -> None:
            # These run before the optimizer's state is gathered.
            hooked = [one for one in trainer.callbacks if overrides(one, "state_dict")]
            with put_off.errors((callback, "state_dict") for callback in hooked):
                made.append(dump(*arguments, **keywords))
            internals.finish_async_saves()
            if internals.saves_a_folder():
                os.makedirs(path, exist_ok=True)

        group.each(prepare)
        is_awaited = True
        return made[0]

    with contextlib.ExitStack() as stack:
        stack.enter_context(put_off.errors(put_off.deepspeed_writes(internals.engine())))
        if is_sharded := internals.is_sharded():
            stack.enter_context(internals.wrap("checkpoint's content", dump_together))
            stack.enter_context(shards.without_made_up_state(trainer.optimizers))
        try:
            if not is_sharded:
                internals.finish_async_saves()
            with _patches.method("checkpoint writer", outer, "save_checkpoint", save_now), plain_errors():
                trainer.save_checkpoint(path, weights_only=False)
        except Exception:
            if is_awaited:
                trainer.strategy.barrier()
            raise
