"""Keeps an error in what is added for exactness from ending training or costing a checkpoint."""

from __future__ import annotations

import os
from typing import Callable, TypeVar

from bridge_client._protocol import environment
from bridge_client._protocol.text import say

T = TypeVar("T")
PLACE = "a loader's place"

# With the attempt's token.
_said: set[tuple[str | None, str]] = set()


def say_once(message: str, topic: str = "") -> None:
    """A search would repeat it for each of its fits."""
    if (key := (os.environ.get(environment.TOKEN), topic or message)) not in _said:
        _said.add(key)
        say(message)


class BestEffort:
    """For one fit, on one rank. Never put an exchange between ranks under it: the others would be left waiting."""

    def __init__(self) -> None:
        # By part, what a resume says about it.
        self.lost: dict[str, str] = {}
        self.speaks = True

    def run(self, part: str, work: Callable[[], T]) -> T | None:
        """What `work` returns, or None where it raises."""
        try:
            return work()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"[:200]
            self.lost.setdefault(part, f"{part} could not be kept ({cause})")
            if self.speaks:
                outlook = "training goes on, and a resume is approximate until that error is mended"
                say_once(f"warning: {self.lost[part]}; {outlook}", topic="best_effort")
            return None
