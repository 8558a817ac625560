"""The proof of a resume's place in the data: its first batch must be the one that came after the save."""

from __future__ import annotations

from typing import Any

from bridge_client._protocol.fingerprints import digest
from bridge_client._ranks.group import Group
from bridge_client._session.adapter import FitAdapter
from bridge_client._session.connection import Connection
from bridge_client._session.replay import Replay
from bridge_client._session.resume import OUT_OF_TURN, DataOrder, Resume
from bridge_client._state import digests, order
from bridge_client._state.best_effort import BestEffort

PART = "the check of the next batch"


class BatchCheck:
    def __init__(
        self, adapter: FitAdapter, agent: Connection, group: Group, best_effort: BestEffort, replay: Replay
    ) -> None:
        # The newest checkpoint has yet to get a digest of the batch after it.
        self.is_owed = False
        # One whose outcome has yet to be said.
        self.resume: Resume | None = None
        self._order = DataOrder()
        self._adapter, self._agent, self._group, self._best_effort = adapter, agent, group, best_effort
        self._replay = replay

    @property
    def wants_a_batch(self) -> bool:
        return self.is_owed or self.resume is not None

    def awaits(self, resume: Resume) -> None:
        self.resume, self._order = resume, self.data_order(self._replay.has_run)

    def data_order(self, has_replayed: bool = False) -> DataOrder:
        def work_out() -> DataOrder:
            loaders, is_sure = self._adapter.loaders(), has_replayed or self._adapter.epoch_is_over()
            own = " and ".join(dict.fromkeys(name for one in loaders for name in order.own_order(one.loader)))
            unproven = own or " and ".join(dict.fromkeys(name for one in loaders for name in one.unproven(is_sure)))
            return DataOrder(
                unproven and f"the order that {unproven} gives could not be checked",
                own and f"{own} keeps its order where it cannot be restored, or the data differs",
            )

        return self._best_effort.run(PART, work_out) or DataOrder()

    def check(self, batch: Any, in_turn: bool = True, is_trained: bool = True) -> None:
        """On every rank. A batch that is not `in_turn` was fetched before something that training does first.

        Raises `Missed` where one that `is_trained` is to be fetched again.
        """
        if not self.wants_a_batch:
            return
        mine = None if batch is None else self._best_effort.run(PART, lambda: digests.of(batch))
        found = self._group.collect(mine, lambda ranks: digest(ranks) if all(ranks) else "")
        owed = found if in_turn or not found else OUT_OF_TURN + found
        if (resume := self.resume) is not None:
            if is_trained:
                self._replay.after(resume, found, self._adapter.loaders(), bool(self._order.unchecked))
            elif self._replay.could_mend(resume, found, self._adapter.loaders()):
                # The next attempt has the same batch to find, and the time for it.
                self.resume, owed = None, resume.checkpoint.next_batch
        self.conclude(found if in_turn else "")
        is_owed, self.is_owed = self.is_owed, False
        if is_owed and owed:
            self._agent.report_next_batch(owed)

    def conclude(self, first_batch: str | None = "", group: Group | None = None) -> None:
        """Say how the resume went, if that is still to be said. `group` are the ranks that are asked, if not all."""
        resume, self.resume = self.resume, None
        if resume is not None:
            self._group.say(resume.outcome(group or self._group, first_batch, self._order))
