"""Calls to the agent. Importing this module loads gRPC, so the client does it only when there is an agent."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from bridge_client import environment
from bridge_client._transport import forks, lent
from bridge_client.errors import BridgeError, Unreachable

with lent.fallback():
    import grpc

    from bridge_client.v1 import bridge_pb2 as pb
    from bridge_client.v1 import bridge_pb2_grpc as rpc

__all__ = ["get_status", "pb", "record_checkpoint", "request_requeue", "rpc"]

DEADLINE_SECONDS = 3.0
MAX_REQUEST_BYTES = 32 * 1024
LEFT_REQUEST = "request.pb"


def lifeline(claim: str) -> str:
    """The name of the file beside the socket that a loop keeps locked for as long as it lives.

    It is empty, unless the loop has ended in a way that no signal can have caused.
    """
    return f"loop-{claim.encode().hex()}"


def get_status(**fields: Any) -> pb.Status:
    status: pb.Status = _call("GetStatus", pb.GetStatusRequest(**fields))
    return status


def record_checkpoint(stage: str, checkpoint: dict[str, Any]) -> pb.RecordCheckpointResponse:
    request = pb.RecordCheckpointRequest(stage=stage, checkpoint=checkpoint)
    response: pb.RecordCheckpointResponse = _call("RecordCheckpoint", request)
    return response


def request_requeue(stage: str, checkpoint: dict[str, Any], claim: str = "") -> pb.RequestRequeueResponse:
    request = pb.RequestRequeueRequest(stage=stage, checkpoint=checkpoint, claim=claim)
    response: pb.RequestRequeueResponse = _call("RequestRequeue", request)
    return response


def leave_request(stage: str, checkpoint: dict[str, Any], claim: str) -> None:
    """For an agent that is only frozen, which looks here once the workload has exited."""
    request = pb.RequestRequeueRequest(stage=stage, checkpoint=checkpoint, claim=claim)
    with contextlib.suppress(OSError):
        Path(environment.socket_path()).with_name(LEFT_REQUEST).write_bytes(_signed(request).SerializeToString())


def as_dict(message: pb.Checkpoint | pb.Match) -> dict[str, Any]:
    """The fields that are set, under their names in the protocol."""
    return {
        field.name: value if isinstance(value, (str, int, float)) else list(value)
        for field, value in message.ListFields()
    }


def _signed(request: Any) -> Any:
    request.caller.token = os.environ.get(environment.TOKEN, "")
    request.caller.job_id = environment.job_id()
    return request


def _call(method: str, request: Any) -> Any:
    path = environment.socket_path()
    if _signed(request).ByteSize() > MAX_REQUEST_BYTES:
        raise BridgeError(f"the request has more than {MAX_REQUEST_BYTES} bytes; shorten the path or the note")
    with forks.kept_out():
        outcome = _send(path, method, request)
    if not isinstance(outcome, tuple):
        return outcome
    code, details = outcome
    if code in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.INVALID_ARGUMENT):
        raise BridgeError(f"the agent refused the call: {details}")
    raise Unreachable(f"the agent at {path} does not answer ({code.name.lower().replace('_', ' ')})")


def _send(path: str, method: str, request: Any) -> Any:
    """The reply, or an error's code and text. The error itself would keep gRPC's threads alive."""
    with grpc.insecure_channel(f"unix:{quote(path)}", options=[("grpc.enable_http_proxy", 0)]) as channel:
        try:
            return getattr(rpc.BridgeStub(channel), method)(request, timeout=DEADLINE_SECONDS)
        except grpc.RpcError as error:
            error.__traceback__ = None
            return error.code(), error.details()
