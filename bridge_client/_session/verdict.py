"""Whether a resume may be called exact. The first batch after it must be the one that came after the save."""

from __future__ import annotations

from typing import Any, Callable

from bridge_client._protocol.fingerprints import OTHER_DATA, digest
from bridge_client._ranks.group import Group
from bridge_client._state import digests
from bridge_client._state.best_effort import BestEffort

# Before a digest that was taken out of turn, so that a match proves the order and a mismatch nothing.
OUT_OF_TURN = "?"
RESIZED = "the batch size or the number of ranks has changed, so the place in the epoch is an estimate"
_PART = "the check of the next batch"


def of_batch(group: Group, batch: Any, best_effort: BestEffort) -> str:
    """Of the batches of all ranks. Empty where one has none."""
    mine = None if batch is None else best_effort.run(_PART, lambda: digests.of(batch))
    return group.collect(mine, lambda digests: digest(digests) if all(digests) else "")


class Verdict:
    """Waits for the first batch. `expected` is the digest that was recorded with the checkpoint, if any."""

    def __init__(
        self, where: str, notes: list[str], expected: str, own_order: Callable[[], list[str]], best_effort: BestEffort
    ) -> None:
        self._where = where
        self._notes = notes
        self._expected = expected
        self._best_effort = best_effort
        self._own_order = list(dict.fromkeys(best_effort.run(_PART, own_order) or []))

    def line(self, group: Group, found: str) -> str:
        """`found` is the first batch's digest, or empty where none came."""
        mine = [*self._notes, *self._best_effort.lost.values(), *self._about_the_batch(found)]
        notes = group.collect(mine, lambda ranks: list(dict.fromkeys(note for one in ranks for note in one)))
        return self._where + (f"; approximate: {'; '.join(notes)}" if notes else ", exactly")

    def _about_the_batch(self, found: str) -> list[str]:
        if RESIZED in self._notes or (found and found == self._expected.removeprefix(OUT_OF_TURN)):
            return []
        own = " and ".join(self._own_order)
        if not found or not self._expected or self._expected.startswith(OUT_OF_TURN):
            return [f"the order that {own} gives could not be checked"] if own else []
        differs = "the first batch is not the one that came after the save"
        if OTHER_DATA in self._notes:
            return [differs]
        if own:
            return [f"{differs}: {own} keeps its order where it cannot be restored, or the data differs"]
        return [f"{differs}: the data differs, or has a random split or augmentation that no seed fixes"]
