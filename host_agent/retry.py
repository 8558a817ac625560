"""Trying a Slurm command again while the controller is slow or away."""

from __future__ import annotations

import random
import time
from typing import Callable, TypeVar

from host_agent import log
from host_agent.job import Refused, SchedulerError

T = TypeVar("T")
_LONGEST_PAUSE_SECONDS = 20.0


def until(deadline: float, work: Callable[[], T]) -> T:
    """`work` must be safe to repeat: a command that timed out may have taken effect."""
    pause = 0.5
    while True:
        try:
            return work()
        except Refused:
            raise
        except SchedulerError as error:
            left = deadline - time.time()
            if left <= 0:
                raise
            log.say(f"{error}; trying again for up to {left:.0f}s")
        time.sleep(min(left, pause * random.uniform(0.5, 1)))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
