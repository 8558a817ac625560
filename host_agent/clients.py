"""What the clients of this attempt have said."""

from __future__ import annotations

import signal
import time
from typing import Any, Callable

from bridge_client import wire
from bridge_client.wire import pb
from host_agent import log
from host_agent.run import Run
from host_agent.settings import spell
from host_agent.stages import MAX_STAGES, Stages

_CHECKPOINT_FIELDS = [field.name for field in pb.Checkpoint.DESCRIPTOR.fields]


class Clients:
    def __init__(self, run: Run, write: Callable[..., None], on_change: str) -> None:
        self._run = run
        self._write = write
        self.connected = False
        self.unprotected = False
        self.loop_done = False
        # By claim; evaluations make none, and share "".
        self.open_loops: set[str] = set()
        self.saving_since: dict[str, float] = {}
        self.longest_wait = 0.0
        self.unrecorded_save: float | None = None
        self._told_at: float | None = None
        self._stages = Stages(run, write, on_change)
        self._training: set[str] = set()
        self._signals: set[bool] = set()

    def greet(self, loop: bool) -> None:
        if not self.connected:
            self.connected = True
            self._write("client", loop=loop)

    def first_word_of(self, number: int) -> bool:
        """Clients repeat the signal that they saw. All warnings mean the same, and SIGTERM something else."""
        new = (number == signal.SIGTERM) not in self._signals
        self._signals.add(number == signal.SIGTERM)
        return new

    def hear(self, request: pb.GetStatusRequest, status: pb.Status) -> None:
        """Take in a status request, and add to the reply what concerns its stage."""
        if not self._stages.admit(request, status, self.open_loops):
            self.unprotected, self.loop_done = True, False
            return
        stage, claim = status.match.stage if status.HasField("match") else request.stage, request.claim
        if request.activity == pb.ACTIVITY_STARTING:
            self.open_loops.add(claim)
            self.unprotected = self.loop_done = False
        elif request.activity == pb.ACTIVITY_SAVING and not status.cancelled:
            self.saving_since.setdefault(claim, time.monotonic())
        elif request.activity == pb.ACTIVITY_DONE:
            self.open_loops.discard(claim)
            self.loop_done = True
        if request.HasField("first_step") and stage not in self._training and len(self._training) < MAX_STAGES:
            self._training.add(stage)
            self._write("training", stage=stage, step=request.first_step)
        if request.HasField("save_seconds"):
            self.unrecorded_save = max(self.unrecorded_save or 0.0, request.save_seconds)
        if request.next_batch and (newest := self._run.newest(stage)) and "next_batch" not in newest:
            self._write("batch", stage=stage, next_batch=request.next_batch)
        self.longest_wait = max(self.longest_wait, request.wait_seconds)
        if status.stop_due and self._told_at is None:
            self._told_at = time.monotonic()
        if request.list_checkpoints:
            for record in self._run.checkpoints(stage):
                status.checkpoints.add(**{name: record[name] for name in _CHECKPOINT_FIELDS if name in record})

    def record(self, stage: str, checkpoint: pb.Checkpoint) -> None:
        fields: dict[str, Any] = wire.as_dict(checkpoint)
        newest = self._run.newest(stage)
        same = all(newest.get(name) == fields.get(name) for name in ("path", "step", "final", "fingerprint"))
        # In a later attempt the same path may hold new work, which shows only where there is a step.
        if same and newest is self._run.attempts[-1].last_checkpoint:
            return
        if "save_seconds" not in fields and self._told_at is not None and not checkpoint.fingerprint:
            fields["save_seconds"] = time.monotonic() - self._told_at
        self._write("checkpoint", stage=stage, **fields)
        if self._told_at is not None or checkpoint.final:
            step = f" at step {checkpoint.step}" if "step" in fields else ""
            took = f", saved in {spell(fields['save_seconds'])}" if "save_seconds" in fields else ""
            log.say(f"{'final ' if checkpoint.final else ''}checkpoint{step}{took}: {checkpoint.path}")

    def answered(self, claim: str) -> None:
        self.saving_since.pop(claim, None)
        self.open_loops.discard(claim)
