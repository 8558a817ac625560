"""What Linux tells of processes: their children, how much they have done, and what each thread waits for.

Whatever it does not tell is taken for work.
"""

from __future__ import annotations

import contextlib
import enum
import math
import os
import socket
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

# The name of a thread of ours whose waking and reading is no sign of work.
WATCHER = "requeue-bridge-watcher"
LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
# The usual limit for a step or a round would end a longer wait anyway.
_ENDLESS_SECONDS = 1800.0
_NAP_SECONDS = 5.0
_POLL_NANOSECONDS = 200_000
_CALLS = {
    "x86_64": {202: "futex", 230: "clock_nanosleep", 23: "select", 270: "select"},
    "aarch64": {98: "futex", 115: "clock_nanosleep", 72: "select"},
}.get(os.uname().machine, {})
_FUTEX_WAIT_BITSET, _FUTEX_PRIVATE, _FUTEX_REALTIME = 9, 128, 256
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _INET_DIAG_INFO = 4, 20, 0x301, 2
# In a reply: where the socket's inode and its attributes are. In `struct tcp_info`: the bytes sent and received.
_INODE_AT, _ATTRIBUTES_AT, _TCP_BYTES_AT = 84, 88, 120


class Wait(enum.Enum):
    NONE = "it runs, or the kernel works for it"
    LOCK = "for another thread of its process"
    TIMED_LOCK = "the same, with a timeout"
    FOR_EVER = "it is stopped, or sleeps for longer than a loop may stand still"
    NAP = "a short sleep, as between two polls"
    OTHER = "for a file, a socket, another process, or the end of a longer sleep"


class Usage(NamedTuple):
    seconds: float = 0.0
    read: int = 0
    # With those that TCP has sent or received.
    written: int = 0


