"""One gRPC call on a connection of its own, with the standard library alone.

It starts no thread, so a fork may come at any time. One call needs little of HTTP/2: a request fits the first window
of flow control, and no header can refer to an earlier one.
"""

from __future__ import annotations

import contextlib
import re
import socket
import struct
import time
from urllib.parse import unquote

from bridge_client._protocol.codes import CallFailed, Code
from bridge_client._transport.encoding import varint

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_INITIAL_WINDOW_SIZE = 4
_FRAME_BYTES, _WINDOW_BYTES = 1 << 14, 1 << 30
# A script may have set SIGPIPE back to its default.
_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)


def call(path: str, method: str, request: bytes, seconds: float) -> bytes:
    deadline = time.monotonic() + seconds
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(seconds)
            connection.connect(path)
            connection.sendall(_opening(method, request), _QUIETLY)
            return _reply(connection, deadline)
    except socket.timeout:
        raise CallFailed(Code.DEADLINE_EXCEEDED) from None
    except OSError:
        raise CallFailed(Code.UNAVAILABLE) from None


def _frame(kind: int, flags: int, stream: int, content: bytes = b"") -> bytes:
    return struct.pack("!IBI", len(content) << 8 | kind, flags, stream) + content


def _opening(method: str, request: bytes) -> bytes:
    """All that we have to say."""
    headers = {
        b":method": b"POST",
        b":scheme": b"http",
        b":path": f"/requeue_bridge.v1.Bridge/{method}".encode(),
        b":authority": b"localhost",
        b"content-type": b"application/grpc",
        b"te": b"trailers",
    }
    block = b"".join(b"\0%c%b%c%b" % (len(name), name, len(value), value) for name, value in headers.items())
    body = struct.pack("!BI", 0, len(request)) + request
    frames = [
        _frame(_SETTINGS, 0, 0, struct.pack("!HI", _INITIAL_WINDOW_SIZE, _WINDOW_BYTES)),
        _frame(_WINDOW_UPDATE, 0, 0, struct.pack("!I", _WINDOW_BYTES)),
        _frame(_HEADERS, _END_HEADERS, 1, block),
    ]
    for at in range(0, len(body), _FRAME_BYTES):
        frames.append(_frame(_DATA, _END_STREAM * (at + _FRAME_BYTES >= len(body)), 1, body[at : at + _FRAME_BYTES]))
    return _PREFACE + b"".join(frames)


def _reply(connection: socket.socket, deadline: float) -> bytes:
    body = bytearray()
    while True:
        head, flags, _ = struct.unpack("!IBI", _receive(connection, 9, deadline))
        kind, content = head & 255, _receive(connection, head >> 8, deadline)
        if kind == _DATA:
            body += content
        elif kind in (_SETTINGS, _PING) and not flags & _ACK:
            # The reply may be waiting for us on a connection that the agent has closed since.
            with contextlib.suppress(OSError):
                connection.sendall(_frame(kind, _ACK, 0, content if kind == _PING else b""), _QUIETLY)
        elif kind == _RESET or (kind == _HEADERS and flags & _END_STREAM):
            break
    if len(body) >= 5 and struct.unpack_from("!BI", body) == (0, len(body) - 5):
        return bytes(body[5:])
    status = _header(content, b"grpc-status")
    raise CallFailed(int(status or 0) or Code.UNAVAILABLE, unquote(_header(content, b"grpc-message")))


def _receive(connection: socket.socket, count: int, deadline: float) -> bytes:
    data = b""
    while len(data) < count:
        connection.settimeout(max(0.001, deadline - time.monotonic()))
        if not (more := connection.recv(count - len(data))):
            raise ConnectionResetError
        data += more
    return data


def _header(block: bytes, name: bytes) -> str:
    """grpcio spells these two out, with no Huffman code. Without them, a refusal reads as an agent's silence."""
    if not (found := re.search(re.escape(name) + b"([\0-\x7f])", block)):
        return ""
    more, at = varint(block, found.end()) if (size := found[1][0]) == 127 else (0, found.end())
    return block[at : at + size + more].decode("latin-1")
