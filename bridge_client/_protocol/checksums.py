"""A checksum of every byte of a file, at about the speed of the page cache.

CRC-32 is the fastest that the standard library has, and it releases the GIL. Each piece of the file has its own, so
that threads can share the work, and the checksum is a digest of them all. It finds accidents, not forgeries.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import zlib
from collections.abc import Sequence
from typing import IO, Callable

# Stored checksums depend on this size.
_PIECE_BYTES = 16 << 20
# What is read at once stays in the CPU's cache.
_READ_BYTES = 256 << 10
_MOST_THREADS = 16


def of(opened: Callable[[], IO[bytes]], size: int, in_threads: bool) -> str:
    """Each thread reads a stretch of its own, from a file that it has `opened`, so that read-ahead works for each."""
    sums = [0] * -(-size // _PIECE_BYTES)
    threads = min(len(sums), len(os.sched_getaffinity(0)), _MOST_THREADS if in_threads else 1)

    def reader(number: int) -> Callable[[], None]:
        def read() -> None:
            with opened() as file:
                file.seek((first := len(sums) * number // threads) * _PIECE_BYTES)
                for piece in range(first, len(sums) * (number + 1) // threads):
                    for _ in range(_PIECE_BYTES // _READ_BYTES):
                        if not (content := file.read(_READ_BYTES)):
                            return
                        sums[piece] = zlib.crc32(content, sums[piece])

        return read

    at_once([reader(number) for number in range(threads)])
    return hashlib.sha256(ascii((size, sums)).encode()).hexdigest()[:16]


def at_once(tasks: Sequence[Callable[[], object]]) -> None:
    """The first runs in this thread. An executor would refuse the work once the main thread has ended."""
    errors: list[Exception] = []

    def run(task: Callable[[], object]) -> None:
        try:
            task()
        except Exception as error:
            errors.append(error)

    threads: list[threading.Thread] = []
    # Those for which the process may not start a thread are done in turn.
    with contextlib.suppress(RuntimeError):
        for task in tasks[1:]:
            (thread := threading.Thread(target=run, args=(task,), daemon=True)).start()
            threads.append(thread)
    for task in (*tasks[:1], *tasks[1 + len(threads) :]):
        run(task)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
