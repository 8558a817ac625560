"""The checkpoints of one train(): ours at a stop, now and then, and at its end; and the trainer's own."""

from __future__ import annotations

import dataclasses
import os
import pickle
import time
from typing import Any

from bridge_client._protocol import checkpoints
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError
from bridge_client._ranks.group import Group, RankFailed
from bridge_client._session import search
from bridge_client._session.connection import Connection
from bridge_client._state import digests
from bridge_client._state.best_effort import BestEffort
from bridge_client._storage import mounts, shares
from bridge_client._storage.catalog import Catalog
from bridge_client.huggingface import files
from bridge_client.huggingface.tensors import Unsaved

_REST = "the weights that the trainer does not save"


class Saves:
    """`progress` is always this rank's, as `Progress.capture` gave it."""

    def __init__(self, trainer: Any, loop: Connection, best_effort: BestEffort) -> None:
        # Not under `output_dir`: scripts refuse one that is not empty, and upload all that is in it.
        self.store = Catalog()
        # There is work that our newest checkpoint lacks.
        self.unsaved = False
        # The newest checkpoint has yet to get a digest of the batch after it.
        self.owes_next_batch = False
        self._trainer = trainer
        self._loop = loop
        self._best_effort = best_effort
        self._began = time.monotonic()
        self._keeps = False
        self._tensors = None if files.is_sharded(trainer) else best_effort.run(_REST, lambda: Unsaved(trainer.model))

    def weights(self) -> list[str] | None:
        return self._best_effort.run("a digest of the weights", lambda: digests.of_weights(self._trainer.model))

    def are_worth_it(self, group: Group) -> bool:
        """Whether this fit is worth checkpoints that no stop asks for."""
        if not self._keeps:
            seconds = time.monotonic() - self._began
            self._keeps = group.on(0, lambda: bool(self.store.known) or search.current().affords_a_save(seconds))
        return self._keeps

    def save(self, group: Group, progress: bytes | None, final: bool = False, stopped_early: bool = False) -> None:
        trainer = self._trainer

        def write(path: str) -> None:
            folder = files.write(trainer, path)
            self._add_rank(folder, group.rank, progress)
            best = trainer.state.best_model_checkpoint
            if best and trainer.args.load_best_model_at_end and group.rank == 0 and not final:
                files.keep_best(folder, best)

        with self._loop.saving():
            saved = self.store.save(group, write, trainer.state.global_step, final)
        if final:
            size = group.on(0, lambda: self._best_effort.run("its size", lambda: checkpoints.size(saved.path)) or 0)
            saved = dataclasses.replace(saved, size=size, stopped_early=stopped_early)
        if self._record(group, saved):
            self.store.prune(group)
        self.unsaved = False

    def save_and_go_on(self, group: Group, progress: bytes | None) -> None:
        with self._loop.saving_periodically(group):
            self.save(group, progress)
            group.say(f"periodic save at step {self._trainer.state.global_step}: {self.store.newest_path}")

    def save_at_the_end(self, group: Group, progress: bytes | None, final: bool, stopped_early: bool = False) -> None:
        if not self.are_worth_it(group):
            return search.current().explain(group)
        try:
            self.save(group, progress, final, stopped_early)
        except RankFailed:
            raise
        except BridgeError as error:
            # The trained model is in memory, and the code after train() may still put it to use.
            group.say(f"warning: training has finished, but: {error}")

    def adopt(self, group: Group, output: str, progress: bytes | None, seconds: float) -> None:
        """Add our state to the checkpoint that the trainer has just written into `output`, and record it."""
        trainer, args, step = self._trainer, self._trainer.args, self._trainer.state.global_step
        mine = checkpoints.locate(os.path.join(output, f"checkpoint-{step}"))

        def lasts(paths: list[str]) -> bool:
            # A callback may have deleted the optimizer, and a folder with a timestamp may differ between ranks.
            whole = os.path.isdir(mine) if files.is_sharded(trainer) else os.path.isfile(f"{mine}/optimizer.pt")
            whole &= files.is_sharded(trainer) or files.loads_in_its_own_way(trainer) or files.has_weights(mine)
            return whole and {*paths} == {mine} and not mounts.dies_with_container(mine)

        if args.save_only_model or args.save_on_each_node or args.push_to_hub or not group.collect(mine, lasts):
            return
        try:
            group.each(lambda: self._add_rank(mine, group.rank, progress))
        except RankFailed:
            raise
        except (OSError, BridgeError) as error:
            return group.say(f"warning: {mine} will not be resumed from, since our state could not be added: {error}")
        if fingerprint := shares.fingerprint(group, mine):
            self._record(group, Checkpoint(mine, step, False, fingerprint, save_seconds=seconds))

    def _add_rank(self, folder: str, rank: int, progress: bytes | None) -> None:
        files.write_rank(folder, rank, pickle.dumps({"progress": progress, "weights": self.weights()}))
        if rank == 0 and self._tensors is not None:
            self._tensors.write(files.tensors_in(folder))

    def _record(self, group: Group, saved: Checkpoint) -> bool:
        search.current().saved(saved.save_seconds or 0.0, saved.size)
        self.owes_next_batch = not saved.final
        return self._loop.record(group, self.store.add(saved))
