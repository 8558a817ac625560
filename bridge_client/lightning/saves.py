"""The checkpoints of one fit(): ours at a stop, now and then, and at its end; and the user's ModelCheckpoint's."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import secrets
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Callable

from bridge_client._protocol import checkpoints, environment
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError
from bridge_client._ranks.group import Group, RankFailed
from bridge_client._state import code, optimizers, randomness
from bridge_client._state.best_effort import PLACE, BestEffort
from bridge_client._storage import mounts, shares
from bridge_client.lightning import loggers, shards, writer
from bridge_client.lightning.finished import Finished
from bridge_client.lightning.session import Session
from bridge_client.lightning.stored import KEY, Stored

if TYPE_CHECKING:
    from bridge_client.lightning.exact import Exact

# A save by ModelCheckpoint in any other hook is nothing to resume from.
HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
_MAX_NOTE_BYTES = 4096


class Saves:
    # Set as the loop begins.
    finished: Finished

    def __init__(self, session: Session, best_effort: BestEffort) -> None:
        # There is work that the checkpoint which the fit began from lacks.
        self.unsaved = False
        # The newest checkpoint has yet to get a digest of the batch after it.
        self.owes_next_batch = False
        self.settings: optimizers.Settings | None = None
        self._session = session
        self._trainer = session.trainer
        self._best_effort = best_effort
        self._to_add: dict[str, Any] | None = None
        self._keeps = False

    def note_settings(self) -> None:
        """The optimizers are made, and not yet restored."""

        def parts() -> tuple[list[Any], list[Any]]:
            return self._trainer.optimizers, [config.scheduler for config in self._trainer.lr_scheduler_configs]

        self.settings = self.settings or self._best_effort.run(optimizers.PART, lambda: optimizers.Settings(parts))

    def add_state(self, checkpoint: dict[str, Any]) -> None:
        if self._to_add is not None:
            checkpoint[KEY] = self._to_add

    def are_worth_it(self, group: Group) -> bool:
        """Whether this fit is worth checkpoints that no stop asks for."""
        if not self._keeps:
            affords = self._session.search.affords_a_save(time.monotonic() - self._session.began)
            self._keeps = group.on(0, lambda: affords or bool(self._session.store.known))
        return self._keeps

    def save(self, group: Group, state: bytes | None, final: bool = False) -> None:
        loop, store, trainer = self._session.loop, self._session.store, self._trainer
        if not loop.is_open:
            return
        # A loader's state that could not be taken once would fail Lightning's save too.
        without = (
            self._session.internals.without_loader_states if PLACE in self._best_effort.lost else contextlib.nullcontext
        )

        def write(path: str) -> None:
            writer.write(group, trainer, path)
            if self._session.internals.saves_a_folder():
                shards.write_state(path, group.rank, state)

        with loop.saving() as began, without(), self._adding(group, state):
            saved = store.save(group, write, trainer.global_step, final)
        saved = dataclasses.replace(saved, note=self._note(group), save_seconds=time.monotonic() - began)
        if final:
            size = group.on(0, lambda: self._best_effort.run("its size", lambda: checkpoints.size(saved.path)) or 0)
            saved = dataclasses.replace(saved, size=size, stopped_early=bool(trainer.should_stop))
        if loop.record(group, store.add(saved)):
            store.prune(group)
        self.owes_next_batch = not final

    def save_and_go_on(self, group: Group, capture: Callable[[], bytes | None]) -> None:
        """A periodic save. `capture` gives this rank's state for an exact resume."""
        session, step, began = self._session, self._trainer.global_step, time.monotonic()
        is_saved = session.store.known and session.store.known[0].step == step and self._trainer.optimizers
        if is_saved or not (self.unsaved and self.are_worth_it(group)):
            return
        # The script's hooks for a save may draw random numbers, and the run must go on as it would have without it.
        drawn = self._best_effort.run("the random state", randomness.take)
        with session.loop.saving_periodically(group):
            self.save(group, capture())
            group.say(f"periodic save at step {step}: {session.store.newest_path}")
        self._best_effort.run("the random state", lambda: randomness.put(drawn or {}))
        session.search.saved(time.monotonic() - began)

    def save_final(self, group: Group) -> None:
        session, budget, started = self._session, self._session.search, time.monotonic()
        budget.last_fit_seconds = started - session.began
        if not self.are_worth_it(group):
            budget.explain(group)
            return
        session.speak_up(group)
        try:
            self.save(group, self.finished.capture(), final=True)
        except BridgeError as error:
            # The trained model is in memory, and the code after fit() may still put it to use.
            group.say(f"warning: training has finished, but: {error}")
        budget.saved(time.monotonic() - started, session.store.known[0].size if session.store.known else 0)

    def wants(self, group: Group, callback: Any) -> bool:
        """Whether the save that this ModelCheckpoint is about to make could be resumed from."""
        in_hook = self._session.internals.current_hook() in HOOKS
        return in_hook and not callback.save_weights_only and self.are_worth_it(group)

    def adopt(self, group: Group, callback: Any, save: Callable[[], None], filepath: str, exact: Exact | None) -> None:
        """Add our state to that save, and record it."""
        loop, internals = self._session.loop, self._session.internals
        self._session.speak_up(group)
        if not loop.is_open or (internals.is_sharded() and checkpoints.is_url(checkpoints.locate(filepath))):
            return save()
        internals.mark_saved(callback, filepath)
        # With an asynchronous save the file is not there yet, so it is known by a mark inside it.
        mark = checkpoints.MARK + secrets.token_hex(8) if writer.is_asynchronous(self._trainer) else ""
        with loop.saving() as began, self._adding(group, state := exact.capture_in_hook() if exact else None, mark):
            save()
            if mark and not internals.async_saves_copy():
                internals.finish_async_saves()
        seconds = None if mark else time.monotonic() - began
        path = group.on(0, lambda: checkpoints.locate(filepath))
        lasts = group.on(0, lambda: not mounts.dies_with_container(path)) and self._add_to_folder(group, path, state)
        fingerprint = lasts and (mark or shares.fingerprint(group, path))
        if fingerprint and not (exact and exact.weights_swapped(group)):
            saved = Checkpoint(path, self._trainer.global_step, False, fingerprint, self._note(group), seconds)
            loop.record(group, self._session.store.add(saved))
            self.owes_next_batch = True
        else:
            loop.report(group, "TRAINING", save_seconds=seconds)
        self._session.search.saved(time.monotonic() - began)

    def _add_to_folder(self, group: Group, path: str, state: bytes | None) -> bool:
        """Whether the user's checkpoint now has the ranks' states. A failure must not cost their training."""
        try:
            if self._session.internals.saves_a_folder():
                group.each(lambda: shards.write_state(path, group.rank, state))
        except RankFailed:
            raise
        except (OSError, BridgeError) as error:
            group.say(f"warning: {path} will not be resumed from, since the ranks' state could not be added: {error}")
            return False
        return True

    @contextlib.contextmanager
    def _adding(self, group: Group, state: bytes | None, mark: str = "") -> Iterator[None]:
        """Checkpoints that Lightning makes inside the block get our key."""
        best_effort, states = self._best_effort, {}
        if not self._session.internals.saves_a_folder():
            # A strategy of the user's may have each rank write a checkpoint of its own.
            states = dict(enumerate(group.bytes_to_first(state))) or ({group.rank: state} if state else {})
        self._to_add = Stored(
            world_size=group.size,
            ranks=states,
            csv=best_effort.run(loggers.PART, lambda: loggers.csv_tables(self._trainer)) or [],
            mark=mark,
            code=best_effort.run(code.PART, code.sources) or {},
            settings=(self.settings and best_effort.run(optimizers.PART, self.settings.stored)) or {},
            counters=best_effort.run("the module's counters", self.finished.counters) or {},
            lost=list(best_effort.lost.values()),
        ).packed()
        try:
            yield
        finally:
            self._to_add = None

    def _note(self, group: Group) -> str:
        owner = owner_of(group, self._trainer)
        places = group.on(0, lambda: self._best_effort.run(loggers.PART, lambda: loggers.whereabouts(self._trainer)))
        note = json.dumps({"owner": owner, "loggers": places or []})
        return note if len(note) <= _MAX_NOTE_BYTES else json.dumps({"owner": owner})


def read_note(checkpoint: Checkpoint) -> dict[str, Any]:
    return json.loads(checkpoint.note) if checkpoint.note.startswith('{"owner"') else {}


def owner_of(group: Group, trainer: Any) -> str:
    # Tasks that each train a model of their own run the same code.
    task = environment.task()[0] if group.size == 1 else "0"
    return type(trainer.lightning_module).__name__ + f" in task {task}" * (task != "0")
