"""A fake clock, and processes that sleep on it."""

import heapq
import itertools


class Clock:
    def __init__(self):
        self.now = 1_700_000_000.0
        self._due, self._order = [], itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._due, (self.now + max(0.0, seconds), next(self._order), action, arguments))

    def skip(self, seconds):
        """All stands still for so long."""
        self.now += seconds
        self._due = [(due + seconds, *rest) for due, *rest in self._due]
        heapq.heapify(self._due)

    def run(self, most):
        """Whether all came to rest within so many actions."""
        for _ in range(most):
            if not self._due:
                return True
            self.now, _, action, arguments = heapq.heappop(self._due)
            action(*arguments)
        return False


class Process:
    """Runs a generator, which yields the seconds that it sleeps."""

    def __init__(self, clock, generator):
        self._clock, self._generator, self._nap = clock, generator, 0
        self.wake()

    def wake(self):
        self._nap += 1
        self._clock.after(0, self._resume, self._nap)

    def kill(self):
        self._generator = None

    def _resume(self, nap):
        if nap == self._nap and self._generator and (seconds := next(self._generator, None)) is not None:
            self._clock.after(seconds, self._resume, nap)
