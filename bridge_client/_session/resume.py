"""`Resume`: each part of a checkpoint reports that it is restored, or why it is lost. "Exactly" follows from that.

The word needs two things: no part is lost on any rank, and the first batch is the one that came after the save.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.fingerprints import OTHER_DATA
from bridge_client._ranks.group import Group
from bridge_client._state.best_effort import BestEffort
from bridge_client._state.parts import Part, RankState
from bridge_client._state.pickling import loads

# Before a digest that was taken out of turn, so that a match proves the order and a mismatch nothing.
OUT_OF_TURN = "?"
RESIZED = "the batch size or the number of ranks has changed, so the place in the epoch is an estimate"
STATE = "the state for an exact resume"


class DataOrder(NamedTuple):
    """What a resume says of the data's order, where the first batch does not prove it."""

    # There was no batch to compare with. Empty where the order is trusted all the same.
    unchecked: str = ""
    # The batches differ, and this is the likely cause.
    suspect: str = ""


class Resume:
    """`changes` are how the fit differs from the one that saved. `parts` gives those of a final state, or another."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        changes: list[str],
        parts: Callable[[bool], Mapping[str, Part]],
        group: Group,
        best_effort: BestEffort,
    ) -> None:
        self.checkpoint = checkpoint
        # None until it is read, and where any rank has none. The resume is then the framework's own.
        self.state: RankState | None = None
        # The checkpoint is the fit's result, and nothing is left to train.
        self.is_finished = False
        # The fit had finished, and now goes on.
        self.is_reopened = False
        # By part, why it is lost. One that is restored has no reasons.
        self.reports: dict[str, list[str]] = {"fingerprint": changes}
        # Called once the state is read.
        self.on_read: Callable[[Resume], None] = lambda _: None
        self._parts, self._group, self._best_effort = parts, group, best_effort
        self._values: dict[str, Any] = {}

    def read(self, read: Callable[[], RankState | None]) -> None:
        """On every rank. `read` gives this rank's state, or for a rank that is new, another's."""
        state = self._best_effort.run(STATE, read)
        self.state, self._values = state if self._group.all(state) else None, {}
        self.on_read(self)

    @property
    def facts(self) -> dict[str, Any]:
        return self.state.facts if self.state else {}

    @property
    def has_other_ranks(self) -> bool:
        return self.state is not None and self.state.ranks != self._group.size

    def has(self, name: str) -> bool:
        return self.state is not None and name in self.state.parts

    def saved(self, name: str) -> Any:
        """What the part's `capture` gave, or None."""
        if self.state is not None and self.has(name) and name not in self._values:
            packed = self.state.parts[name]
            self._values[name] = self._best_effort.run(self._label(name), lambda: loads(packed))
        return self._values.get(name)

    def restore(self, name: str) -> bool:
        """Returns False where the checkpoint lacks the part, it has reported already, or restoring it has failed."""
        part = self._parts(self.is_finished).get(name)
        if name in self.reports or not (restore := part and part.restore) or (saved := self.saved(name)) is None:
            return False
        reasons = self._best_effort.run(self._label(name), lambda: list(restore(saved) or ()))
        self.report(name, *reasons or ())
        del self._values[name]
        return reasons is not None

    def restore_rest(self) -> None:
        """All that have not reported yet, in their order."""
        for name in self._parts(self.is_finished):
            self.restore(name)

    def report(self, name: str, *reasons: str) -> None:
        """With no reason, that the part is restored."""
        self.reports.setdefault(name, []).extend(reasons)

    def is_lost_for(self, reason: str) -> bool:
        return any(reason in reasons for reasons in self.reports.values())

    def outcome(self, group: Group, first_batch: str | None, order: DataOrder) -> str:
        """The line for the log. `first_batch` is a digest; empty where there is none, None where no step was left."""
        state = self.state or RankState(0)
        unheard = [f"{self._label(name)} was not restored" for name in state.parts if name not in self.reports]
        reasons = [reason for reasons in self.reports.values() for reason in reasons]
        mine = [*reasons, *state.lost, *self._best_effort.lost.values(), *unheard, *self._doubts(first_batch, order)]
        lost = group.collect(mine, lambda ranks: list(dict.fromkeys(reason for one in ranks for reason in one)))
        where = f"resumed at step {self.checkpoint.step} from {self.checkpoint.path}"
        return f"{where}; approximate: {'; '.join(lost)}" if lost else f"{where}, exactly"

    def _label(self, name: str) -> str:
        return part.label if (part := self._parts(self.is_finished).get(name)) else f"the part {name!r}"

    def _doubts(self, found: str | None, order: DataOrder) -> list[str]:
        expected = self.checkpoint.next_batch
        if found is None or self.is_lost_for(RESIZED) or (found and found == expected.removeprefix(OUT_OF_TURN)):
            return []
        if not found or not expected or expected.startswith(OUT_OF_TURN):
            return [order.unchecked] if order.unchecked else []
        differs = "the first batch is not the one that came after the save"
        suspect = order.suspect or "the data differs, or has a random split or augmentation that no seed fixes"
        return [differs if self.is_lost_for(OTHER_DATA) else f"{differs}: {suspect}"]
