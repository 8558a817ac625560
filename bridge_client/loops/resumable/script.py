"""What the script itself holds: `run.state`, its variables, and its loaders between their passes."""

from __future__ import annotations

import pickle
from typing import Any

from bridge_client._state import digests, held
from bridge_client._state.attributes import Copies, copy_of, refill
from bridge_client._state.best_effort import PLACE, BestEffort, say_once
from bridge_client._state.pickling import loads
from bridge_client.loops.resumable import scopes, variables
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
        # The ids of the values of `state` as the latest loop began. The script may hold those in another place too.
        self._shared: dict[Any, int] = {}
        self._find_sources()

    def loops_begin(self) -> None:
        parts = self._parts
        self._find_sources()
        named = {**parts.by_name(), **self.sources.by_name(), variables.STATE: self.state}
        self.variables = self._best_effort.run(
            variables.PART, lambda: Variables(self.frames, parts.model, named, parts.is_sharded)
        )
        for name in self._best_effort.run(variables.PART, self.variables.iterators) or () if self.variables else ():
            self.warn(f"a resume cannot restore the place of the iterator {name}; give its loader to run.enumerate()")

    def pass_begins(self) -> None:
        self._shared = {key: id(one) for key, one in self.state.items()}
        if self.variables is not None:
            self._best_effort.run(variables.PART, self.variables.loop_begins)

    def warn(self, message: str) -> None:
        if self._best_effort.speaks:
            say_once(f"warning: {message}")

    def take(self, most: int) -> tuple[Any, ...]:
        """For a mark."""
        return (
            self.take_state(most),
            self.variables and self.variables.take(most, is_a_mark=True),
            pickle.dumps(self.sources.take()),
        )

    def put(self, kept: tuple[Any, ...], running: str | None) -> None:
        state, of_variables, of_sources = kept
        self.put_state(state)
        if self.variables is not None and of_variables is not None:
            self.variables.put(of_variables)
        self.sources.put(loads(of_sources), running)

    def take_state(self, most: int) -> Copies:
        copies = {key: copy_of(one, most) for key, one in self.state.items()}
        return {
            key: None if copy is None else (self._shared.get(key) == id(self.state[key]), copy)
            for key, copy in copies.items()
        }

    def put_state(self, kept: Copies) -> list[str]:
        """Returns what is lost."""
        for key in self.state.keys() - kept.keys():
            del self.state[key]
        for key, (is_shared, copy) in ((key, one) for key, one in kept.items() if one is not None):
            value = loads(copy)
            if not (is_shared and _fill(self.state.get(key), value)):
                self.state[key] = value
        self._shared = {key: id(one) for key, one in self.state.items()}
        return [f"run.state[{key!r}] could not be restored" for key, one in kept.items() if one is None]

    def unfollowed(self, running: Feed | None) -> list[str]:
        return self.sources.unfollowed(running, self._at_hand().values())

    def _at_hand(self) -> dict[str, Any]:
        return {name: one for scope in scopes.running(self.frames).values() for name, one in scope.values.items()}

    def _find_sources(self) -> None:
        self._best_effort.run(PLACE, lambda: self.sources.find({**self._parts.sources, **self._at_hand()}))


def _fill(present: Any, value: Any) -> bool:
    """In place, where that can be done."""
    if type(present) is not type(value) or present is value:
        return False
    if refill(present, value):
        return True
    if held.has_a_state(value) and not held.tensors(value):
        return held.put(present, held.state_of(value))
    if digests.is_array(value):
        if fits := present.shape == value.shape and present.dtype == value.dtype and hasattr(value, "__setitem__"):
            getattr(present, "detach", lambda: present)()[...] = value
        return bool(fits)
    if callable(value) or not hasattr(value, "__dict__"):
        return False
    vars(present).clear()
    vars(present).update(vars(value))
    return True
