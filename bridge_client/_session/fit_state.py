"""The parts that any fit has, whatever its framework; and capturing them with the adapter's own."""

from __future__ import annotations

import contextlib
import functools
import pickle
import time
from collections.abc import Iterator
from typing import Any, Callable

from bridge_client._ranks.group import Group
from bridge_client._session import rebuilding
from bridge_client._session.adapter import FitAdapter
from bridge_client._session.resume import STATE, Resume
from bridge_client._session.session import RANDOM_STATE
from bridge_client._state import buckets, code, digests, generators, optimizers, twins
from bridge_client._state.attribute_state import AttributeState
from bridge_client._state.best_effort import BestEffort, say_once
from bridge_client._state.parts import (
    ARCHITECTURE,
    ATTRIBUTES,
    BUCKETS,
    CODE,
    RANDOM,
    SETTINGS,
    TRAINABLE,
    TWINS,
    WEIGHTS,
    Part,
    RankState,
)

WEIGHTS_DIGEST = "a digest of the weights"
OTHER_WEIGHTS = "the trainer has not loaded all the weights as they were saved"
_ATTRIBUTES = "the plain attributes"
# Of one attribute, which may be a copy of the best weights.
_MAX_BYTES = 1 << 30
# Where rank 0 must hold those of all ranks: of all together, and what each may have all the same.
_GATHERED_BYTES, _LEAST_BYTES = 4 << 30, 16 << 20
# Beyond these, attributes are copied only for a save of ours.
_FREE_SECONDS, _SHARE_OF_TIME = 1.0, 0.05


