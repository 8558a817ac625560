"""For `rehearse --compare`: what the agent asks of a client, and the notes that it gets back.

Each rank writes a file of JSON lines. The first is the fit's beginning, the second the point of the save, and each
later one a step. A line has parts, and a part has a text for each of its values, under a name in the user's words.
"""

from __future__ import annotations

from typing import NamedTuple

FOLDER = "compare"
# The three runs: it saves and goes on; it resumes; it trains from the start, and does neither.
UNDISTURBED, RESUMED, CONTROL = "undisturbed", "resumed", "control"
# The parts, in the order in which a difference spreads. All but the last must repeat in a deterministic script.
PARTS = BATCHES, LOSSES, WEIGHTS, BUFFERS, OPTIMIZERS, REST = (
    "batches",
    "losses",
    "weights",
    "buffers",
    "optimizers",
    "rest",
)
# A value's text is its `repr`, or one of these marks with a digest: an array; a path or the time of day; any other.
ARRAY, OF_THE_ATTEMPT, OPAQUE = "#", "~", "="
# With the name of the error.
UNREADABLE = "?"


class Request(NamedTuple):
    role: str
    steps: int
    # For the control: how many safe points the undisturbed fit had passed when it saved.
    points: int = 0

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Request:
        role, *numbers = text.split()
        return cls(role, *map(int, numbers))
