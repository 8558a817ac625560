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
from collections.abc import Iterable
from typing import Any

from transformers import TrainerCallback

from bridge_client._identity.fingerprint import Fingerprint
from bridge_client._protocol import checkpoints
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.work import Work
from bridge_client._ranks.group import Group
from bridge_client._session.adapter import Adapter
from bridge_client._session.session import Session
from bridge_client._storage import mounts
from bridge_client._transport import calls
from bridge_client.huggingface import files, hooks


class _Hooks(Adapter):
    """What a session can have from the public hooks alone."""

    def __init__(self, stage: str | None, signal: str | int | None) -> None:
        self.session = Session(self, stage, [signal])
        self.steps_taken = 0
        self.model: Any = None

    @property
    def step(self) -> int:
        return self.steps_taken

    def parameters(self) -> Iterable[tuple[object, Any]]:
        return self.model.named_parameters() if self.model is not None else ()

    def save(self, path: str, state: bytes | None, final: bool) -> None:
        from transformers.trainer import Trainer

        # No hook is given the trainer.
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        files.write(next(caller for caller in callers if isinstance(caller, Trainer)), path)


class RequeueCallback(TrainerCallback, hooks.Options):  # type: ignore[misc]
    """Use it as `trainer.train(resume_from_checkpoint=callback.resume_checkpoint())`. With no agent, it does nothing.

    Args:
        stage: names this train(), where a run has several. The default is `$REQUEUE_BRIDGE_STAGE`.
        signal: a warning signal to hear besides the agent's.
    """

    def __init__(self, stage: str | None = None, *, signal: str | int | None = None) -> None:
        self._adapter = _Hooks(stage, signal)
        self._session = self._adapter.session
        self._found: Checkpoint | None = None
        self._has_looked = self._stopping = False
        self._step_ended = 0.0
        self._saved_step = self._epoch_began_at = 0
        self.stage, self.signal = self._session.stage, signal
        self._fingerprint = Fingerprint(self.stage, self._session.best_effort) if self._session.is_active else None
        if self._session.is_active:
            hooks.install()

    @property
    def _is_alone(self) -> bool:
        return self._session.is_active and not self.is_under_a_fit

    def resume_checkpoint(self) -> str | None:
        """The folder to resume from, or None. Call it on every rank, after the `Trainer` is made."""
        if not self._session.is_active or self._has_looked or hooks.unknown_version():
            return self._look()
        # Which fit this is shows only in train(), which looks again.
        self.offered = None
        with contextlib.suppress(BridgeError):
            known = calls.get_status(stage=self.stage, list_checkpoints=True).checkpoints
            folders = (files.folder_of(Checkpoint(one.path, one.step), self._session.stage) for one in known)
            self.offered = next(filter(os.path.isdir, folders), None)
        return self.offered

    def _look(self) -> str | None:
        session = self._session
        if session.is_active and not session.is_open:
            session.begin(Group.of_torch(), self._fingerprint)
        if session.is_open and not self._has_looked:
            self._found, self._has_looked = session.find(), True
        return files.folder_of(self._found, session.stage) if self._found else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        path = self._look() if self._is_alone else None
        if not self._is_alone:
            return
        self._saved_step, self._adapter.model = state.global_step, more.get("model")
        self._session.weights_are_made()
        # The trainer's own checkpoints hold the random state.
        self._session.keep_the_random_start()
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
        self._session.heartbeat.step_begins(state.global_step)
        # No hook tells of an exception, which the script may catch.
        self._session.heartbeat.step_may_be_the_last()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._session.heartbeat.beat(Work.EVALUATION)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._session.heartbeat.beat(Work.BETWEEN_EPOCHS)

    def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if self._is_alone:
            self._step_ended = time.monotonic()
            self._stopping = not control.should_training_stop and self._session.stop_is_due()
            control.should_save |= self._stopping or control.should_training_stop
            if control.should_save:
                self._session.rescue_the_sound_one()
            if control.should_save or control.should_evaluate:
                self._session.heartbeat.beat(Work.SAVE)

    def on_evaluate(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._step_ended = time.monotonic()
        self._session.heartbeat.beat(Work.SAVE)

    def on_save(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if not self._is_alone:
            return
        session, step = self._session, state.global_step
        self._saved_step = self._adapter.steps_taken = step
        # The other ranks may still be writing their random state.
        path = session.group.collect(None, lambda _: checkpoints.locate(f"{args.output_dir}/checkpoint-{step}"))
        if not session.record_theirs(path, time.monotonic() - self._step_ended, control.should_training_stop):
            raise BridgeError(f"the trainer's checkpoint {path} is absent or empty; check the space and quota there")
        if self._stopping and not control.should_training_stop:
            session.leave(step)

    def on_train_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if self._is_alone:
            self._session.close()

    def _save_if_due(self, step: int) -> None:
        if self._session.save_is_due() and step != self._saved_step:
            self._adapter.steps_taken = step
            self._session.save_and_go_on()
