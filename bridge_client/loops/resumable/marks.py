"""A resume runs the script's code again on its way to the saved place: at the top of the epoch, and between loops.

A mark is what that code found the first time, so that it builds the same loader, takes the same branches, and writes
the same files. What it changes on the way is put right at the saved place.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import pickle
import time
from typing import Any

from bridge_client._state import generators, optimizers
from bridge_client._state.architecture import saved_tensors
from bridge_client._state.attributes import put_tensor
from bridge_client._state.best_effort import BestEffort
from bridge_client._state.pickling import loads
from bridge_client.loops.resumable import trees
from bridge_client.loops.resumable.parts import Parts
from bridge_client.loops.resumable.script import Script
from bridge_client.loops.resumable.use import Use

PART = "the state that an epoch began with"
TOO_LARGE = "code that ran again before the saved place uses the model, and had later weights"
_MAX_WEIGHTS_BYTES = 1 << 30
# Beyond these, as where epochs take milliseconds, a mark has only what is cheap.
_FREE_SECONDS, _SHARE_OF_TIME = 1.0, 0.05


@dataclasses.dataclass
class Mark:
    """Checkpoints name this class."""

    cheap: bytes
    # What the script holds.
    rest: tuple[Any, ...] | None = None
    # Only where the code after it has used the model: its tensors, and maybe the optimizers'. Empty if too large.
    weights: dict[str, Any] | None = None


class Marks:
    def __init__(self, parts: Parts, script: Script, best_effort: BestEffort) -> None:
        self.use = Use(parts)
        self._parts, self._script, self._best_effort = parts, script, best_effort
        self._began, self._spent = time.monotonic(), 0.0
        self._latest: Mark | None = None

    def take(self, most: int, at_any_cost: bool = False) -> Mark | None:
        """The script's code runs next. With up to `most` bytes of each variable."""
        began, parts, script = time.thread_time(), self._parts, self._script

        def take() -> Mark:
            random, numbers = generators.take(given=parts.generators), script.variables and script.variables.numbers()
            mark = Mark(pickle.dumps((random, parts.rates(), parts.small_states(), numbers)))
            if at_any_cost or self._spent <= _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._began):
                mark.rest = script.take(most)
            # A `state_dict` may draw.
            generators.put(random, given=parts.generators)
            return mark

        self._latest = self._best_effort.run(PART, take)
        self.use.begin()
        self._spent += time.thread_time() - began
        return self._latest

    def loop_begins(self) -> None:
        """The code since the latest mark is on the way to any save in this loop."""
        mark, self._latest = self._latest, None
        self.use.end()
        if mark is not None and self.use.of_the_model:
            mark.weights = self._best_effort.run(PART, self._weights)

    def put(self, mark: Mark | None, running: str | None, variables: dict[str, Any] | None) -> list[str]:
        """Returns what is approximate. `running` names the loader of the saved place; `variables` are the save's."""
        parts, script, self._latest = self._parts, self._script, None

        def put(mark: Mark) -> list[str]:
            random, rates, states, numbers = loads(mark.cheap)
            self._put_weights(mark.weights or {})
            parts.put_rates(rates)
            for name in states.keys() & parts.others.keys():
                parts.others[name].load_state_dict(loads(states[name]))
            if mark.rest is not None:
                script.put(mark.rest, running)
            elif script.variables is not None and variables is not None:
                script.variables.put_numbers(numbers, variables)
            generators.put(random, given=parts.generators)
            return [TOO_LARGE] * (mark.weights == {})

        return (mark and self._best_effort.run(PART, lambda: put(mark))) or []

    def _weights(self) -> dict[str, Any]:
        parts = self._parts
        if parts.is_sharded:
            return {}
        made = {
            name: one for name, one in parts.heavy().items() if name in parts.optimizers and self.use.of_an_optimizer
        }
        found = {"": saved_tensors(parts.model), **{name: one.state_dict() for name, one in made.items()}}
        fits = sum(one.nbytes for one in trees.tensors(found).values()) <= _MAX_WEIGHTS_BYTES
        return trees.mapped(found, lambda _, one: one.detach().to("cpu", copy=True)) if fits else {}

    def _put_weights(self, weights: dict[str, Any]) -> None:
        present, made = saved_tensors(self._parts.model), self._parts.optimizers
        for name, tensor in weights.get("", {}).items():
            if name in present and present[name].shape == tensor.shape:
                put_tensor(present[name], tensor)
        for name in weights.keys() & made.keys():
            # That code may add a group.
            with optimizers.with_the_same_groups([made[name]]), contextlib.suppress(ValueError):
                made[name].load_state_dict(copy.deepcopy(weights[name]))
