"""An evaluation's batches, and the way back to the one that a resume goes on with.

Saved results hold only for the batches that they were made from. So a resume loads those again and compares them. Where
that takes long, it compares some, and skips the others by their indices.
"""

from __future__ import annotations

import contextlib
import enum
import math
import time
from typing import Callable

from bridge_client._protocol.errors import BridgeError
from bridge_client._ranks.group import Group
from bridge_client._session.adapter import EvaluationAdapter
from bridge_client._state import contents, digests, generators
from bridge_client._state.spot_checks import LEFT_OUT, Sparse, can_leave_out

END = object()
# Besides the last few batches, one in so many is compared, up to a number.
_LAST, _ONE_IN, _MOST = 3, 20, 32


class _Found(enum.IntEnum):
    SAME = 0
    LATE = 1
    OTHER = 2


class Batches:
    """`before` is the random state from before the framework made its iterator."""

    def __init__(self, adapter: EvaluationAdapter, before: generators.Snapshot) -> None:
        # Of each batch so far. The last is that of the batch in hand, or empty at the end.
        self.digests: list[str] = []
        self.in_hand: object = END
        self._adapter, self._stream = adapter, adapter.stream()
        self._random = before, generators.take()
        self._sparse: Sparse | None = None
        loaders = adapter.loaders()
        # Of the data sets, where their batches can be skipped.
        self.sketch = ""
        if loaders and all(map(can_leave_out, loaders)):
            with contextlib.suppress(Exception):
                self.sketch = digests.of([loader.dataset for loader in loaders])

    def fetch(self) -> None:
        self.in_hand = item = next(self._stream, END)
        batch = item if item is END else self._adapter.batch_of(item)
        self.digests.append("" if batch is END else "?" if batch is LEFT_OUT else contents.of_batch(batch))

    def go_to(self, group: Group, saved: list[str], sketch: str, seconds: float, each: Callable[[], None]) -> bool:
        """Whether the batches are the `saved` ones on all ranks. If not, the first is in hand again."""
        may_skip = group.all(self.sketch and self.sketch == sketch)

        def follow(deadline: float = math.inf) -> int:
            found = _Found.SAME
            # Ranks that are dealt their batches must all ask for as many.
            while len(self.digests) < len(saved) and (found is _Found.SAME or not (may_skip or group.size == 1)):
                each()
                self.fetch()
                if self.digests[-1] not in ("?", saved[len(self.digests) - 1]):
                    found = _Found.OTHER
                elif time.monotonic() > deadline and len(saved) - len(self.digests) > _LAST:
                    found = _Found.LATE
            return int(group.collect(int(found), max))

        found = follow(time.monotonic() + seconds if may_skip else math.inf)
        if found == _Found.LATE:
            earlier = max(len(saved) - _LAST, 0)
            compared = digests.spread(earlier, min(earlier // _ONE_IN, _MOST) + 1)[:-1]
            self._start_again(Sparse({*range(1, earlier)} - {*compared}))
            # What workers draw depends on the batches before.
            if (found := follow()) != _Found.SAME:
                self._start_again()
                found = follow()
        if found == _Found.SAME:
            self.digests = list(saved)
        else:
            self._start_again()
        return found == _Found.SAME

    def close(self) -> None:
        if self._sparse is not None:
            self._sparse.close()

    def _start_again(self, sparse: Sparse | None = None) -> None:
        self.close()
        first, self.digests, self._sparse = self.digests[0], [], sparse
        generators.put(self._random[0])
        self._stream = self._adapter.restart(sparse.batches if sparse else None)
        generators.put(self._random[1])
        self.fetch()
        if self.digests != [first] and not self.sketch:
            raise BridgeError(
                "this evaluation's data is not that of its saved results, and its loader cannot begin again; give the "
                "call a stage of another name with REQUEUE_BRIDGE_STAGE, so that it starts afresh"
            )
