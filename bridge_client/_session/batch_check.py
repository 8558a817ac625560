"""The proof of a resume's place in the data: its first batch must be the one that came after the save."""

from __future__ import annotations

from typing import Any

from bridge_client._protocol.fingerprints import digest
from bridge_client._ranks.group import Group
from bridge_client._session.adapter import DataOrder
from bridge_client._session.connection import Connection
from bridge_client._session.resume import OUT_OF_TURN, Resume
from bridge_client._state import digests
from bridge_client._state.best_effort import BestEffort

PART = "the check of the next batch"


class BatchCheck:
    def __init__(self, agent: Connection, group: Group, best_effort: BestEffort) -> None:
        # The newest checkpoint has yet to get a digest of the batch after it.
        self.is_owed = False
        # One whose outcome has yet to be said.
        self.resume: Resume | None = None
        self._order = DataOrder()
        self._agent, self._group, self._best_effort = agent, group, best_effort

    @property
    def wants_a_batch(self) -> bool:
        return self.is_owed or self.resume is not None

    def awaits(self, resume: Resume, order: DataOrder) -> None:
        self.resume, self._order = resume, order

    def check(self, batch: Any, in_turn: bool) -> None:
        """On every rank. A batch that is not `in_turn` was fetched before something that training does first."""
        if not self.wants_a_batch:
            return
        mine = None if batch is None else self._best_effort.run(PART, lambda: digests.of(batch))
        found = self._group.collect(mine, lambda ranks: digest(ranks) if all(ranks) else "")
        self.conclude(found if in_turn else "")
        is_owed, self.is_owed = self.is_owed, False
        if is_owed and found:
            self._agent.report(self._group, "UNSPECIFIED", next_batch=found if in_turn else OUT_OF_TURN + found)

    def conclude(self, first_batch: str | None = "", group: Group | None = None) -> None:
        """Say how the resume went, if that is still to be said. `group` are the ranks that are asked, if not all."""
        resume, self.resume = self.resume, None
        if resume is not None:
            self._group.say(resume.outcome(group or self._group, first_batch, self._order))
