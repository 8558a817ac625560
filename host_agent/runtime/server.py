"""The gRPC server, which hands each call that it accepts to the driver; and what clients leave beside its socket."""

from __future__ import annotations

import contextlib
import fcntl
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

from bridge_client import wire
from bridge_client.wire import pb, rpc
from host_agent import service
from host_agent.core.events import Call, LoopGone
from host_agent.ledger.writer import written


class Incoming(NamedTuple):
    request: Call
    # Gets the reply, and a ticket for what the call wrote to the ledger.
    outcome: Future[tuple[Any, Future[bool] | None]]


class Server:
    def __init__(self, socket: Path, job_ids: Sequence[str], post: Callable[[Incoming], None]) -> None:
        self._socket, self._job_ids, self._post = socket, job_ids, post
        self.new_token()
        self._lock = threading.Lock()
        self._second = self._records = 0
        self._server = grpc.server(
            ThreadPoolExecutor(8),
            maximum_concurrent_rpcs=service.MAX_CALLS,
            options=[("grpc.max_receive_message_length", wire.MAX_REQUEST_BYTES)],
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
        with contextlib.suppress(OSError, DecodeError), open(self._socket.with_name(wire.LEFT_REQUEST), "rb") as file:
            request = pb.RequestRequeueRequest.FromString(file.read(wire.MAX_REQUEST_BYTES))
            if not service.refusal(request, self._token, self._job_ids):
                self._post(Incoming(request, Future()))

    def gone(self, claim: str) -> LoopGone | None:
        """A loop holds a lock on its file, which dies with it. An older client has no such file."""
        with contextlib.suppress(OSError), open(self._socket.with_name(wire.lifeline(claim)), "r+b", 0) as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return LoopGone(claim, by_itself=bool(file.read(1)))
        return None

    def _answer(self, request: Call, context: grpc.ServicerContext) -> Any:
        if refusal := service.refusal(request, self._token, self._job_ids):
            context.abort(*refusal)
        if isinstance(request, pb.RecordCheckpointRequest) and self._floods():
            most = service.MAX_RECORDS_PER_SECOND
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"over {most} records a second; slow down")
        self._post(call := Incoming(request, Future()))
        if not wait([call.outcome], wire.DEADLINE_SECONDS).done:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the attempt is ending")
        reply, ticket = call.outcome.result()
        if ticket is not None:
            reply.written = written(ticket)
        return reply

    GetStatus = RecordCheckpoint = RequestRequeue = _answer

    def _floods(self) -> bool:
        with self._lock:
            second = int(time.monotonic())
            self._records = self._records + 1 if second == self._second else 1
            self._second = second
            return self._records > service.MAX_RECORDS_PER_SECOND
