"""What the script itself holds: `run.state`, its variables, and its loaders between their passes."""

from __future__ import annotations

from typing import Any

from bridge_client._state.attributes import copy_of, refill
from bridge_client._state.best_effort import PLACE, BestEffort
from bridge_client._state.pickling import loads
from bridge_client.loops.resumable import variables
from bridge_client.loops.resumable.feeds import Feed
from bridge_client.loops.resumable.frames import Frames
from bridge_client.loops.resumable.parts import Parts
from bridge_client.loops.resumable.sources import Sources
from bridge_client.loops.resumable.variables import Variables


class Script:
    """Made as the block is entered."""

    def __init__(self, parts: Parts, state: dict[Any, Any], best_effort: BestEffort) -> None:
        self.state, self.frames, self.sources = state, Frames(), Sources(best_effort)
        # From the first loop on.
        self.variables: Variables | None = None
        self._parts, self._best_effort = parts, best_effort
        self._find_sources()

    def loops_begin(self) -> None:
        parts = self._parts
        self._find_sources()
        named = {**parts.by_name(), **self.sources.by_name(), "run.state": self.state}
        self.variables = self._best_effort.run(
            variables.PART, lambda: Variables(self.frames, parts.model, named, parts.is_sharded)
        )

    def pass_begins(self) -> None:
        if self.variables is not None:
            self._best_effort.run(variables.PART, self.variables.loop_begins)

    def take(self, most: int) -> tuple[Any, ...]:
        """For a mark."""
        return self.take_state(most), self.variables and self.variables.take(most), self.sources.take()

    def put(self, kept: tuple[Any, ...], running: str | None) -> None:
        state, of_variables, of_sources = kept
        self.put_state(state)
        if self.variables is not None and of_variables is not None:
            self.variables.put(of_variables)
        self.sources.put(of_sources, running)

    def take_state(self, most: int) -> dict[Any, bytes | None]:
        """None for a value that cannot be copied."""
        return {key: copy_of(one, most) for key, one in self.state.items()}

    def put_state(self, kept: dict[Any, bytes | None]) -> list[str]:
        """In place, since the script may hold its lists. Returns what is lost."""
        present = {key: self.state[key] for key, one in kept.items() if one is None and key in self.state}
        values = {
            key: present[key] if one is None else loads(one) for key, one in kept.items() if one or key in present
        }
        for key in self.state.keys() - values.keys():
            del self.state[key]
        for key, one in values.items():
            if not (key in present or refill(self.state.get(key), one)):
                self.state[key] = one
        return [f"run.state[{key!r}] could not be restored" for key, one in kept.items() if one is None]

    def unfollowed(self, running: Feed | None) -> list[str]:
        return self.sources.unfollowed(running, self._at_hand().values())

    def _at_hand(self) -> dict[str, Any]:
        return {name: one for scope in variables.scopes(self.frames).values() for name, one in scope.values.items()}

    def _find_sources(self) -> None:
        self._best_effort.run(PLACE, lambda: self.sources.find({**self._parts.sources, **self._at_hand()}))
