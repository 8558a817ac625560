"""Host memory for one copy of the state. Each save uses it again, since its first touch costs more than a copy.

PyTorch's stagers do not fit here. They cannot ask for room before each piece, and what they pin they never give back.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from bridge_client._protocol import checksums
from bridge_client._staging.memory import Memory

# Of each limit: what must stay free beside a copy; to go on writing it; and to keep the buffers until the next save.
_TO_COPY, _TO_WRITE, _TO_KEEP = 1 / 4, 1 / 16, 1 / 2
_CHUNK_BYTES, _PIECE_BYTES, _ALIGNMENT = 256 << 20, 32 << 20, 64
# A few threads use up the memory's bandwidth.
_MOST_THREADS = 4
# A loader's worker that is forked would keep the old pages alive, while the next copy gets new ones.
_MADV_WIPEONFORK = 18
# To an address, from an address, so many bytes.
_Move = tuple[int, int, int]


class NoRoom(MemoryError):
    pass


class _Chunk:
    def __init__(self, size: int) -> None:
        try:
            self.pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError:
            raise NoRoom from None
        self.used, self.is_pinned = 0, False
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self.advise(mmap.MADV_HUGEPAGE)
        self.advise(_MADV_WIPEONFORK)

    def advise(self, advice: int) -> None:
        with contextlib.suppress(OSError):
            self.pages.madvise(advice)

    def pin(self) -> None:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self._address, len(self.pages), 1))
        self.is_pinned = True

    def release(self) -> None:
        if self.is_pinned:
            self.is_pinned = False
            torch.cuda.cudart().cudaHostUnregister(self._address)
        # A view of it may live until the next collection.
        self.advise(mmap.MADV_DONTNEED)


class Buffers:
    """For each save: `begin`; `take` and `fill` for each file; and `rest` once those are written."""

    def __init__(self) -> None:
        self._chunks: list[_Chunk] = []
        self._memory: Memory | None = None
        self._taken = 0
        self._streams: dict[Any, Any] = {}

    def begin(self) -> None:
        self._memory, self._taken = None, 0
        for chunk in self._chunks:
            chunk.used = 0

    def take(self, size: int, is_for_a_gpu: bool) -> torch.Tensor:
        """Of bytes, with a storage of just that size."""
        if not size:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        chunk = next((one for one in self._chunks if one.used + size <= len(one.pages)), None)
        if chunk is None:
            # Pinning makes all of a chunk resident, so a small state gets small ones.
            self._chunks.append(chunk := _Chunk(max(size, min(self._taken, _CHUNK_BYTES), 1 << 20)))
        self._taken += size
        if is_for_a_gpu and not chunk.is_pinned:
            self._require(len(chunk.pages))
            chunk.pin()
        start, chunk.used = chunk.used, chunk.used + size + -size % _ALIGNMENT
        return torch.frombuffer(chunk.pages, dtype=torch.uint8, count=size, offset=start)

    def fill(self, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Each pair is a buffer, and the bytes that go into it. They are there when this returns."""
        streams = {one: self._side_stream(one) for one in {source.device for _, source in copies if source.is_cuda}}
        try:
            for buffer, source in copies:
                if source.is_cuda:
                    with torch.cuda.stream(streams[source.device]):
                        buffer.copy_(source, non_blocking=True)
            self._copy(list(_pieces(one for one in copies if not one[1].is_cuda)))
        finally:
            for stream in streams.values():
                stream.synchronize()

    def are_in_the_way(self) -> bool:
        """Whether the job has grown so near to a limit that it needs them back."""
        return not self._leaves(_TO_WRITE)

    def rest(self) -> None:
        """Until the next save the kernel may take back what is not pinned, and so does that before it kills."""
        is_kept = self._leaves(_TO_KEEP)
        for chunk in self._chunks:
            if not (is_kept and chunk.used):
                chunk.release()
            elif not chunk.is_pinned:
                chunk.advise(mmap.MADV_FREE)
        self._chunks = [one for one in self._chunks if is_kept and one.used]

    def release(self) -> None:
        while self._chunks:
            self._chunks.pop().release()

    def _side_stream(self, device: torch.device) -> Any:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        self._streams[device].wait_stream(torch.cuda.current_stream(device))
        return self._streams[device]

    def _copy(self, pieces: list[list[_Move]]) -> None:
        """In threads of our own, since torchrun leaves PyTorch one."""
        threads, left = min(len(os.sched_getaffinity(0)), _MOST_THREADS, len(pieces)), iter(pieces)

        def copy() -> None:
            for piece in left:
                self._require(threads * sum(size for *_, size in piece))
                for move in piece:
                    ctypes.memmove(*move)

        checksums.at_once([copy] * threads)

    def _require(self, more: int) -> None:
        if not self._leaves(_TO_COPY, more):
            raise NoRoom

    def _leaves(self, share: float, more: int = 0) -> bool:
        self._memory = self._memory or Memory()
        return self._memory.leaves(share, self._taken, more)


def _pieces(copies: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[list[_Move]]:
    piece, room = list[_Move](), _PIECE_BYTES
    for buffer, source in copies:
        done, size = 0, buffer.numel()
        while more := min(size - done, room):
            piece.append((buffer.data_ptr() + done, source.data_ptr() + done, more))
            done, room = done + more, room - more
            if not room:
                yield piece
                piece, room = [], _PIECE_BYTES
    yield from [piece] * bool(piece)
