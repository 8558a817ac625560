"""The callback for the Hugging Face `Trainer`, which keeps that trainer's own checkpoints and resume."""

from __future__ import annotations

import os
import time
from typing import Any

from transformers import TrainerCallback

from bridge_client import checkpoints, mounts
from bridge_client.checkpoints import Checkpoint
from bridge_client.distributed import DistributedBridge
from bridge_client.errors import BridgeError, Interrupted

__all__ = ["RequeueCallback"]


class _Session(DistributedBridge):
    def record_folder(self, path: str, step: int, final: bool, started: float) -> None:
        # The other ranks may still be writing their random state.
        self._ranks.gather(None)
        path, fingerprint = self._ranks.on(0, lambda: (checkpoints.locate(path), checkpoints.fingerprint(path)))
        self._record(Checkpoint(path, step, final, fingerprint, save_seconds=time.monotonic() - started))


class RequeueCallback(TrainerCallback):  # type: ignore[misc]
    """Use it as `trainer.train(resume_from_checkpoint=callback.resume_checkpoint())`. With no agent, it does nothing.

    Args:
        stage: names this train(), where a run has several. The default is `$REQUEUE_BRIDGE_STAGE`.
        signal: a warning signal to hear besides the agent's.
    """

    def __init__(self, stage: str | None = None, *, signal: str | int | None = None) -> None:
        self._bridge = _Session(stage, signal=signal)
        self._asked = False
        self._found: Checkpoint | None = None
        self._stopping = False
        self._step_ended = 0.0

    def resume_checkpoint(self) -> str | None:
        """The folder to resume from, or None. Call it on every rank, after the `Trainer` is made."""
        if not self._asked:
            self._asked, self._found = True, self._bridge.resume_checkpoint()
        return self._found.path if self._found else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        path = self.resume_checkpoint()
        if not self._bridge.active:
            return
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

    def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if self._bridge.active:
            self._step_ended = time.monotonic()
            self._stopping = not control.should_training_stop and self._bridge.stop_requested()
            control.should_save |= self._stopping or control.should_training_stop

    def on_evaluate(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._step_ended = time.monotonic()

    def on_save(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if not self._bridge.active:
            return
        path = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
        self._bridge.record_folder(path, state.global_step, control.should_training_stop, self._step_ended)
        if self._stopping and not control.should_training_stop:
            self._bridge.request_requeue(step=state.global_step)
            self._bridge.close(done=False, together=True)
            raise Interrupted

    def on_train_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._bridge.close()
