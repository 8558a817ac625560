"""`RequeueCallback`, which gives a train() its options.

Where no `Fit` can follow the trainer's loop, it works alone from the public hooks, with the trainer's own checkpoints
and resume.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
import traceback
from typing import Any

from transformers import TrainerCallback

from bridge_client._protocol import checkpoints
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError, Interrupted
from bridge_client._protocol.work import Work
from bridge_client._ranks.group import Group
from bridge_client._session.connection import Connection
from bridge_client._storage import mounts, shares
from bridge_client._storage.catalog import Catalog
from bridge_client._transport import calls
from bridge_client.huggingface import files, hooks


class RequeueCallback(TrainerCallback, hooks.Options):  # type: ignore[misc]
    """Use it as `trainer.train(resume_from_checkpoint=callback.resume_checkpoint())`. With no agent, it does nothing.

    Args:
        stage: names this train(), where a run has several. The default is `$REQUEUE_BRIDGE_STAGE`.
        signal: a warning signal to hear besides the agent's.
    """

    def __init__(self, stage: str | None = None, *, signal: str | int | None = None) -> None:
        self._loop, self._group, self._store = Connection(stage, [signal], has_workers=True), Group(), Catalog()
        self._found: Checkpoint | None = None
        self._has_looked = self._stopping = False
        self._step_ended = 0.0
        self._saved_step = self._epoch_began_at = 0
        self.stage, self.signal = self._loop.stage, signal
        if self._loop.active:
            hooks.install()

    @property
    def _is_alone(self) -> bool:
        return self._loop.active and not self.is_under_a_fit

    def resume_checkpoint(self) -> str | None:
        """The folder to resume from, or None. Call it on every rank, after the `Trainer` is made."""
        if not self._loop.active or self._has_looked or hooks.unknown_version():
            return self._look()
        # Which fit this is shows only in train(), which looks again.
        self.offered = None
        with contextlib.suppress(BridgeError):
            known = calls.get_status(stage=self.stage, list_checkpoints=True).checkpoints
            folders = (files.folder_of(Checkpoint(one.path, one.step), self._loop.stage) for one in known)
            self.offered = next(filter(os.path.isdir, folders), None)
        return self.offered

    def _look(self) -> str | None:
        if self._loop.active and not self._loop.is_open and self._loop.open(group := Group.of_torch()):
            self._group = group
            self._store.open(group, self._loop.stage, self._loop.offered)
        if self._loop.is_open and not self._has_looked:
            if self._loop.unreachable:
                raise BridgeError(self._loop.unreachable)
            self._found, self._has_looked = self._store.newest_good(self._group), True
            self._loop.training_begins((self._found.step or 0) if self._found else 0)
        return files.folder_of(self._found, self._loop.stage) if self._found else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        path = self._look() if self._is_alone else None
        if not self._is_alone:
            return
        self._saved_step = state.global_step
        if self._found and state.global_step != self._found.step:
            raise BridgeError(
                f"the run has reached {path}, but the trainer is at step {state.global_step}; "
                "call trainer.train(resume_from_checkpoint=callback.resume_checkpoint())"
            )
        if args.save_only_model:
            raise BridgeError("save_only_model leaves out the optimizer, so no run could resume; turn it off")
        if mounts.dies_with_container(place := os.path.abspath(args.output_dir)):
            raise BridgeError(
                f"output_dir {place} dies with the container; mount it: `--container-mounts={place}:{place}`"
            )

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._epoch_began_at = state.global_step
        self._save_if_due(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        # A resume restores the random state before an epoch's iterator is made, but else after the step's fetch.
        if state.global_step != self._epoch_began_at:
            self._save_if_due(state.global_step)
        self._loop.heartbeat.step_begins(state.global_step)
        # No hook tells of an exception, which the script may catch.
        self._loop.heartbeat.step_may_be_the_last()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._loop.heartbeat.beat(Work.EVALUATION)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._loop.heartbeat.beat(Work.BETWEEN_EPOCHS)

    def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if self._is_alone:
            self._step_ended = time.monotonic()
            self._stopping = not control.should_training_stop and self._loop.stop_requested(self._group)
            control.should_save |= self._stopping or control.should_training_stop
            if control.should_save or control.should_evaluate:
                self._loop.heartbeat.beat(Work.SAVE)

    def on_evaluate(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._step_ended = time.monotonic()
        self._loop.heartbeat.beat(Work.SAVE)

    def on_save(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if not self._is_alone:
            return
        group, step, place = (
            self._group,
            state.global_step,
            os.path.join(args.output_dir, f"checkpoint-{state.global_step}"),
        )
        # The other ranks may still be writing their random state.
        path = group.collect(None, lambda _: checkpoints.locate(place))
        if not (fingerprint := shares.fingerprint(group, path)):
            raise BridgeError(f"the trainer's checkpoint {path} is absent or empty; check the space and quota there")
        seconds, self._saved_step = time.monotonic() - self._step_ended, step
        self._loop.record(
            group, Checkpoint(path, step, control.should_training_stop, fingerprint, save_seconds=seconds)
        )
        if self._stopping and not control.should_training_stop:
            self._loop.request(group, Checkpoint("", step), path)
            self._loop.close(group, done=False)
            raise Interrupted

    def on_train_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if self._is_alone:
            self._loop.close(self._group)

    def _save_if_due(self, step: int) -> None:
        loop, group, store = self._loop, self._group, self._store
        if not loop.save_requested(group) or step == self._saved_step:
            return
        from transformers.trainer import Trainer

        # No hook is given the trainer.
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        trainer = next(caller for caller in callers if isinstance(caller, Trainer))
        with loop.saving_periodically(group):
            with loop.saving():
                saved = store.add(store.save(group, lambda path: files.write(trainer, path), step, final=False))
            if loop.record(group, saved):
                store.prune(group)
            group.say(f"periodic save at step {step}: {saved.path}")
