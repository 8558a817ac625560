"""What a `Fit` asks of a loop under `Resumable`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch

from bridge_client._protocol.fingerprints import LIMIT
from bridge_client._session.adapter import FitAdapter
from bridge_client._session.fit import Fit
from bridge_client._state import attribute_state, buffers, digests, generators, shards
from bridge_client._state.attribute_state import OF_ANY_MODULE, Owner
from bridge_client._state.attributes import Copies, is_the_users
from bridge_client._state.best_effort import PLACE, BestEffort
from bridge_client._state.loaders import Tracked
from bridge_client._state.optimizers import learning_rates
from bridge_client._state.parts import BUFFERS, LOADERS, WEIGHTS, Part, write_rank
from bridge_client.loops.resumable import storage, variables
from bridge_client.loops.resumable.feeds import Feed
from bridge_client.loops.resumable.fingerprint import LoopFingerprint
from bridge_client.loops.resumable.parts import Parts
from bridge_client.loops.resumable.place import BATCHES, BLOCK, Loop
from bridge_client.loops.resumable.script import Script
from bridge_client.loops.resumable.steps import Steps

# The names of its own parts, and of two states in the checkpoint's folder. They are stored.
LOOPS, STATE, VARIABLES, GENERATORS, OPTIMIZERS = "loops", "state", "variables", "generators", "optimizers"
GRADIENTS, EARLIER_WEIGHTS = "_gradients", "_earlier_weights"
# `run.state` may hold a copy of the best weights, and the script has asked for it to be kept.
_NO_LIMIT = 1 << 62
_OF_ANY_OPTIMIZER = frozenset({*vars(torch.optim.SGD([torch.zeros(1)], 0.1)), "step"})


class LoopAdapter(FitAdapter):
    # From the first loop on.
    steps: Steps

    def __init__(self, given: Mapping[str, Any], stage: str, state: dict[Any, Any]) -> None:
        self.passed = Parts(given)
        self.fit = Fit(self, stage)
        self.script = Script(self.passed, state, self.fit.best_effort)
        self.block = Loop(BLOCK)
        # That of the innermost loop, if it has one.
        self.feed: Feed | None = None
        # While a resume has yet to fetch its first batch: takes the loader to the saved place once more.
        self.goes_back: Callable[[bool], None] | None = None
        self.has_left_at_a_signal = False
        self._first_rates: list[float] = []

    def loops_begin(self) -> None:
        self.passed.gather()
        self.script.loops_begin()
        self.steps, self._first_rates = Steps(self.passed, self._name_the_stray), self._rates()
        self.fit.hooks_begin()
        self.fit.epoch_begins()

    @property
    def has_loops(self) -> bool:
        return hasattr(self, "steps")

    @property
    def step(self) -> int:
        return self.steps.count if self.has_loops else 0

    @property
    def model(self) -> Any:
        return self.passed.model

    @property
    def wrapped_model(self) -> Any:
        return self.passed.wrapped

    def fingerprint(self, stage: str, best_effort: BestEffort) -> LoopFingerprint:
        return LoopFingerprint(self.passed, self.script.sources.loaders(), stage, best_effort)

    # Its checkpoints

    def save(self, path: str, state: bytes | None, final: bool) -> None:
        def more() -> dict[str, Any]:
            # The code after a pass may look at the last step's gradients.
            gradients = self.steps.gradients(all_of_them=self.feed is not None and self.epoch_is_over())
            return {GRADIENTS: gradients, EARLIER_WEIGHTS: [one.weights for one in self.block.marks()]}

        try:
            storage.save(self.passed, path, self.fit.group, more)
            write_rank(path, self.fit.group.rank, state)
        finally:
            self.steps.forget()

    def note(self) -> str:
        only = self._only_loop()
        return LIMIT + (str(only.limit) if only and only.kind != BATCHES else "")

    def why_no_url(self) -> str:
        return "Resumable cannot save to a URL"

    def own_generators(self) -> Mapping[str, Any]:
        return self.passed.generators

    def is_sharded(self) -> bool:
        return self.passed.is_sharded

    def saves_a_folder(self) -> bool:
        return True

    # Its state

    def parts(self, final: bool) -> Mapping[str, Part]:
        script, given = self.script, self.passed.generators
        parts = {
            LOOPS: Part("the place among the loops", self.block.without_weights),
            LOADERS: Part(PLACE, self._loaders),
            STATE: Part("run.state", self._state, script.put_state),
            OPTIMIZERS: Part("the optimizers' state", self._optimizers, self._put_optimizers),
            # Fabric saves those of rank 0 alone.
            BUFFERS: buffers.part(self.model, None, self.passed.fabric is not None and self.fit.group.size > 1),
            GENERATORS: Part("the generators", lambda: generators.take(given=given), self._put_generators),
        }
        if (own := script.variables) is not None:
            parts[VARIABLES] = Part(variables.PART, functools.partial(self._variables, own), self._put_variables)
        if self.is_sharded():
            parts[WEIGHTS] = shards.part(self.model, self.optimizers()[0], final)
        return parts

    def facts(self) -> dict[str, Any]:
        strays = [f"{self._called(one)} was not passed to Resumable" for one in self.steps.strays]
        unfollowed = self.fit.best_effort.run(PLACE, lambda: self.script.unfollowed(self.feed)) or []
        return {
            "names": storage.names(self.passed),
            "stepped": shards.stepped(self.optimizers()[0]),
            "steps_were_heard": self.steps.were_heard,
            "doubts": [*strays, *unfollowed, *(one.doubt for one in self.block.chain() if one.doubt)],
            "syncs_buffers": [one.require_forward_param_sync for one in self.ddp_modules()],
        }

    def owners(self) -> Mapping[str, Owner]:
        passed = self.passed
        others = ((name, one) for name, one in passed.others.items() if is_the_users(one))
        return {
            **attribute_state.layers("the loop", self.model),
            **{name: Owner(one, _OF_ANY_OPTIMIZER) for name, one in passed.optimizers.items() if is_the_users(one)},
            **{name: Owner(one, OF_ANY_MODULE, saves_itself=True) for name, one in others},
        }

    def saved_objects(self) -> list[Any]:
        return [*self.passed.by_name().values(), self.script.state]

    def kept_by_the_framework(self) -> Mapping[str, Mapping[str, Any]]:
        passed = self.passed
        others = {name: one for name, one in passed.others.items() if one not in passed.schedulers}
        return {
            "run.state": {repr(key): one for key, one in self.script.state.items()},
            "the parts": passed.generators,
            **{name: {"state_dict()": one.state_dict()} for name, one in others.items()},
        }

    def optimizers(self) -> tuple[list[Any], list[Any]]:
        return list(self.passed.optimizers.values()), self.passed.schedulers

    def ddp_modules(self) -> list[Any]:
        return [
            one for one in self.wrapped_model.modules() if isinstance(one, torch.nn.parallel.DistributedDataParallel)
        ]

    # Its data

    def peek(self) -> Any:
        return digests.only_the_batch(next(self.feed.tracked, None)) if self.feed else None

    def loaders(self) -> list[Tracked]:
        return [self.feed.tracked] if self.feed else self.script.sources.tracked()

    def epoch_is_over(self) -> bool:
        *_, innermost = self.block.chain()
        return innermost.kind != BATCHES or innermost.index == innermost.limit

    def go_back(self, replays: bool) -> None:
        if self.goes_back is not None:
            self.goes_back(replays)

    # Its end

    @contextlib.contextmanager
    def going_on(self) -> Iterator[None]:
        with self.script.variables.undoing_flags() if self.script.variables else contextlib.nullcontext():
            yield

    def was_cut_short(self) -> bool:
        return self.fit.group.any(self.has_left_at_a_signal)

    def stops_early(self) -> bool:
        return (only := self._only_loop()) is not None and only.was_left

    def has_converged(self) -> bool:
        return False

    def limits(self) -> list[Any]:
        outermost = self.block.inner or (self.block.ended[-1] if self.block.ended else None)
        return [outermost.limit if outermost and outermost.kind != BATCHES else None]

    def is_at_limit(self, step: int, facts: Mapping[str, Any]) -> bool:
        (then,), (now,) = facts["limits"], self.limits()
        return then is None or now is None or now <= then or bool(facts["stopped_early"])

    def schedule_follows_limits(self) -> bool:
        """A script that sets its rates by hand may work them out from anything."""
        by_hand = not self.passed.schedulers and self._rates() != self._first_rates
        return by_hand or any(hasattr(one, "lr_lambdas") for one in self.passed.schedulers)

    def _only_loop(self) -> Loop | None:
        block = self.block
        return (block.inner or block.ended[-1]) if block.count + (block.inner is not None) == 1 else None

    def _rates(self) -> list[float]:
        return learning_rates(self.optimizers()[0])

    def _loaders(self) -> dict[str, Any]:
        sources, feed = self.script.sources, self.feed
        running = feed and {**feed.take(is_between_passes=False), "contents": sources.contents(feed)}
        return {"idle": sources.take(feed), "running": running, "name": sources.name_of(feed)}

    def _state(self) -> Copies:
        kept = self.script.take_state(_NO_LIMIT)
        for key in (key for key, one in kept.items() if one is None):
            self.script.warn(f"run.state[{key!r}] cannot be pickled, so a resume will lack it; keep plain data there")
        return kept

    def _variables(self, own: variables.Variables) -> dict[str, Any]:
        kept = own.take(self.fit.state.room)
        for name in (name for name, (_, fields) in kept["foreign"].items() if fields is None):
            self.script.warn(
                f"the loop changes the variable {name}, which a resume cannot restore; keep it in run.state"
            )
        return kept

    def _optimizers(self) -> dict[str, Any]:
        return {"rates": self.passed.rates(), "samples": storage.samples(self.passed)}

    def _put_optimizers(self, saved: dict[str, Any]) -> list[str]:
        self.passed.put_rates(saved["rates"])
        now = storage.samples(self.passed)
        differing = (name for name, one in saved["samples"].items() if now.get(name, one) != one)
        return [f"{name} has not taken all of its state back" for name in differing]

    def _put_generators(self, saved: generators.Snapshot) -> None:
        generators.put(saved, given=self.passed.generators)

    def _put_variables(self, saved: dict[str, Any]) -> list[str]:
        lost = ", ".join(self.script.variables.put(saved) if self.script.variables else ())
        return [f"the variable {lost} could not be restored"] if lost else []

    def _called(self, optimizer: Any) -> str:
        name = self.script.variables.name_of(optimizer) if self.script.variables else ""
        return (
            f"the optimizer {name} ({type(optimizer).__name__})"
            if name
            else f"an optimizer ({type(optimizer).__name__})"
        )

    def _name_the_stray(self, optimizer: Any) -> None:
        self.script.warn(
            f"{self._called(optimizer)} has stepped, and was not passed to Resumable; pass it, with what it trains, "
            "or a resume is approximate"
        )
