"""Small exchanges between ranks, through a key-value store.

A store touches neither the GPU nor the training's process group, and a background thread may use it.
"""

from __future__ import annotations

import json
import time
from collections import Counter
from typing import Any, Callable, Protocol, TypeVar

from bridge_client.errors import BridgeError
from bridge_client.text import say

T = TypeVar("T")

# One rank may be writing or verifying a very large checkpoint while the others wait.
_PATIENCE_SECONDS = 3600


class Store(Protocol):
    """The part of `torch.distributed.Store` that is used here."""

    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def check(self, keys: list[str]) -> bool: ...
    def delete_key(self, key: str) -> bool: ...


class Ranks:
    """The processes of one training loop; with no store, a single one. Values must fit JSON."""

    def __init__(self, store: Store | None = None, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self._store = store
        self._rounds: Counter[str] = Counter()
        self._abandoned = False

    def say(self, message: str) -> None:
        """Once for all ranks."""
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

    def gather(self, value: T, channel: str = "main") -> list[T]:
        """Every rank's value, on every rank. Each thread needs a channel of its own."""
        if self._store is None:
            return [value]
        self._rounds[channel] += 1
        key = f"{channel}/{self._rounds[channel]}"
        self.post(f"{key}/{self.rank}", value)
        if self.rank == 0:
            keys = [f"{key}/{rank}" for rank in range(self.size)]
            self._await(keys)
            self.post(key, [json.loads(self._store.get(one)) for one in keys])
            for done in (*keys, f"{channel}/{self._rounds[channel] - 1}"):
                self._store.delete_key(done)
        self._await([key])
        values: list[T] = json.loads(self._store.get(key))
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank. A `BridgeError` on one is raised on all, so that none waits for the others."""
        try:
            outcome: dict[str, Any] = {"value": work()}
        except BridgeError as error:
            outcome = {"error": str(error)}
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if "error" in outcome:
                raise BridgeError(outcome["error"])
        return [outcome["value"] for outcome in outcomes]

    def on(self, rank: int, work: Callable[[], T]) -> T:
        """Run `work` on one rank, and give its result or its error to all."""
        results: list[Any] = self.each(work if rank == self.rank else lambda: None)
        result: T = results[rank]
        return result

    def leave(self) -> None:
        """The store lives in rank 0's process, which must outlast the others' last read."""
        self.post(f"left/{self.rank}", True)
        if self.rank == 0:
            self._await([f"left/{rank}" for rank in range(self.size)])

    def abandon(self) -> None:
        """End any wait in another thread."""
        self._abandoned = True

    def _await(self, keys: list[str]) -> None:
        # A blocking get would hold the connection against the other thread.
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.0005
        while self._store is not None and not self._store.check(keys):
            if self._abandoned or time.monotonic() > deadline:
                raise BridgeError("another rank stopped answering; look for its error in the job's log")
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
