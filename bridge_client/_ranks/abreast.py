"""Keeps ranks that exchange nothing between their batches from drifting apart, as those of a prediction would.

A stop or a save is made at the batch that the fastest has reached, so it would have to wait for the slowest. The ranks
pass **gates**, about a second apart, and none passes one before all have passed the one before. That costs the whole
nothing, since it ends with its slowest rank.
"""

from __future__ import annotations

import time

from bridge_client._ranks.group import Group

_TICKS = 5


class Abreast:
    def __init__(self, group: Group) -> None:
        self._group, self._kv = group, group.kv
        self._points = self._gate = 0
        self._next, self._began = 1, time.monotonic()

    def reached(self) -> None:
        """Count a point that every rank passes."""
        self._points += 1
        if (kv := self._kv) is None or self._points < self._next:
            return
        group, gate = self._group, self._gate
        if group.rank == 0:
            # The first batches tell little, so the distance grows by steps.
            rate = self._points / (time.monotonic() - self._began + 1e-9)
            kv.post(f"gate/{gate}/apart", max(1, min(int(rate * _TICKS * group.tick), self._points // 4)))
        kv.count(f"gate/{gate}", 1)
        looks = kv.waiting(group.size)
        if gate and not any(kv.count(f"gate/{gate - 1}") == group.size or group.peek("failed") for _ in looks):
            self._kv = None
        self._gate, self._next = gate + 1, self._points + (kv.peek(f"gate/{gate - 1}/apart") or 1)
        for name in (f"gate/{gate - 3}", f"gate/{gate - 3}/apart") if group.rank == 0 else ():
            kv.remove(name)
