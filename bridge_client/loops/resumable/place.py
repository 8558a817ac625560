"""Where the script stands among its loops."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from bridge_client.loops.resumable.marks import Mark

BLOCK, EPOCHS, STEPS, BATCHES = "block", "epochs", "steps", "enumerate"
# A script may begin a loop of ours in each round of one of its own. Earlier ones then share the oldest mark.
KEPT_ENDS = 3


@dataclasses.dataclass
class Loop:
    """The `with` block counts as one with a single round. Checkpoints name this class."""

    kind: str
    limit: int | None = None
    start: int = 0
    # Of the present round, or else of the next.
    index: int = 0
    first_step: int = 0
    # As the present round began; of a loop that has ended, as it did.
    mark: Mark | None = None
    is_marked: bool = True
    # How many rounds in a row, from the first in this process, have had a step; or -1.
    streak: int = 0
    was_left: bool = False
    # Why a resume within it is approximate.
    doubt: str = ""
    # How many loops have ended within the present round, and the last of them.
    count: int = 0
    ended: list[Loop] = dataclasses.field(default_factory=list)
    inner: Loop | None = None

    def chain(self) -> Iterator[Loop]:
        """This one, and those that are open within it."""
        yield self
        yield from self.inner.chain() if self.inner else ()

    def round_begins(self, index: int) -> None:
        self.index, self.mark, self.count, self.ended = index, None, 0, []

    def inner_has_ended(self, loop: Loop) -> None:
        self.inner, self.count, self.ended = None, self.count + 1, [*self.ended, loop][-KEPT_ENDS:]

    def ended_as(self, number: int) -> Loop:
        return self.ended[max(number - (self.count - len(self.ended)), 0)]

    def marks(self) -> Iterator[Mark]:
        loops = (one for open_ in self.chain() for one in (open_, *open_.ended))
        return (one.mark for one in loops if one.mark is not None)

    def without_weights(self) -> Loop:
        """Those are saved like a part, once for all ranks."""
        mark: Any = self.mark and dataclasses.replace(self.mark, weights=None)
        inner = self.inner and self.inner.without_weights()
        return dataclasses.replace(self, mark=mark, ended=[one.without_weights() for one in self.ended], inner=inner)
