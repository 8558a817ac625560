"""Has all ranks make a periodic save at the same step, and never holds up one of them for long.

When the agent says that one is due, the rank that talks to it names a point a little ahead. A rank that hears of it in
time waits there for the others. One that has passed it calls the meeting off, and a later point is named.
"""

from __future__ import annotations

import math
import time

from bridge_client._ranks.group import Group

# For the other ranks' threads to hear of a point.
_LEAD_TICKS = 2.5
_LEAST_PATIENCE_SECONDS = 60.0
_MISSES = 6


class Periodic:
    """`reached` is the loop's to call, and the rest the thread's."""

    def __init__(self, group: Group) -> None:
        self.points = 0
        # The agent has yet to hear that the save which it asked for was taken up.
        self.taken = False
        self._group = group
        self._lead_seconds = _LEAD_TICKS * group.tick
        # The latest round with its point, which the thread sets; and the latest that the loop has been through.
        self._round, self._named = 0, (0, 0)
        self._over = 0
        self._met_at = self._misses = 0
        self._counted = (time.monotonic(), 0)
        self._rate = 0.0
        self._has_unread = False

    def reached(self, longest_wait: float) -> bool:
        """Count a point at which the loop could save and go on, and say whether to."""
        self.points += 1
        if (named := self._named)[0] == self._over or self.points < named[1]:
            return False
        group, topic = self._group, f"save/{named[0]}"
        patience = max(_LEAST_PATIENCE_SECONDS, 3 * longest_wait)
        met = group.meet(topic, patience) if self.points == named[1] else group.settle(topic, False)
        self._misses = 0 if met else self._misses + 1
        if self._misses == _MISSES:
            group.say(
                "warning: a periodic save is left out, since the ranks do not come to the same step together; "
                "see to it that every rank takes the same number of steps"
            )
        if met or self._misses == _MISSES:
            self._met_at, self._misses, self.taken = self.points, 0, True
        self._over = named[0]
        return met

    @property
    def is_ready(self) -> bool:
        """Whether the loop has trained on since its last save, and no point is named."""
        return self._over == self._round and self.points > self._met_at

    def name_a_point(self) -> None:
        lead = math.ceil(self._rate * self._lead_seconds + 0.001) << self._misses if self._group.size > 1 else 0
        self._round += 1
        self._named = (self._round, point := self.points + 1 + lead)
        self._group.announce(f"save/{self._round}", point)

    def listen(self, has_news: bool) -> None:
        now, points = time.monotonic(), self.points
        if now - self._counted[0] >= self._lead_seconds:
            self._rate, self._counted = (points - self._counted[1]) / (now - self._counted[0]), (now, points)
        self._has_unread |= has_news
        while self._has_unread and points:
            if (point := self._group.peek(f"save/{self._round + 1}")) is None:
                self._has_unread = False
                break
            self._round += 1
            self._named = (self._round, point)
            # Named before the count is read, so the loop either stops there or is known to have passed.
            if self.points >= point:
                self._group.settle(f"save/{self._round}", False)
