"""Calls to the agent: on its socket where that can be seen, and else through its mailbox."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from bridge_client._protocol import environment
from bridge_client._protocol.codes import CallFailed, Code
from bridge_client._protocol.errors import BridgeError, Unreachable
from bridge_client._protocol.files import LEFT_REQUEST
from bridge_client._protocol.letters import DEADLINE_SECONDS, MAX_REQUEST_BYTES
from bridge_client._protocol.version import REVISION
from bridge_client._transport import mail, messages, notes, unary
from bridge_client._transport.encoding import Message


def get_status(**fields: Any) -> messages.Status:
    return messages.Status.FromString(_call("GetStatus", messages.GetStatusRequest(**fields)))


def record_checkpoint(stage: str, checkpoint: dict[str, Any]) -> messages.RecordCheckpointResponse:
    request = messages.RecordCheckpointRequest(stage=stage, checkpoint=checkpoint)
    return messages.RecordCheckpointResponse.FromString(_call("RecordCheckpoint", request))


def request_requeue(stage: str, checkpoint: dict[str, Any], claim: str = "") -> messages.RequestRequeueResponse:
    request = messages.RequestRequeueRequest(stage=stage, checkpoint=checkpoint, claim=claim)
    return messages.RequestRequeueResponse.FromString(_call("RequestRequeue", request))


def leave_request(stage: str, checkpoint: dict[str, Any], claim: str) -> None:
    """For an agent that is only frozen, which looks for it once the workload has exited."""
    request = messages.RequestRequeueRequest(stage=stage, checkpoint=checkpoint, claim=claim)
    with contextlib.suppress(OSError), contextlib.closing(notes.Note(LEFT_REQUEST, environment.mailbox())) as note:
        note.write(_signed(request))


def as_dict(message: Message) -> dict[str, Any]:
    """The fields that are set, under their names in the protocol."""
    return dict(vars(message))


def _signed(request: Message) -> bytes:
    token = os.environ.get(environment.TOKEN, "")
    vars(request)["caller"] = {"token": token, "job_id": environment.job_id(), "revision": REVISION}
    return request.SerializeToString()


def _call(method: str, request: Message) -> bytes:
    if len(data := _signed(request)) > MAX_REQUEST_BYTES:
        raise BridgeError(f"the request has more than {MAX_REQUEST_BYTES} bytes; shorten the path or the note")
    send, place = (mail.call, box) if (box := environment.mailbox()) else (unary.call, environment.socket_path())
    try:
        return send(place, method, data, DEADLINE_SECONDS)
    except CallFailed as error:
        if error.code in (Code.PERMISSION_DENIED, Code.INVALID_ARGUMENT):
            raise BridgeError(f"the agent refused the call: {error}") from None
        cause = str(error) or error.code.name.lower().replace("_", " ")
        raise Unreachable(f"the agent at {place} does not answer ({cause})") from None
