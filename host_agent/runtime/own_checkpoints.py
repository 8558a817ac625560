"""The driver's side of `--checkpoints`: a watch for each launch. Without the option it does nothing."""

from __future__ import annotations

import string
import time
from pathlib import Path
from typing import Callable

from bridge_client._protocol import environment
from host_agent.core import events as e
from host_agent.core.records import Outcome
from host_agent.core.state import State
from host_agent.delivery.containers import cannot_write
from host_agent.ledger import own_files, pattern_claims, places
from host_agent.runtime.own_watch import Watch
from host_agent.runtime.pattern import Pattern
from host_agent.runtime.reports import for_at_most
from host_agent.scheduler import Scheduler
from host_agent.scheduler.nodes import Nodes

_REMOVE_SECONDS = 5.0
# The last look may have all of a large folder to list.
_LEAST_PATIENCE_SECONDS = 1.0


class OwnCheckpoints:
    def __init__(
        self,
        state: Callable[[], State],
        state_dir: Path,
        scheduler: Scheduler,
        nodes: Nodes,
        post: Callable[[e.Event], None],
    ) -> None:
        self._state, self._state_dir, self._post = state, state_dir, post
        self._scheduler, self._nodes = scheduler, nodes
        self._watch: Watch | None = None

    def prepare(self) -> str | None:
        """Before a launch. Returns the checkpoint that it goes on from."""
        state, run_id = self._state(), self._state().run.id
        if not state.setup.settings.checkpoints:
            return None
        ours = {environment.RUN: run_id, environment.RUN_FOLDER: places.checkpoint_folder(self._state_dir, run_id)}
        pattern = Pattern(string.Template(state.setup.settings.checkpoints).safe_substitute(ours))
        try:
            pattern_claims.claim(self._state_dir, pattern.resolved(), run_id, state.job, self._scheduler)
            self._watch = Watch(pattern, self._state, self._state_dir, self._nodes, self._post)
        except OSError as error:
            raise cannot_write(self._state_dir, error) from None
        return self._watch.begin()

    def launched(self) -> None:
        if self._watch:
            self._watch.start()

    def wait_for_its_save(self, can_wait: Callable[[], bool]) -> None:
        """A program that was ended between two saves may answer our SIGTERM with another."""
        state = self._state()
        deadline = time.monotonic() + state.setup.settings.exit_grace
        while self._watch and state.launch.own.end_for and self._watch.is_writing():
            if time.monotonic() > deadline or not can_wait():
                return
            time.sleep(0.1)

    def launch_ended(self, patience: float) -> None:
        if self._watch:
            self._watch.end(max(patience, _LEAST_PATIENCE_SECONDS))

    def close(self) -> None:
        """A run that has finished needs no copies."""
        if self._watch and self._state().run.last.outcome is Outcome.FINISHED:
            for_at_most(_REMOVE_SECONDS, own_files.Copies(self._state_dir, self._state().run).remove)
