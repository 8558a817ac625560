"""A resume runs the script's code again on its way to the saved place: at the top of the epoch, and between loops.

A mark is what that code found the first time, so that it builds the same loader, takes the same branches, and writes
the same files. What it changes on the way is put right at the saved place.
"""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import time
from collections.abc import Iterator
from typing import Any, Callable

import torch

from bridge_client import _patches
from bridge_client._state import generators
from bridge_client._state.architecture import saved_tensors
from bridge_client._state.attributes import put_tensor
from bridge_client._state.best_effort import BestEffort
from bridge_client._state.pickling import loads
from bridge_client.loops.resumable.parts import Parts
from bridge_client.loops.resumable.script import Script

PART = "the state that an epoch began with"
TOO_LARGE = "code that ran again before the saved place evaluates or exports the model, and had later weights"
# Of one variable, where a mark is taken in each epoch.
SMALL_BYTES = 16 << 20
_MAX_WEIGHTS_BYTES = 1 << 30
# Beyond these, as where epochs take milliseconds, a mark has only the random state.
_FREE_SECONDS, _SHARE_OF_TIME = 1.0, 0.05


@dataclasses.dataclass
class Mark:
    random: bytes
    rest: bytes | None = None
    # Only where the code after it has used the model. Empty where they are too large.
    weights: dict[str, Any] | None = None


class Marks:
    def __init__(self, parts: Parts, script: Script, best_effort: BestEffort) -> None:
        self._parts, self._script, self._best_effort = parts, script, best_effort
        self._began, self._spent = time.monotonic(), 0.0
        self._latest: Mark | None = None
        self._model_was_used = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        module = torch.nn.Module
        train: Callable[..., Any] = module.train
        state_dict: Callable[..., Any] = module.state_dict

        def evaluates(layer: Any, mode: bool = True) -> Any:
            self._model_was_used |= not mode
            return train(layer, mode)

        def exports(*arguments: Any, **keywords: Any) -> Any:
            self._model_was_used = True
            return state_dict(*arguments, **keywords)

        with (
            _patches.attribute("model's use", module, "train", evaluates),
            _patches.attribute("model's use", module, "state_dict", exports),
        ):
            yield

    def take(self, most: int = SMALL_BYTES) -> Mark | None:
        """The script's code runs next. With up to `most` bytes of each variable."""
        began, parts = time.thread_time(), self._parts

        def take() -> Mark:
            mark = Mark(pickle.dumps(random := generators.take(given=parts.generators)))
            if most > SMALL_BYTES or self._spent <= _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._began):
                mark.rest = pickle.dumps((parts.rates(), parts.small_states(), self._script.take(most)))
                # A `state_dict` may draw.
                generators.put(random, given=parts.generators)
            return mark

        self._latest, self._model_was_used = self._best_effort.run(PART, take), False
        self._spent += time.thread_time() - began
        return self._latest

    def loop_begins(self) -> None:
        """The code since the latest mark is on the way to any save in this loop."""
        mark, self._latest = self._latest, None
        if mark is not None and self._model_was_used:
            tensors = saved_tensors(self._parts.model)
            fits = not self._parts.is_sharded and sum(one.nbytes for one in tensors.values()) <= _MAX_WEIGHTS_BYTES
            mark.weights = {name: one.detach().to("cpu", copy=True) for name, one in tensors.items()} if fits else {}

    def put(self, mark: Mark | None, running: str | None) -> list[str]:
        """Returns what is approximate. `running` names the loader of the saved place."""
        parts, self._latest = self._parts, None

        def put(mark: Mark) -> list[str]:
            present = saved_tensors(parts.model) if mark.weights else {}
            for name, tensor in (mark.weights or {}).items():
                if name in present and present[name].shape == tensor.shape:
                    put_tensor(present[name], tensor)
            if mark.rest is not None:
                rates, states, script = loads(mark.rest)
                parts.put_rates(rates)
                for name in states.keys() & parts.others.keys():
                    parts.others[name].load_state_dict(loads(states[name]))
                self._script.put(script, running)
            generators.put(loads(mark.random), given=parts.generators)
            return [TOO_LARGE] * (mark.weights == {})

        return (mark and self._best_effort.run(PART, lambda: put(mark))) or []
