"""What is kept of one pass over a loader. With the loader's and its workers' states, that makes a position."""

from __future__ import annotations

import dataclasses
from typing import Any

from bridge_client._state.generators import Snapshot
from bridge_client._state.order import Saved

Position = dict[str, Any]


@dataclasses.dataclass
class Pass:
    """A loader's order is drawn when its iterator is made, or at its first fetch. The fields' names are stored."""

    count: int = 0
    is_exhausted: bool = False
    # The random state at those two moments; at the first of them in the first pass; and before the latest fetch.
    made: Snapshot | None = None
    first: Snapshot | None = None
    born: Snapshot | None = None
    latest: Snapshot | None = None
    # What the samplers and data sets held at the two moments, and in the first pass.
    order: tuple[Saved, Saved] = dataclasses.field(default_factory=lambda: ({}, {}))
    born_order: Saved = dataclasses.field(default_factory=dict)
    # As it began: a stateful loader's own state, and by path the persistent workers of an earlier pass.
    first_state: Any = None
    waiting: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The earlier passes, for as long as they could be needed; and how long loading them has taken.
    history: tuple[bytes, ...] | None = ()
    history_seconds: float = 0.0
    # Of this pass, in earlier processes.
    seconds: float = 0.0


def is_replayable(position: Position) -> bool:
    """Whether it needs a replay of all passes, and has what that takes."""
    return bool(position.get("runs_on")) and position["history"] is not None


def estimated(position: Position, count: int) -> Position:
    """For another batch size or number of ranks. A new rank's workers must not draw what an old one's do."""
    waiting = {path: one and {"states": {}} for path, one in position.get("waiting", {}).items()}
    kept = {name: one for name, one in position.items() if name not in ("next", "workers", "runs_on")}
    return {**kept, "count": count, "state": None, **({"waiting": waiting} if "waiting" in position else {})}


def pass_of(position: Position) -> Pass:
    """Formats 1 and 2 have only some of the fields."""
    names = {field.name for field in dataclasses.fields(Pass)}
    fields: Position = {"history": None, **position}
    return Pass(**{name: value for name, value in fields.items() if name in names})