class FitState:
    """For one rank. `say` prints on rank 0."""

    def __init__(self, adapter: FitAdapter, ranks: int, best_effort: BestEffort, say: Callable[[str], None]) -> None:
        self.attributes: AttributeState | None = None
        self.rebuilding = rebuilding.Rebuilding(adapter, best_effort)
        # None where the order of a sum cannot matter.
        self.buckets: buckets.Buckets | None = None
        self._until_wrapped = contextlib.ExitStack()
        # The fit's own, for each capture.
        self.facts: Callable[[], dict[str, Any]] = dict
        self._adapter, self._ranks, self._best_effort, self._say = adapter, ranks, best_effort, say
        self._settings: optimizers.Settings | None = None
        # The processor's seconds that copying attributes has taken since then, and which attribute was the largest.
        self._began, self._spent, self._largest = time.monotonic(), 0.0, ""

    def expect(self, group: Group, resume: Resume) -> None:
        """On every rank, before the model is wrapped."""
        if self._ranks > 2 and self.attributes is None:
            self.close()
            names = (resume.saved(BUCKETS) or {}).get("names", [])
            if group.all(names):
                self._best_effort.run(
                    buckets.PART, lambda: self._until_wrapped.enter_context(buckets.made_in_order(names))
                )

    def close(self) -> None:
        self._until_wrapped.close()

    @property
    def room(self) -> int:
        """For one attribute, or for the running metrics."""
        share = _MAX_BYTES if self._adapter.saves_a_folder() else _GATHERED_BYTES // self._ranks
        return max(min(share, _MAX_BYTES), _LEAST_BYTES)

    def optimizers_made(self) -> None:
        self.rebuilding.optimizers_made()
        made = self._adapter.optimizers()
        self._settings = self._settings or self._best_effort.run(optimizers.PART, lambda: optimizers.Settings(*made))

    def watch(self) -> None:
        """What changes from now on is training's."""
        adapter = self._adapter

        def attributes() -> AttributeState:
            made, schedulers = adapter.optimizers()
            saved = [*made, *(getattr(one, "optimizer", None) for one in made), *schedulers]
            saved += [adapter.wrapped_model, *adapter.saved_objects()]
            # Not the bound method, which would hold the adapter.
            return AttributeState(adapter.model, lambda: adapter.owners(), saved, self.room, adapter.is_sharded())

        self.attributes = self._best_effort.run(_ATTRIBUTES, attributes)
        self.rebuilding.hooks_begin()
        self.close()
        if self._ranks > 2:
            made = self._best_effort.run(buckets.PART, lambda: buckets.Buckets(adapter.wrapped_model))
            self.buckets = made if made and made.are_used else None
        # Now, while the files are still those that were imported.
        self._best_effort.run(code.PART, code.sources)

    def parts(self, final: bool) -> dict[str, Part]:
        """In the order of their restoring. The random state comes last, since restoring others may draw."""
        adapter, attributes, settings = self._adapter, self.attributes, self._settings
        parts = {CODE: Part(code.PART, code.sources, lambda saved: code.notice_edits(saved, self._say))}
        if self.rebuilding.is_active:
            parts[ARCHITECTURE] = Part(rebuilding.PART, functools.partial(self.rebuilding.capture, final))
            holders = adapter.model, adapter.saved_objects()
            parts[TWINS] = Part(twins.PART, lambda: twins.take(*holders), functools.partial(twins.put, *holders))
        if attributes is not None:
            layers = attributes.layers
            parts[TRAINABLE] = Part("the choice of frozen layers", layers.trainable_changes, layers.put_trainable)
            take, put = (functools.partial(one, attributes, final) for one in (self._take, self._put))
            parts[ATTRIBUTES] = Part(_ATTRIBUTES, take, put)
        if (order := self.buckets) is not None:
            parts[BUCKETS] = Part(buckets.PART, lambda: order.capture(adapter.step), order.restore)
        parts.update(adapter.parts(final))
        parts.setdefault(WEIGHTS, Part(WEIGHTS_DIGEST, self.weights, None if final else self._check_weights))
        if settings is not None:
            parts[SETTINGS] = Part(
                optimizers.PART,
                settings.stored,
                None if final else lambda saved: settings.apply_changes(saved, *adapter.optimizers()),
            )
        loader = adapter.loader
        parts[RANDOM] = Part(RANDOM_STATE, lambda: generators.take(loader()), lambda one: generators.put(one, loader()))
        return parts

    def capture(self, final: bool = False, **facts: Any) -> bytes | None:
        """This rank's state, packed. What cannot be captured is left out, with the reason."""
        adapter, run = self._adapter, self._best_effort.run

        def pickled(part: Part) -> bytes | None:
            return None if (value := part.capture()) is None else pickle.dumps(value)

        def pack() -> bytes:
            parts = {name: run(one.label, lambda: pickled(one)) for name, one in self.parts(final).items()}  # noqa: B023
            end = {"limits": adapter.limits(), "stopped_early": adapter.stops_early()}
            end.update(converged=adapter.has_converged(), continued=adapter.continues_by_itself())
            kept = {name: one for name, one in parts.items() if one is not None}
            lost = list(self._best_effort.lost.values())
            return RankState(self._ranks, kept, lost, {**end, **self.facts(), **adapter.facts(), **facts}).packed()

        return run(STATE, pack)

    def training_begins(self, resume: Resume | None) -> None:
        wrapped = self._adapter.wrapped_model
        if self.buckets is not None:
            self.buckets.first_step = self._adapter.step
        if resume is not None:
            is_unknown = self.buckets is not None and not resume.has(BUCKETS)
            resume.report("gradients", *[buckets.OTHER_ORDER] * is_unknown)
            resume.report("gradients", *self._best_effort.run(buckets.PART, lambda: buckets.hooks_state(wrapped)) or ())

    def hooks_have_run(self) -> None:
        if self.attributes is not None:
            self._best_effort.run(_ATTRIBUTES, self.attributes.hooks_have_run)

    def settle(self) -> None:
        """On every rank, where any may capture next."""
        if self.buckets is not None:
            self.buckets.settle(self._adapter.step)

    def is_undecided(self) -> bool:
        """Whether a save would be exact only after one more step."""
        return self.buckets is not None and self.buckets.are_undecided(self._adapter.step)

    def is_affordable(self) -> bool:
        """Whether a capture is worth its time just in case. A list that grows with each step makes it ever slower."""
        if self._spent <= _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._began):
            return True
        if self._best_effort.speaks:
            say_once(
                f"warning: copying the plain attributes, most of all {self._largest}, has taken {self._spent:.1f}s. So "
                "from now on a stop may wait for an evaluation to end, and not all of the script's own checkpoints can "
                "be resumed from; keep less there, such as numbers in place of tensors",
                topic="attributes",
            )
        return False

    def weights(self) -> list[str] | None:
        return self._best_effort.run(WEIGHTS_DIGEST, lambda: digests.of_weights(self._adapter.model))

    @contextlib.contextmanager
    def around_a_handler(self) -> Iterator[None]:
        of_attributes = self.attributes.around_a_handler() if self.attributes else contextlib.nullcontext()
        with self._adapter.going_on(), of_attributes:
            yield

    def _check_weights(self, saved: list[str]) -> list[str]:
        return [] if saved == self.weights() else [OTHER_WEIGHTS]

    def _take(self, attributes: AttributeState, final: bool) -> dict[str, Any]:
        began, kept = time.thread_time(), attributes.capture(final)
        self._spent, self._largest = self._spent + time.thread_time() - began, attributes.largest(kept)
        return kept

    def _put(self, attributes: AttributeState, is_finished: bool, saved: dict[str, Any]) -> list[str]:
        lost = ", ".join(attributes.restore(saved, goes_on=not is_finished))
        if lost and is_finished:
            self._say(f"warning: the fit had set {lost}, which is not restored: too large, or no plain data")
        return [f"{lost} could not be restored"] if lost else []
