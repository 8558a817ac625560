"""What the ranks of a loop do together. A lone process is a group of one.

Any function of the client that takes a group is one that all its ranks must call, in the same order. The exchanges go
through a key-value store, which touches neither the GPU nor the training's process group, and which a thread may use.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, Callable, Protocol, TypeVar

from bridge_client.errors import BridgeError
from bridge_client.text import say

T = TypeVar("T")

# One rank may be writing or verifying a very large checkpoint while the others wait.
_PATIENCE_SECONDS = 3600.0
_AFTER_ERROR_SECONDS = 10.0
_groups = itertools.count()


class KeyValues(Protocol):
    """The part of `torch.distributed.Store` that is used here."""

    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def check(self, keys: list[str]) -> bool: ...
    def delete_key(self, key: str) -> bool: ...
    def add(self, key: str, amount: int) -> int: ...
    def compare_set(self, key: str, expected: str, value: str) -> bytes: ...


class RankFailed(BridgeError):
    """Another rank has left the loop with an exception, after `points` safe points."""

    def __init__(self, message: str, points: int = 0) -> None:
        super().__init__(message)
        self.points = points


class Group:
    """Values must fit JSON."""

    def __init__(self, store: KeyValues | None = None, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self._store = store
        self._rounds: Counter[str] = Counter()
        self._abandoned = False

    @classmethod
    def of_torch(cls) -> Group:
        """The ranks of PyTorch's process group, if there is one."""
        import torch.distributed as dist

        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return cls()
        store: Any = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        # NCCL may hold the first connection while it waits for a rank.
        own = dist.TCPStore(store.host, store.port) if isinstance(store, dist.TCPStore) else store
        # torchrun keeps its store when it restarts the ranks.
        store = dist.PrefixStore(
            f"requeue-bridge/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_groups)}", own
        )
        return cls(store, dist.get_rank(), dist.get_world_size())

    # What all ranks call

    def gather(self, value: T, channel: str = "main") -> list[T]:
        """Every rank's value, on every rank. Each thread needs a channel of its own."""
        if self._store is None:
            return [value]
        key = self._next_round(channel)
        self.post(f"{key}/{self.rank}", value)
        if self.rank == 0:
            keys = self._of_all(key)
            self._await(keys, key)
            self.post(key, [json.loads(self._store.get(one)) for one in keys])
            for done in (*keys, f"{channel}/{self._rounds[channel] - 1}"):
                self._store.delete_key(done)
        self._await([key], key)
        values: list[T] = json.loads(self._store.get(key))
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank. Where it raises on one, all raise: that one its own error, the others its text.

        The group can still be used after that.
        """
        try:
            value = work()
        except BaseException as error:
            key = self._next_round("main")
            self.post(f"{key}/error", str(error) if isinstance(error, BridgeError) else self._report_of(error))
            self._linger(key)
            raise
        return self.gather(value)

    def on(self, rank: int, work: Callable[[], T]) -> T:
        """Run `work` on one rank, and give its result or its error to all."""
        results: list[Any] = self.each(work if rank == self.rank else lambda: None)
        result: T = results[rank]
        return result

    def gather_bytes(self, value: bytes | None) -> list[bytes | None]:
        """For megabytes, which go through the process group. That cannot be left, so all ranks meet here first."""
        values = [value] * self.size
        if self._store is not None:
            import torch.distributed as dist

            self.gather(None)
            dist.all_gather_object(values, value)
        return values

    def any_rank(self, topic: str, mine: bool, patience: Callable[[], float]) -> bool:
        """Whether any rank says yes. Not all may be asked, so one that does never waits, and the others briefly."""
        self.post(f"{topic}/{'yes' if mine else self.rank}", True)
        began = time.monotonic()
        for _ in self._waiting(_PATIENCE_SECONDS):
            if self._store is None or mine or self._store.check(self._of_all(topic)):
                break
            if self._store.check([f"{topic}/yes"]):
                return True
            if time.monotonic() - began > patience():
                break
        return mine

    def meet(self, topic: str, patience: float) -> bool:
        """Whether all ranks have come. Some may never: all get the same answer, also one that comes too late."""
        if self._store is None:
            return True
        if self._store.add(f"{topic}/come", 1) == self.size:
            return self.settle(topic, True)
        for _ in self._waiting(patience):
            if self._store.check([f"{topic}/met"]) or self._store.check(["stop"]):
                break
        return self.settle(topic, False)

    def leave(self) -> None:
        """The store lives in rank 0's process, which must outlast the others' last read."""
        self.post(f"left/{self.rank}", True)
        if self.rank == 0:
            self._await(self._of_all("left"), "left")

    # What one rank does alone

    def say(self, message: str) -> None:
        """Only rank 0's is printed."""
        if self.rank == 0:
            say(message)

    def post(self, key: str, value: Any) -> None:
        if self._store is not None:
            self._store.set(key, json.dumps(value))

    def peek(self, key: str) -> Any:
        """What any rank posted under `key`, or None."""
        if self._store is not None and self._store.check([key]):
            return json.loads(self._store.get(key))
        return None

    def settle(self, topic: str, met: bool) -> bool:
        """Decide a meeting, unless it has been decided. Returns what holds."""
        return self._store is None or self._store.compare_set(f"{topic}/met", "", str(int(met))) == b"1"

    def fail(self, error: BaseException, points: int = 0) -> None:
        """Have the others raise as soon as they wait for this rank, or pass more safe points than it has."""
        # The store may have gone with rank 0, and then the others know.
        with contextlib.suppress(RuntimeError):
            if self.peek("failed") is None:
                self.post("failed", [self._report_of(error), points])
                self.post("stop", True)

    def abandon(self) -> None:
        """End any wait in another thread."""
        self._abandoned = True

    def _report_of(self, error: BaseException) -> str:
        return f"rank {self.rank} failed with {type(error).__name__}: {error}"[:2000]

    def _next_round(self, channel: str) -> str:
        self._rounds[channel] += 1
        return f"{channel}/{self._rounds[channel]}"

    def _of_all(self, key: str) -> list[str]:
        return [f"{key}/{rank}" for rank in range(self.size)]

    def _await(self, keys: list[str], round_: str) -> None:
        for _ in self._waiting(_PATIENCE_SECONDS):
            # In this order: a rank that failed after an exchange has done its part in it.
            failure = self.peek("failed")
            if self._store is None or self._store.check(keys):
                return
            if (error := self.peek(f"{round_}/error")) is not None:
                self._linger(round_)
                raise BridgeError(error)
            if failure:
                raise RankFailed(*failure)
        raise BridgeError("another rank stopped answering; look for its error in the job's log")

    def _linger(self, round_: str) -> None:
        """So that all learn of the round's error before any exits. Some may be in a collective that waits for us."""
        with contextlib.suppress(RuntimeError):
            self.post(f"{round_}/told/{self.rank}", True)
            for _ in self._waiting(_AFTER_ERROR_SECONDS):
                if self._store is None or self._store.check(self._of_all(f"{round_}/told")):
                    return

    def _waiting(self, patience: float) -> Iterator[None]:
        # A blocking get would hold the connection against the other thread.
        deadline, pause = time.monotonic() + patience, 0.0005
        yield
        while not self._abandoned and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
            yield
