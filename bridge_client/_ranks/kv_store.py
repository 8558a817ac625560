"""A group's corner of PyTorch's key-value store, and how often its ranks may look at it.

One process answers all ranks. So a look is a single small request, and the more ranks there are, the rarer it is.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from typing import Any, Protocol

# One rank may be writing or verifying a very large checkpoint while the others wait.
PATIENCE_SECONDS = 3600.0
# Of all ranks together, each second: as they begin to wait for each other, after a long wait, and while they train.
_FIRST_LOOKS, _LATER_LOOKS, STEADY_LOOKS = 16_000, 2_000, 10_000
# The store refuses a value of 8 MiB.
_PIECE_BYTES = 4 << 20
# No JSON, and so never a key's value.
_NOTHING = "?"


class KeyValues(Protocol):
    """The part of `torch.distributed.Store` that is used here."""

    def set(self, key: str, value: str | bytes) -> None: ...
    def get(self, key: str) -> bytes: ...
    def delete_key(self, key: str) -> bool: ...
    def add(self, key: str, amount: int) -> int: ...
    def compare_set(self, key: str, expected: str, value: str) -> bytes: ...


class KVStore:
    """No call blocks: that would hold the connection against another thread, and keep signal handlers from running."""

    def __init__(self, store: KeyValues, name: object = "") -> None:
        self.is_abandoned = False
        self._store, self._prefix = store, f"rb{name}/"

    @classmethod
    def agreed(cls, store: KeyValues, rank: int, size: int) -> KVStore | None:
        """A new one, once all ranks have asked; None if some never do.

        torchrun keeps its store when it restarts the ranks, and its nodes need not agree on how often it has. So each
        rank draws a ticket, and takes only a name that rank 0 has offered since.
        """
        hall = cls(store)
        ticket = hall.count("tickets", 1)
        for _ in hall.waiting(size if rank else 1):
            if rank == 0:
                drawn = hall.count("tickets")
                if (kv := cls(store, ticket)).count("joined") == size - 1:
                    return kv
                hall.post("offer", [ticket, drawn])
            elif (offer := hall.peek("offer")) and offer[1] >= ticket:
                (kv := cls(store, offer[0])).count("joined", 1)
                return kv
        return None

    def beside(self) -> KVStore:
        """With keys of its own."""
        return KVStore(self._store, f"/{self._prefix}")

    def count(self, key: str, more: int = 0) -> int:
        return self._store.add(self._prefix + key, more)

    def post(self, key: str, value: Any) -> None:
        self._store.set(self._prefix + key, _text(value))

    def settle(self, key: str, value: Any) -> Any:
        """Post it, unless another value was first. Returns the one that holds."""
        return json.loads(self._store.compare_set(self._prefix + key, "", _text(value)))

    def peek(self, key: str) -> Any:
        """None where there is nothing."""
        found = self._raw(key)
        return None if found is None else json.loads(found)

    def remove(self, key: str) -> None:
        self._store.delete_key(self._prefix + key)

    def append(self, key: str, value: Any) -> None:
        if hasattr(self._store, "append"):
            return self._store.append(self._prefix + key, f"{_text(value)},")  # type: ignore[no-any-return]
        # Before PyTorch 2.1.
        found, wanted = "", None
        while wanted is None or not found.startswith(wanted):
            wanted = f"{found}{_text(value)},"
            found = self._store.compare_set(self._prefix + key, found, wanted).decode()

    def appended(self, key: str) -> list[Any]:
        values: list[Any] = json.loads(f"[{(self._raw(key) or '')[:-1]}]")
        return values

    def put_bytes(self, key: str, data: bytes) -> int:
        """Returns the number of pieces, which `take_bytes` needs."""
        starts = range(0, len(data), _PIECE_BYTES)
        for piece, at in enumerate(starts):
            self._store.set(f"{self._prefix}{key}.{piece}", data[at : at + _PIECE_BYTES])
        return len(starts)

    def take_bytes(self, key: str, pieces: int) -> bytes:
        names = [f"{self._prefix}{key}.{piece}" for piece in range(pieces)]
        data = b"".join(map(self._store.get, names))
        for name in names:
            self._store.delete_key(name)
        return data

    def waiting(self, ranks: int, patience: float = PATIENCE_SECONDS) -> Iterator[int]:
        """Counts the looks of one of so many ranks that wait for the same."""
        deadline, pause, look = time.monotonic() + patience, max(0.0005, ranks / _FIRST_LOOKS), 0
        yield look
        while not self.is_abandoned and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(pause * 1.5, longest_pause(ranks))
            yield (look := look + 1)

    def _raw(self, key: str) -> str | None:
        # The one request that reads without waiting: it gives back what it was told to expect.
        found = self._store.compare_set(self._prefix + key, _NOTHING, _NOTHING).decode()
        return None if found == _NOTHING else found


def longest_pause(ranks: int) -> float:
    return max(0.05, ranks / _LATER_LOOKS)


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
