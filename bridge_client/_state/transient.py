"""Values that belong to one attempt. Restored, they would end the next attempt too, or lead it to what is gone."""

from __future__ import annotations

import os
import re
import time
from typing import Any

from bridge_client._state import names

_OF_A_SIGNAL = re.compile(
    r"(?<!as)sig(?!moid)|preempt|interrupt|terminat|requeue|stop(?!_?grad)|exit|kill|requested|received|warned", re.I
)
_OF_A_CLOCK = re.compile(r"time|^_*t\d?$|tic$|start|began|begin|deadline|until|expir|last|end")
_OF_A_DURATION = re.compile(r"elapsed|seconds")
# A deadline may lie so far ahead, and a job may wait so long in the queue.
_NEAR_SECONDS = 60 * 86400


def is_a_signals_flag(name: str, value: Any) -> bool:
    """Of one that was set after a signal had come."""
    return isinstance(value, bool) and bool(_OF_A_SIGNAL.search(name))


def is_transient(name: str, value: Any, present: Any, clock: tuple[float, float]) -> bool:
    """`present` is what this process has there. `clock` is `time.monotonic()` as the fit began, and at the save.

    That clock starts anywhere, so its readings look like any number. A name alone hides nothing.
    """
    if isinstance(value, (str, os.PathLike)):
        # As a temporary folder.
        return os.path.isabs(value) and not os.path.lexists(value) and names.is_path(value)
    is_named_so = bool(_OF_A_CLOCK.search(re.sub("sentiment|timestep", "", name)))
    if not isinstance(value, float):
        # A count of tokens may pass today's number of seconds.
        return is_named_so and names.is_time(value)
    if abs(value - time.time()) < _NEAR_SECONDS:
        return True
    began, saved = clock
    # A deadline, which this process has set for itself.
    is_ahead = isinstance(present, float) and not present.is_integer() and present > time.monotonic()
    is_a_reading = is_named_so and began <= value and (value <= saved or is_ahead)
    return not value.is_integer() and (is_a_reading or (bool(_OF_A_DURATION.search(name)) and value <= saved - began))
