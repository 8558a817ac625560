"""Each caller gets an answer or a refusal, and none keeps the agent from its work."""

import collections
import contextlib
import math
import os
import random
import socket
import threading

import grpc
import pytest

from bridge_client.v1 import bridge_pb2 as pb
from bridge_client.v1 import bridge_pb2_grpc as rpc
from host_agent.runtime import protocol
from tests.rig.wait import until

CODES = grpc.StatusCode


@pytest.fixture
def channel(agent):
    with grpc.insecure_channel(f"unix:{os.environ['REQUEUE_BRIDGE_SOCKET']}") as channel:
        yield channel


def caller():
    return {"token": os.environ["REQUEUE_BRIDGE_TOKEN"]}


def record(**fields):
    return pb.RecordCheckpointRequest(caller=caller(), checkpoint={"path": "/state", **fields})


def requeues(agent):
    agent.warn()
    agent.exit(99)
    return agent.environ["REQUEUE_BRIDGE_ATTEMPT"] == "2" and "Traceback" not in agent.log


def test_malformed_and_oversized_requests(agent, channel):
    call = rpc.BridgeStub(channel).RecordCheckpoint
    for request, code in [
        (pb.RecordCheckpointRequest(checkpoint={"path": "/state"}), CODES.PERMISSION_DENIED),
        (pb.RecordCheckpointRequest(caller={"token": "é" * 16}), CODES.PERMISSION_DENIED),
        (pb.RecordCheckpointRequest(caller={**caller(), "job_id": "1; reboot"}), CODES.PERMISSION_DENIED),
        (record(path=""), CODES.INVALID_ARGUMENT),
        (record(path="a\0b"), CODES.INVALID_ARGUMENT),
        (record(note="x" * 4097), CODES.INVALID_ARGUMENT),
        (record(step=-1), CODES.INVALID_ARGUMENT),
        (record(save_seconds=math.nan), CODES.INVALID_ARGUMENT),
        (record(note="x" * 10_000_000), CODES.RESOURCE_EXHAUSTED),
    ]:
        assert call.future(request, timeout=30).code() == code
    assert channel.unary_unary("/requeue_bridge.v1.Bridge/Cancel").future(b"", timeout=30).code() == CODES.UNIMPLEMENTED
    raw = channel.unary_unary("/requeue_bridge.v1.Bridge/RequestRequeue")
    assert raw.future(b"\xff" * 50, timeout=30).code() in (CODES.INTERNAL, CODES.INVALID_ARGUMENT)
    assert not agent.records("checkpoint")
    assert requeues(agent)


def test_garbage_and_silence_on_the_socket(agent):
    draw = random.Random(5)
    with contextlib.ExitStack() as stack:
        for number in range(300):
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(os.environ["REQUEUE_BRIDGE_SOCKET"])
            with contextlib.suppress(ConnectionError):
                connection.sendall(
                    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" * (number % 2) + draw.randbytes(number % 3 * 999)
                )
        assert agent.call("due").returncode == 1
        assert requeues(agent)


def test_a_thousand_callers_at_once(agent):
    with contextlib.ExitStack() as stack:
        target, apart = f"unix:{os.environ['REQUEUE_BRIDGE_SOCKET']}", [("grpc.use_local_subchannel_pool", 1)]
        stubs = [rpc.BridgeStub(stack.enter_context(grpc.insecure_channel(target, apart))) for _ in range(250)] * 4
        calls = [stub.RequestRequeue.future(pb.RequestRequeueRequest(caller=caller()), timeout=120) for stub in stubs]
        codes = collections.Counter(call.code() for call in calls)
    assert set(codes) <= {CODES.OK, CODES.RESOURCE_EXHAUSTED}
    assert codes[CODES.OK] >= protocol.MAX_CALLS
    agent.next_attempt()
    assert len(agent.records("request")) == len(agent.records("end")) == 1


def test_a_flood_of_records_does_not_hold_up_a_stop(agent, channel):
    call, over, codes = rpc.BridgeStub(channel).RecordCheckpoint, threading.Event(), collections.Counter()

    def flood():
        while not over.is_set():
            calls = [call.future(record(step=codes.total() + n), timeout=60) for n in range(200)]
            codes.update(one.code() for one in calls)

    thread = threading.Thread(target=flood)
    thread.start()
    try:
        until(lambda: codes[CODES.RESOURCE_EXHAUSTED], 60, "a refusal")
        assert agent.call().returncode == 0
        agent.next_attempt()
    finally:
        over.set()
        thread.join()
    seconds = collections.Counter(one["time"][:19] for one in agent.records("checkpoint"))
    assert 0 < max(seconds.values()) <= 3 * protocol.MAX_RECORDS_PER_SECOND
