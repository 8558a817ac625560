"""The gRPC server, which hands each call that it accepts to the driver; and what clients leave beside its socket."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Callable, NamedTuple
from urllib.parse import quote

import grpc
from google.protobuf.message import DecodeError

from bridge_client._protocol import files, letters
from bridge_client._protocol.codes import CallFailed, Code
from bridge_client.v1 import bridge_pb2 as pb
from bridge_client.v1 import bridge_pb2_grpc as rpc
from host_agent.core.calls import Call, Reply
from host_agent.ledger.writer import written
from host_agent.runtime import protocol


class Incoming(NamedTuple):
    events: list[Call]
    # Gets the reply, and a ticket for what the call wrote to the ledger.
    outcome: Future[tuple[Reply, Future[bool] | None]]


class Server:
    def __init__(self, socket: Path, job_ids: Sequence[str], post: Callable[[Incoming], None]) -> None:
        self._socket, self._job_ids, self._post = socket, job_ids, post
        self.new_token()
        self._lock = threading.Lock()
        self._second = self._records = 0
        self._server = grpc.server(
            ThreadPoolExecutor(8),
            maximum_concurrent_rpcs=protocol.MAX_CALLS,
            options=[("grpc.max_receive_message_length", letters.MAX_REQUEST_BYTES)],
        )
        rpc.add_BridgeServicer_to_server(self, self._server)
        self._server.add_insecure_port(f"unix:{quote(str(socket))}")
        self._server.start()

    def new_token(self) -> str:
        """Shuts out whatever is left of the launch before."""
        self._token = secrets.token_hex(16)
        return self._token

    def close(self) -> None:
        self._server.stop(None)

    def collect(self) -> None:
        """Pass on the request that a client has left while the agent was frozen, if any."""
        with contextlib.suppress(OSError, DecodeError, CallFailed):
            with open(self._socket.with_name(files.LEFT_REQUEST), "rb") as file:
                request = pb.RequestRequeueRequest.FromString(file.read(letters.MAX_REQUEST_BYTES))
            protocol.check(request, self._token, self._job_ids)
            self._post(Incoming(protocol.events(request), Future()))

    def answer_mail(self, method: int, data: bytes, copy_notes: Callable[[], None]) -> bytes:
        if len(data) > letters.MAX_REQUEST_BYTES:
            raise CallFailed(Code.RESOURCE_EXHAUSTED, f"a request has {letters.MAX_REQUEST_BYTES} bytes at most")
        try:
            request = getattr(pb, f"{letters.METHODS[method]}Request").FromString(data)
        except (IndexError, DecodeError):
            raise CallFailed(Code.INVALID_ARGUMENT, "that is no request of this protocol") from None
        if getattr(request, "activity", None) != pb.ACTIVITY_TRAINING:
            copy_notes()
        return bytes(self._answer(request).SerializeToString())

    def _answer_call(self, request: protocol.Request, context: grpc.ServicerContext) -> Any:
        try:
            return self._answer(request)
        except CallFailed as error:
            context.abort(grpc.StatusCode[error.code.name], str(error))

    GetStatus = RecordCheckpoint = RequestRequeue = _answer_call

    def _answer(self, request: protocol.Request) -> Any:
        protocol.check(request, self._token, self._job_ids)
        if isinstance(request, pb.RecordCheckpointRequest) and self._floods():
            most = protocol.MAX_RECORDS_PER_SECOND
            raise CallFailed(Code.RESOURCE_EXHAUSTED, f"over {most} records a second; slow down")
        self._post(call := Incoming(protocol.events(request), Future()))
        if not wait([call.outcome], letters.DEADLINE_SECONDS).done:
            raise CallFailed(Code.UNAVAILABLE, "the attempt is ending")
        reply, ticket = call.outcome.result()
        return protocol.response(reply, written=ticket is not None and written(ticket))

    def _floods(self) -> bool:
        with self._lock:
            second = int(time.monotonic())
            self._records = self._records + 1 if second == self._second else 1
            self._second = second
            return self._records > protocol.MAX_RECORDS_PER_SECOND
