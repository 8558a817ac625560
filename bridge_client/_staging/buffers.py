"""Host memory for one copy of the state. Each save uses it again, since its first touch costs more than a copy.

PyTorch's stagers do not fit here. They cannot ask for room before each piece, and what they pin they never give back.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from bridge_client._health.kernel import WATCHER
from bridge_client._protocol import checksums
from bridge_client._staging.memory import Memory

# Of each limit: what must stay free beside a copy; to go on writing it; and to keep the buffers until the next save.
_TO_COPY, _TO_WRITE, _TO_KEEP = 1 / 4, 1 / 8, 1 / 2
# Between the thread's looks: during a write, and after it.
_LOOK_SECONDS = {_TO_WRITE: 0.05, _TO_KEEP: 0.5}
_CHUNK_BYTES, _PIECE_BYTES, _ALIGNMENT = 256 << 20, 64 << 20, 64
# A few threads use up the memory's bandwidth.
_MOST_THREADS = 4
# A loader's worker that is forked would keep the old pages alive, while the next copy gets new ones.
_MADV_WIPEONFORK = 18
_FOR_ALL_DEVICES = 1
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
        self.used, self.is_for_a_gpu = 0, False
        self.unpin: weakref.finalize[..., Any] | None = None
        self.advise(mmap.MADV_HUGEPAGE)
        self.advise(_MADV_WIPEONFORK)

    def advise(self, advice: int) -> None:
        with contextlib.suppress(OSError):
            self.pages.madvise(advice)

    def pin(self, device: torch.device) -> None:
        """A thread's own device may be one on which this rank has no context, and must open none."""
        self.is_for_a_gpu, address = True, ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        with torch.cuda.device(device):
            if int(torch.cuda.cudart().cudaHostRegister(address, len(self.pages), _FOR_ALL_DEVICES)):
                # The copy works all the same, but CUDA would raise this refusal at the next kernel.
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=device)
                return
        self.unpin = weakref.finalize(self, _unpin, self.pages, address, device, os.getpid())
        self.unpin.atexit = False

    def release(self) -> None:
        if self.unpin is not None:
            self.unpin()
        # A view of it may live on.
        self.advise(mmap.MADV_DONTNEED)


def _unpin(pages: mmap.mmap, address: int, device: torch.device, pid: int) -> None:
    if os.getpid() == pid:
        with contextlib.suppress(RuntimeError), torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)


class Buffers:
    """For each save: `begin`; `take` and `fill` for each file; `hold` while those are written; and `rest`.

    From `hold` on, a thread gives them back as soon as the job needs the room, whatever that does to the save.
    """

    def __init__(self) -> None:
        self.were_given_back = False
        self._chunks: list[_Chunk] = []
        self._memory: Memory | None = None
        self._taken = 0
        self._streams: dict[Any, Any] = {}
        # The share that the thread sees to, and what ends it.
        self._share, self._lock, self._is_over = _TO_WRITE, threading.RLock(), threading.Event()
        # A job that has needed them between saves will again, and maybe faster than the thread can tell.
        self._may_be_kept = True

    def begin(self) -> None:
        with self._lock:
            self._is_over.set()
            self._memory, self._taken, self.were_given_back = None, 0, False
            for chunk in self._chunks:
                chunk.used = 0

    def take(self, size: int, device: torch.device) -> torch.Tensor:
        """Of bytes that are to come from that device, with a storage of just that size."""
        if not size:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        chunk = next((one for one in self._chunks if one.used + size <= len(one.pages)), None)
        if chunk is None:
            # Pinning makes all of a chunk resident, so a small state gets small ones.
            self._chunks.append(chunk := _Chunk(max(size, min(self._taken, _CHUNK_BYTES), 1 << 20)))
        self._taken += size
        if device.type == "cuda" and not chunk.is_for_a_gpu:
            self._require(len(chunk.pages))
            chunk.pin(device)
        start, chunk.used = chunk.used, chunk.used + size + -size % _ALIGNMENT
        return torch.frombuffer(chunk.pages, dtype=torch.uint8, count=size, offset=start)

    def fill(self, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Each pair is a buffer, and the bytes that go into it. They are there when this returns."""
        streams = {one: self._side_stream(one) for one in {source.device for _, source in copies if source.is_cuda}}
        try:
            for device, stream in streams.items():
                with torch.cuda.device(device), torch.cuda.stream(stream):
                    for buffer, source in (one for one in copies if one[1].device == device):
                        buffer.copy_(source, non_blocking=True)
            self._copy(list(_pieces(one for one in copies if not one[1].is_cuda)))
        finally:
            for stream in streams.values():
                stream.synchronize()

    def hold(self) -> None:
        self._share, self._is_over = _TO_WRITE, threading.Event()
        if self._chunks:
            threading.Thread(target=_watch, name=WATCHER, args=(weakref.ref(self), self._is_over), daemon=True).start()

    def rest(self) -> None:
        """Until the next save the kernel may take back what is not pinned, and so does that before it kills."""
        with self._lock:
            if not (self._may_be_kept and self._leaves(_TO_KEEP)):
                return self.release()
            for chunk in self._chunks:
                if not chunk.used:
                    chunk.release()
                elif chunk.unpin is None:
                    chunk.advise(mmap.MADV_FREE)
            self._chunks, self._share = [one for one in self._chunks if one.used], _TO_KEEP

    def release(self) -> None:
        with self._lock:
            self._is_over.set()
            while self._chunks:
                self._chunks.pop().release()

    def look(self, is_over: threading.Event) -> float:
        """Returns the time until the next."""
        with self._lock:
            if not (is_over.is_set() or self._leaves(self._share)):
                self.were_given_back, self._may_be_kept = True, False
                self.release()
            return _LOOK_SECONDS[self._share]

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
        """No, where that cannot be told."""
        with contextlib.suppress(OSError, LookupError, ValueError):
            self._memory = self._memory or Memory()
            return self._memory.leaves(share, self._taken, more)
        return False


def _watch(reference: weakref.ref[Buffers], is_over: threading.Event) -> None:
    pause = _LOOK_SECONDS[_TO_WRITE]
    while not is_over.wait(pause) and (buffers := reference()) is not None:
        pause = buffers.look(is_over)
        del buffers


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
