"""What a search of many short fits may spend on being protected: little time, and bounded room."""

from __future__ import annotations

import functools
import math
import os
import time

from bridge_client._protocol import environment
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.match import Match
from bridge_client._ranks.group import Group
from bridge_client._transport import calls

# A run is a search once this many of its stages have checkpoints.
FITS = 20
# A fit that has trained this long is always worth a checkpoint.
LONG_SECONDS = 300.0
MAX_BYTES = 1 << 30
_SHARE_OF_TIME = 0.005
# A loop that is shorter than this need not introduce itself to the agent, and only asks now and then for a stop.
# If every fit called, a search would pay about twice as much for each.
SILENT_SECONDS = 5.0
_ASK_SECONDS = 1.5


class Search:
    """One process's view of the run, from the agent's latest answer."""

    def __init__(self) -> None:
        self.under_way = False
        self._explained = False
        self.last_fit_seconds = math.inf
        self._began = time.monotonic()
        self._called = -math.inf
        self._spent = 0.0
        self._bytes = 0
        self._awaited: set[str] = set()

    def heard(self, match: Match | None, stop_due: bool) -> None:
        self._called = -math.inf if stop_due else time.monotonic()
        if match is not None:
            self.under_way = match.saved_stages >= FITS
            self._bytes, self._awaited = match.final_bytes, set(match.awaited)

    def allows_silence(self) -> bool:
        return self.under_way and self.last_fit_seconds < SILENT_SECONDS

    def stop_may_be_due(self) -> bool:
        if time.monotonic() - self._called < _ASK_SECONDS:
            return False
        try:
            status = calls.get_status()
        except BridgeError:
            # The loop's own call then waits for the agent, and warns.
            return True
        self.heard(None, status.stop_due or status.undecided)
        return status.stop_due or status.undecided

    def awaits(self, kind: str) -> bool:
        """Whether a fit of this kind may have a checkpoint, or was cut off."""
        return kind in self._awaited

    def affords_a_save(self, fit_seconds: float) -> bool:
        affordable = self._bytes < MAX_BYTES and self._spent <= _SHARE_OF_TIME * (time.monotonic() - self._began)
        return not self.under_way or fit_seconds >= LONG_SECONDS or affordable

    def explain(self, group: Group) -> None:
        """Why a fit keeps no final checkpoint."""
        if not self._explained:
            self._explained = True
            group.say(
                f"this run has over {FITS} fits, so not every short one keeps a checkpoint; "
                "a later attempt trains those again, unless the script skips the fits that it has finished"
            )

    def saved(self, seconds: float, size: int = 0) -> None:
        self._spent += seconds
        self._bytes += size


def current() -> Search:
    return _of_attempt(os.environ.get(environment.TOKEN))


@functools.lru_cache(maxsize=1)
def _of_attempt(token: str | None) -> Search:
    return Search()