def threads(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    return []


def id_of(thread: threading.Thread) -> int:
    """In a fork, Python may still give the main thread the id that it had in the parent."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id or 0


def descendants(pid: int) -> list[int]:
    found = [int(child) for thread in threads(pid) for child in _text(pid, thread, "children").split()]
    return [one for child in found for one in (child, *descendants(child))]


def state(pid: int, thread: int) -> str:
    """The letter that `ps` shows."""
    return "".join(_stat(pid, thread)[:1])


def age(pid: int, thread: int) -> float:
    began = _stat(pid, thread)[19:20]
    return time.clock_gettime(time.CLOCK_BOOTTIME) - int(began[0]) / os.sysconf("SC_CLK_TCK") if began else 0.0


def seconds(pid: int, thread: int) -> float:
    """How long it has been at work. It grows each time that the thread wakes."""
    return sum(schedule(pid, thread)) or sum(map(int, _stat(pid, thread)[11:13])) / os.sysconf("SC_CLK_TCK")


def schedule(pid: int, thread: int) -> tuple[float, float]:
    """Seconds on a core, and in the queue for one: on a crowded node, a thread at work spends most of its time there.

    So does one that only polls, like gloo's. Its turns on the core are short, and its time in the queue is left out.
    """
    on_a_core, queued, turns = map(int, _text(pid, thread, "schedstat").split() or ("0", "0", "0"))
    return on_a_core / 1e9, queued / 1e9 if on_a_core > turns * _POLL_NANOSECONDS else 0.0


def own_io() -> list[int]:
    """The bytes that this process has read and written, without those of the threads that only watch."""
    watching = {threading.get_native_id(), *(one.native_id for one in threading.enumerate() if one.name == WATCHER)}
    counts = [_io(f"/proc/self/task/{one}/io") for one in watching]
    return [whole - sum(theirs) for whole, *theirs in zip(_io("/proc/self/io"), *counts)]


def usage(pids: Iterable[int]) -> Usage:
    """Of other processes. In the place of a count that is not to be had, it has one that always grows."""
    busy, read, written, sockets = 0.0, 0, 0, set[int]()
    for pid in pids:
        busy += sum(seconds(pid, thread) for thread in threads(pid))
        more = _io(f"/proc/{pid}/io")
        is_hidden = not _text(pid, pid, "io") and state(pid, pid) not in "ZX"
        read, written = read + more[0], written + (time.monotonic_ns() if is_hidden else more[1])
        sockets.update(_sockets(pid))
    # A fork has its parent's too.
    sockets -= set(_sockets(os.getpid()))
    try:
        return Usage(busy, read, written + sum(_tcp_bytes(sockets)))
    except (OSError, struct.error):
        return Usage(busy, read, written + time.monotonic_ns())


def wait(pid: int, thread: int) -> Wait:
    if (letter := state(pid, thread)) != "S":
        return Wait.FOR_EVER if letter == "T" else Wait.NONE
    try:
        number, *words = _text(pid, thread, "syscall").split()
        call, arguments = _CALLS.get(int(number)), [int(word, 16) for word in words]
        if call == "futex" and arguments[1] & _FUTEX_PRIVATE:
            clock = time.CLOCK_REALTIME if arguments[1] & _FUTEX_REALTIME else time.CLOCK_MONOTONIC
            left = _time_left(pid, arguments[3], clock if arguments[1] & 127 == _FUTEX_WAIT_BITSET else None)
        elif call == "clock_nanosleep":
            left = _time_left(pid, arguments[2], arguments[0] if arguments[1] else None)
        elif call == "select" and not arguments[0]:
            # Python's sleep, before 3.11.
            left = _time_left(pid, arguments[4], None)
        else:
            return Wait.OTHER
    except (OSError, ValueError, OverflowError, struct.error):
        return Wait.NONE
    if call == "futex":
        return Wait.LOCK if left > _ENDLESS_SECONDS else Wait.TIMED_LOCK
    return Wait.FOR_EVER if left > _ENDLESS_SECONDS else Wait.NAP if left <= _NAP_SECONDS else Wait.OTHER


def _time_left(pid: int, address: int, clock: int | None) -> float:
    """Of the timeout that a system call was given. With a clock, that is a deadline."""
    if not address:
        return math.inf
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:
        whole: int = struct.unpack("q", os.pread(memory.fileno(), 8, address))[0]
    return whole - (0.0 if clock is None else time.clock_gettime(clock))


def _text(pid: int, thread: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(Path(f"/proc/{pid}/task/{thread}/{name}").read_bytes())
    return ""


def _stat(pid: int, thread: int) -> list[str]:
    return _text(pid, thread, "stat").rpartition(")")[2].split()


def _io(path: str) -> list[int]:
    with contextlib.suppress(OSError):
        return [int(word) for word in Path(path).read_text().split()[1:4:2]]
    return [0, 0]


def _sockets(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if (target := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                    yield int(target[8:-1])


def _tcp_bytes(inodes: set[int]) -> Iterator[int]:
    """Of each of these sockets that is a TCP connection, as `ss` finds them. `/proc/PID/io` leaves them out."""
    for family in (socket.AF_INET, socket.AF_INET6) if inodes else ():
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as netlink:
            netlink.settimeout(1)
            request = struct.pack("BBBxi48x", family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, -1)
            netlink.send(struct.pack("IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST) + request)
            for reply in _replies(netlink):
                for kind, info in _records(reply[_ATTRIBUTES_AT:], "HH"):
                    if kind == _INET_DIAG_INFO and struct.unpack_from("I", reply, _INODE_AT)[0] in inodes:
                        yield sum(struct.unpack_from("QQ", info, 4 + _TCP_BYTES_AT))


def _replies(netlink: socket.socket) -> Iterator[bytes]:
    while True:
        for kind, reply in _records(netlink.recv(1 << 16), "IH"):
            if kind == _SOCK_DIAG_BY_FAMILY:
                yield reply
            elif error := struct.unpack_from("i", reply, 16)[0]:
                raise OSError(-error, os.strerror(-error))
            else:
                return


def _records(data: bytes, head: str) -> Iterator[tuple[int, bytes]]:
    """Netlink's messages and attributes each begin with their length and their kind."""
    at = 0
    while at < len(data):
        length, kind = struct.unpack_from(head, data, at)
        yield kind, data[at : at + length]
        at += max(4, length + 3 & ~3)
