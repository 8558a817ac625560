"""One `with Resumable(...)` block under the agent: its beginning and its end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from bridge_client._ranks.group import Group
from bridge_client.loops.resumable.adapter import LoopAdapter
from bridge_client.loops.resumable.nest import Nest
from bridge_client.loops.resumable.rounds import Rounds


class Run:
    def __init__(self, given: Mapping[str, Any], stage: str, state: dict[Any, Any]) -> None:
        self._adapter = adapter = LoopAdapter(given, stage, state)
        self._fit, self._patches = adapter.fit, contextlib.ExitStack()
        self._patches.callback(adapter.script.sources.close)
        self._nest = Nest(adapter, self._patches)
        self.rounds = Rounds(adapter, self._nest)

    @classmethod
    def begin(cls, given: Mapping[str, Any], stage: str, state: dict[Any, Any]) -> Run | None:
        """None where the loop cannot be kept."""
        run = cls(given, stage, state)
        with run._aborting():
            run._begin()
        if not run._fit.is_active:
            run._patches.close()
        return run if run._fit.is_active else None

    def end(self, error: BaseException | None) -> None:
        with self._aborting():
            if error is None:
                self._nest.finish()
        with self._patches:
            self._fit.close() if error is None else self._fit.abort(error)

    def _begin(self) -> None:
        adapter, fit = self._adapter, self._fit
        fit.listen()
        self._patches.enter_context(adapter.script.sources.watching())
        adapter.passed.require_states()
        if (group := Group.of_torch()).size > 1:
            # The ranks meet through it, and the script may destroy its process group before the block ends.
            store = torch.distributed.distributed_c10d._get_default_store()
            self._patches.callback(lambda: store)
        fit.meet(group)
        if (resume := fit.resume()) is not None:
            self._nest.resumes(resume)

    @contextlib.contextmanager
    def _aborting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with self._patches:
                self._fit.abort(error)
            raise
