"""One loop's conversation with the agent, which outlives the agent's silence."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

from bridge_client._protocol import environment, letters
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError, Unreachable
from bridge_client._protocol.match import Match
from bridge_client._protocol.text import say
from bridge_client._protocol.version import OTHER_RELEASE, REVISION
from bridge_client._transport import calls
from bridge_client._transport.answers import Recorded, Requeue, Welcome
from bridge_client._transport.messages import Status

# How long these two calls are tried again. Without an answer at the start, the job fails.
_START_SECONDS = 60.0
_REQUEST_SECONDS = 8.0


class Link:
    def __init__(self, stage: str, claim: str) -> None:
        self._stage = stage
        self._claim = claim
        self._warned = False
        self._unrecorded: dict[str, Any] | None = None

    def start(self, identity: str, fingerprint: dict[str, Any]) -> Welcome:
        """Raises where the agent is silent: without its answer, nobody knows where to resume."""
        if os.environ.get(environment.REVISION) != str(REVISION):
            # An agent that knows of no revisions would not refuse the call.
            raise BridgeError(OTHER_RELEASE)
        fields = {"stage": self._stage, "claim": self._claim, "identity": identity, "activity": "ACTIVITY_STARTING"}
        status = _insist(_START_SECONDS, calls.get_status, list_checkpoints=True, **fingerprint, **fields)
        flags = {name: getattr(status, name) for name in ("stage_taken", "stage_in_doubt", "other_command", "stop_due")}
        match = Match(**calls.as_dict(status.match)) if status.HasField("match") else None
        self._stage = match.stage if match else self._stage
        offered, abandoned = (
            [Checkpoint(**calls.as_dict(one)) for one in listed] for listed in (status.checkpoints, status.abandoned)
        )
        left = status.seconds_left if status.HasField("seconds_left") else None
        return Welcome(**flags, seconds_left=left, match=match, checkpoints=offered, abandoned=abandoned)

    def report(self, activity: str, **fields: Any) -> Status | None:
        """The agent's status once it knows the cause of any SIGTERM; None where it is silent."""
        try:
            while True:
                status = calls.get_status(
                    stage=self._stage, claim=self._claim, activity=f"ACTIVITY_{activity}", **fields
                )
                if not status.undecided:
                    return status
                time.sleep(0.05)
        except BridgeError as error:
            self._warn(error)
            return None

    def record(self, checkpoint: dict[str, Any]) -> Recorded:
        self._unrecorded = None
        try:
            reply = calls.record_checkpoint(self._stage, checkpoint)
        except Unreachable as error:
            self._unrecorded = checkpoint
            self._warn(error)
            return Recorded()
        return Recorded(reply.written, reply.goes_back)

    def catch_up(self) -> None:
        """Record what an agent that answers again has missed."""
        if self._unrecorded is not None:
            self.record(self._unrecorded)

    def request(self, checkpoint: dict[str, Any], terminated: bool) -> Requeue:
        """`terminated` says that a SIGTERM came, of which a silent agent may know nothing."""
        try:
            reply = _insist(_REQUEST_SECONDS, calls.request_requeue, self._stage, checkpoint, self._claim)
        except Unreachable as error:
            if not terminated:
                calls.leave_request(
                    self._stage, checkpoint if checkpoint["path"] else self._unrecorded or checkpoint, self._claim
                )
            return Requeue(False, str(error))
        self._unrecorded = None
        if checkpoint["path"] and not reply.written:
            say(
                f"warning: {checkpoint['path']} is not in the ledger yet; if that disk stays full or stuck, "
                "the next attempt may resume from an older checkpoint"
            )
        return Requeue(reply.accepted, reply.message)

    def _warn(self, error: BridgeError) -> None:
        if not self._warned:
            self._warned = True
            say(
                f"warning: {error}; training goes on, and a warning signal still gets a checkpoint. "
                "See the agent's lines in the log"
            )


def once(name: str, key: str, activity: str) -> bool:
    """Whether that command has succeeded in this run. Raises where the agent is silent."""
    return bool(
        _insist(_START_SECONDS, calls.get_status, stage=name, once=key, activity=f"ACTIVITY_{activity}").is_done
    )


def _insist(seconds: float, call: Any, *arguments: Any, **fields: Any) -> Any:
    deadline = time.monotonic() + seconds - letters.DEADLINE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(Unreachable):
            return call(*arguments, **fields)
        time.sleep(0.5)
    return call(*arguments, **fields)
