"""What the ranks of a loop do together. A lone process is a group of one.

Any function of the client that takes a group is one that all its ranks must call, in the same order. The exchanges go
through a key-value store, which touches neither the GPU nor the training's process group, and which a thread may use.
In each, one rank hears from the others and answers all, so no rank but that one gets more as the group grows.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import Counter, defaultdict
from typing import Any, Callable, NoReturn, TypeVar

from bridge_client._patches import nothing
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.text import say
from bridge_client._ranks.kv_store import STEADY_LOOKS, KeyValues, KVStore, longest_pause

T = TypeVar("T")
R = TypeVar("R")

_AFTER_ERROR_SECONDS = 10.0
_TICK_SECONDS = 0.2
_SILENT = "another rank stopped answering; look for its error in the job's log"


class RankFailed(BridgeError):
    """Another rank has left the loop with an exception, after `points` safe points."""

    def __init__(self, message: str, points: int = 0) -> None:
        super().__init__(message)
        self.points = points


class Group:
    """Values must fit JSON. Where work raises on one rank, all raise: that one its own error, the others its text.

    The group can still be used after that.
    """

    def __init__(self, store: KeyValues | None = None, rank: int = 0, size: int = 1) -> None:
        """Waits for the other ranks."""
        self.rank = rank
        self.size = size
        # How often a rank's thread may look for news.
        self.tick = max(_TICK_SECONDS, size / STEADY_LOOKS)
        self.kv = None if store is None else KVStore.agreed(store, rank, size)
        if store is not None and self.kv is None:
            raise BridgeError(_SILENT)
        self._rounds: Counter[str] = Counter()
        self._old_rounds: defaultdict[str, list[str]] = defaultdict(list)
        self._news = 0
        self._has_left = False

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
        own: Any = dist.TCPStore(store.host, store.port) if isinstance(store, dist.TCPStore) else store
        return cls(own, dist.get_rank(), dist.get_world_size())

    def beside(self) -> Group:
        """The same ranks, for another thread of each. It does not hear that a rank's loop has failed."""
        other = Group()
        other.rank, other.size, other.kv = self.rank, self.size, self.kv and self.kv.beside()
        return other

    # What all ranks call

    def collect(self, value: T, then: Callable[[list[T]], R], on: int = 0, channel: str = "m") -> R:
        """One rank gets the values of all, and all get what it makes of them. None is the cheapest value to send.

        Each thread needs a channel of its own.
        """
        if (kv := self.kv) is None:
            return then([value])
        key = self._next_round(channel)
        if self.rank != on:
            if value is not None:
                kv.append(f"{key}v", [self.rank, value])
            kv.count(f"{key}n", 1)
            result: R = self._answer(kv, key, at_once=False)
        else:
            self._await_all(kv, key)
            values: dict[int, Any] = dict([*kv.appended(f"{key}v"), (on, value)])
            result = self._tell(kv, key, lambda: then([values.get(rank) for rank in range(self.size)]))  # type: ignore[misc]
        # All ranks have come this far, and so are done with the rounds before.
        old, self._old_rounds[channel] = self._old_rounds[channel][:-1], [key]
        for name in (one + part for one in old for part in ("", "v", "n")) if self.rank == on else ():
            kv.remove(name)
        return result

    def on(self, rank: int, work: Callable[[], T]) -> T:
        """Run `work` on one rank, and give its result to all. That rank waits for no other."""
        if (kv := self.kv) is None:
            return work()
        key = self._next_round("m")
        result: T = self._tell(kv, key, work) if rank == self.rank else self._answer(kv, key)
        return result

    def each(self, work: Callable[[], T], then: Callable[[list[T]], Any] = nothing) -> Any:
        """Run `work` on every rank, and `collect` the results."""
        try:
            value = work()
        except BaseException as error:
            if self.kv is not None:
                self._tell_error(self.kv, self._next_round("m"), error)
            raise
        return self.collect(value, then)

    def wait(self) -> None:
        self.collect(None, nothing)

    def any(self, mine: object) -> bool:
        return self.collect(bool(mine) or None, any)

    def all(self, mine: object) -> bool:
        return not self.any(not mine)

    def share(self, items: Callable[[], list[T]], work: Callable[[T], Any], then: Callable[[dict[T, Any]], R]) -> R:
        """Rank 0 lists the items, the ranks `work` on them in turn, and rank 0 has the results by item."""
        kv, listed, key = self.kv, list[T](), f"share{self._rounds['m']}"

        def deal() -> int:
            listed.extend(items())
            for rank in range(1, min(self.size, len(listed))) if kv else ():
                kv.post(f"{key}/{rank}", listed[rank :: self.size])  # type: ignore[union-attr]
            return len(listed)

        def join(results: list[Any]) -> R:
            return then({item: results[at % self.size][at // self.size] for at, item in enumerate(listed)})

        if (count := self.on(0, deal)) <= 1:
            return self.on(0, lambda: join([list(map(work, listed))]))
        mine = listed[:: self.size]
        if kv is not None and 0 < self.rank < count:
            mine = kv.peek(f"{key}/{self.rank}")
            kv.remove(f"{key}/{self.rank}")
        result: R = self.each(lambda: list(map(work, mine)) or None, join)
        return result

    def bytes_to_first(self, value: bytes | None) -> list[bytes]:
        """On rank 0, those of all ranks, which may be megabytes. Elsewhere, or where a rank has none, nothing."""
        if (kv := self.kv) is None:
            return [value] if value else []
        key, found = f"bytes{self._rounds['m']}", [value or b""]

        def take(counts: list[int]) -> None:
            found.extend(kv.take_bytes(f"{key}/{rank}", counts[rank]) for rank in range(1, self.size))

        self.collect(kv.put_bytes(f"{key}/{self.rank}", value or b"") if self.rank else 0, take)
        return found if self.rank == 0 and all(found) else []

    def any_rank(self, topic: str, mine: bool, patience: Callable[[], float]) -> bool:
        """Whether any rank says yes. Not all may be asked, so one that does never waits, and the others briefly."""
        if (kv := self.kv) is None:
            return mine
        # A yes outweighs the noes of all.
        kv.count(topic, self.size + 1 if mine else 1)
        began = time.monotonic()
        for _ in () if mine else kv.waiting(self.size):
            if (said := kv.count(topic)) >= self.size or time.monotonic() - began > patience():
                return said > self.size
        return mine

    def meet(self, topic: str, patience: float) -> bool:
        """Whether all ranks have come. Some may never: all get the same answer, also one that comes too late."""
        if (kv := self.kv) is None or kv.count(f"{topic}/come", 1) == self.size:
            return self.settle(topic, True)
        for _ in kv.waiting(self.size, patience):
            if kv.peek(f"{topic}/met") is not None or kv.peek("stop"):
                break
        return self.settle(topic, False)

    def leave(self) -> None:
        """The store lives in rank 0's process, which must outlast the others' last read."""
        self._has_left = True
        if self.kv is not None and self.rank == 0:
            self._await_all(self.kv, "left")
        elif self.kv is not None:
            self.kv.count("leftn", 1)

    # What one rank does alone

    def say(self, message: str) -> None:
        """Only rank 0's is printed."""
        if self.rank == 0:
            say(message)

    def slip_away(self) -> None:
        """As `leave`, where the others may never do so: rank 0 stays until they have had time for a last look."""
        has_left, self._has_left = self._has_left, True
        if (kv := self.kv) is None or has_left:
            return
        with contextlib.suppress(RuntimeError):
            if self.rank > 0:
                kv.count("leftn", 1)
                return
            for _ in kv.waiting(1, 2 * longest_pause(self.size)):
                if kv.count("leftn") == self.size - 1:
                    return

    def post(self, key: str, value: Any) -> None:
        if self.kv is not None:
            self.kv.post(key, value)

    def announce(self, key: str, value: Any) -> None:
        """Post it, as news."""
        if self.kv is not None:
            self.kv.post(key, value)
            self.kv.count("news", 1)

    def has_news(self) -> bool:
        """Whether anything was announced since the last call."""
        before, self._news = self._news, 0 if self.kv is None else self.kv.count("news")
        return self._news != before

    def peek(self, key: str) -> Any:
        """What any rank posted under `key`, or None."""
        return None if self.kv is None else self.kv.peek(key)

    def settle(self, topic: str, met: bool) -> bool:
        """Decide a meeting, unless it has been decided. Returns what holds."""
        return self.kv is None or bool(self.kv.settle(f"{topic}/met", met))

    def fail(self, error: BaseException, points: int = 0) -> None:
        """Have the others raise as soon as they wait for this rank, or pass more safe points than it has."""
        # The store may have gone with rank 0, and then the others know.
        with contextlib.suppress(RuntimeError):
            if self.peek("failed") is None:
                self.post("failed", [self._report_of(error), points])
                self.announce("stop", True)

    def abandon(self) -> None:
        """End any wait in another thread."""
        if self.kv is not None:
            self.kv.is_abandoned = True

    # A round has its answer under its key: a list with the result, or an error's text.

    def _next_round(self, channel: str) -> str:
        self._rounds[channel] += 1
        self._old_rounds[channel].append(key := f"{channel}{self._rounds[channel]}")
        return key

    def _tell(self, kv: KVStore, key: str, work: Callable[[], Any]) -> Any:
        try:
            return kv.settle(key, [work()])[0]
        except BaseException as error:
            self._tell_error(kv, key, error)
            raise

    def _tell_error(self, kv: KVStore, key: str, error: BaseException) -> None:
        with contextlib.suppress(RuntimeError):
            kv.settle(key, str(error) if isinstance(error, BridgeError) else self._report_of(error))
        self._linger(kv, key)

    def _await_all(self, kv: KVStore, key: str) -> None:
        for _ in kv.waiting(1):
            # In this order: a rank that failed after an exchange has done its part in it.
            failure = kv.peek("failed")
            if kv.count(f"{key}n") >= self.size - 1:
                return
            if (error := kv.peek(key)) is not None:
                self._raise(kv, key, error)
            if failure:
                raise RankFailed(*failure)
        raise BridgeError(_SILENT)

    def _answer(self, kv: KVStore, key: str, at_once: bool = True) -> Any:
        for look in itertools.islice(kv.waiting(self.size), 0 if at_once else 1, None):
            # Failures are rare, and thousands of ranks can afford few looks.
            failure = kv.peek("failed") if look % 4 == 3 or self.size < 100 else None
            if isinstance(answer := kv.peek(key), list):
                return answer[0]
            if answer is not None:
                self._raise(kv, key, answer)
            if failure:
                raise RankFailed(*failure)
        raise BridgeError(_SILENT)

    def _raise(self, kv: KVStore, key: str, error: str) -> NoReturn:
        self._linger(kv, key)
        raise BridgeError(error)

    def _linger(self, kv: KVStore, key: str) -> None:
        """So that all learn of the round's error before any exits. Some may be in a collective that waits for us."""
        with contextlib.suppress(RuntimeError):
            kv.count(f"{key}told", 1)
            for _ in kv.waiting(self.size, _AFTER_ERROR_SECONDS):
                if kv.count(f"{key}told") >= self.size:
                    return

    def _report_of(self, error: BaseException) -> str:
        return f"rank {self.rank} failed with {type(error).__name__}: {error}"[:2000]
