"""The gRPC service. It checks who calls and what they say, and hands the rest to the supervisor."""

from __future__ import annotations

import contextlib
import hmac
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Callable
from urllib.parse import quote

import grpc
from google.protobuf.message import DecodeError

from bridge_client.environment import MAX_STAGE_BYTES
from bridge_client.wire import DEADLINE_SECONDS, LEFT_REQUEST, MAX_REQUEST_BYTES, pb, rpc
from host_agent import ledger

MAX_CALLS = 256
MAX_RECORDS_PER_SECOND = 100
_MAX_TEXT_BYTES = {
    "path": 4096,
    "note": 4096,
    "fingerprint": 128,
    "claim": 64,
    "identity": 64,
    "stage": MAX_STAGE_BYTES,
    "next_batch": 64,
}
_MAX_SECONDS = 7 * 86400

# Takes a request, and gives the future of its reply and of a ticket for what the call wrote to the ledger.
Submit = Callable[[Any], "Future[tuple[Any, Future[bool] | None]]"]


class _Service:
    def __init__(self, token: str, job_ids: Sequence[str], submit: Submit) -> None:
        self._token = token.encode()
        self._job_ids = job_ids
        self._submit = submit
        self._lock = threading.Lock()
        self._second = self._records = 0

    def _answer(self, request: Any, context: grpc.ServicerContext) -> Any:
        if refusal := self.refusal(request):
            context.abort(*refusal)
        if self._floods(request):
            context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"over {MAX_RECORDS_PER_SECOND} records a second; slow down"
            )
        outcome = self._submit(request)
        if not wait([outcome], DEADLINE_SECONDS).done:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the attempt is ending")
        reply, ticket = outcome.result()
        if ticket is not None:
            reply.written = ledger.written(ticket)
        return reply

    GetStatus = RecordCheckpoint = RequestRequeue = _answer

    def refusal(self, request: Any) -> tuple[grpc.StatusCode, str] | None:
        denied = grpc.StatusCode.PERMISSION_DENIED
        if not hmac.compare_digest(request.caller.token.encode(), self._token):
            return denied, "wrong token; the caller is not part of this attempt"
        if request.caller.job_id not in ("", *self._job_ids):
            return denied, "the caller runs in another job, which only inherited these variables; give it its own agent"
        problem = _problem(request)
        return (grpc.StatusCode.INVALID_ARGUMENT, problem) if problem else None

    def _floods(self, request: Any) -> bool:
        if not isinstance(request, pb.RecordCheckpointRequest):
            return False
        with self._lock:
            second = int(time.monotonic())
            self._records = self._records + 1 if second == self._second else 1
            self._second = second
            return self._records > MAX_RECORDS_PER_SECOND


def _problem(message: Any) -> str | None:
    if isinstance(message, pb.RecordCheckpointRequest) and not message.checkpoint.path:
        return "the checkpoint has no path; give one"
    for field, value in message.ListFields():
        name = field.name
        if name == "checkpoint" and (problem := _problem(value)):
            return problem
        if isinstance(value, str) and (len(value.encode()) > _MAX_TEXT_BYTES[name] or "\0" in value):
            return f"{name} may have {_MAX_TEXT_BYTES[name]} bytes at most, and no NUL; change it"
        if isinstance(value, float) and not 0 <= value <= _MAX_SECONDS:
            return f"{name} is {value}; give seconds from 0 to {_MAX_SECONDS}"
        if isinstance(value, int) and value < 0:
            return f"{name} is {value}; give 0 or more"
    return None


@contextlib.contextmanager
def serve(socket: Path, token: str, job_ids: Sequence[str], submit: Submit) -> Iterator[Callable[[], None]]:
    """Gives a function that submits the request which a client has left while the agent was frozen, if any."""
    service = _Service(token, job_ids, submit)

    def collect() -> None:
        with contextlib.suppress(OSError, DecodeError), open(socket.with_name(LEFT_REQUEST), "rb") as file:
            request = pb.RequestRequeueRequest.FromString(file.read(MAX_REQUEST_BYTES))
            if not service.refusal(request):
                submit(request)

    server = grpc.server(
        ThreadPoolExecutor(8),
        maximum_concurrent_rpcs=MAX_CALLS,
        options=[("grpc.max_receive_message_length", MAX_REQUEST_BYTES)],
    )
    rpc.add_BridgeServicer_to_server(service, server)
    server.add_insecure_port(f"unix:{quote(str(socket))}")
    server.start()
    try:
        yield collect
    finally:
        server.stop(None)
