"""The iterators of the script's loops. A safe point is where one is asked for its next round after a step."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch

from bridge_client import _patches
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.work import Work
from bridge_client._state import digests, order
from bridge_client.loops.resumable import liveness
from bridge_client.loops.resumable.adapter import LoopAdapter
from bridge_client.loops.resumable.around import Around
from bridge_client.loops.resumable.feeds import Feed
from bridge_client.loops.resumable.given import is_a
from bridge_client.loops.resumable.nest import Nest
from bridge_client.loops.resumable.place import BATCHES, EPOCHS, STEPS, Loop

_END = object()
_ESTIMATE_EVERY = 64
# So many rounds in a row show a habit of the loop.
_STREAK = 8


class Lazy:
    """A loop begins when it is iterated. Its length is for a progress bar."""

    def __init__(self, begin: Callable[[bool], Iterator[Any]], length: Callable[[], int]) -> None:
        self._begin, self._length = begin, length
        self._begun: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        # Not kept, so that Python closes it at a `break`.
        return self._begun or self._begin(liveness.is_entering_a_loop(sys._getframe(1)))

    def __next__(self) -> Any:
        self._begun = iter(self)
        return next(self._begun)

    def __len__(self) -> int:
        return self._length()


class LazyRange(Lazy):
    """Any other question is for the whole range."""

    whole: range

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("whole"), name)

    def __getitem__(self, at: Any) -> Any:
        return self.whole[at]

    def __contains__(self, number: object) -> bool:
        return number in self.whole

    def __reversed__(self) -> Iterator[int]:
        raise BridgeError("a loop that runs backwards cannot be resumed; count upwards, and work the number out")


class Rounds:
    def __init__(self, adapter: LoopAdapter, nest: Nest) -> None:
        self._adapter, self._fit, self._nest = adapter, adapter.fit, nest
        self._thread = threading.current_thread()
        self._around = Around(adapter.script.frames)
        self._step_at_the_point = 0
        self._joinable: list[Any] | None = None
        # Of the latest epochs, how many in a row had no loop of ours in them.
        self._bare_epochs = 0

    def numbers(self, kind: str, rounds: range) -> Iterable[int]:
        made = LazyRange(functools.partial(self._range, kind, rounds), lambda: self._left(rounds))
        made.whole = rounds
        return made

    def batches(self, loader: Any, start: int) -> Iterable[tuple[int, Any]]:
        if is_a(loader, "tqdm", "tqdm"):
            return self._behind_a_bar(loader, start)
        return Lazy(functools.partial(self._enumerate, loader, start), lambda: self._left(range(len(loader))))

    # Any loop

    def _is_plain(self, kind: str) -> bool:
        """Whether a loop that begins now is within a step, or only evaluates. A resume does not enter such a one."""
        if threading.current_thread() is not self._thread or self._nest.has_ended:
            raise BridgeError(
                f"run.{kind}() saves between two rounds of the loop, so only the `with` block's own thread may go "
                "through it, within that block; put any prefetching inside it: run.enumerate(prefetched(loader))"
            )
        *_, innermost = self._adapter.block.chain()
        only_evaluates = kind == BATCHES and bool(self._adapter.passed.optimizers) and not torch.is_grad_enabled()
        return (
            only_evaluates
            or innermost.kind in (STEPS, BATCHES)
            or (innermost.kind == EPOCHS and not innermost.is_marked)
        )

    def _plain(self, rounds: Iterable[Any]) -> Iterator[Any]:
        """One that trains has the next epoch marked again."""
        for one in rounds:
            self._fit.heartbeat.beat(Work.EVALUATION)
            yield one
            self._bare_epochs = -1 if self._adapter.steps.is_pending else self._bare_epochs

    def _look_around(self, loop: Loop, is_direct: bool) -> None:
        if name := self._around.counter(is_direct):
            loop.doubt = f"the {name}() around run.{loop.kind}() begins to count anew"
            self._adapter.script.warn(f"in a resume, {loop.doubt}; go by the number that run.{loop.kind}() gives")

    def _left(self, rounds: range) -> int:
        ended, stood = self._nest.saved()
        return len(range(one.index, rounds.stop) if (one := ended or stood) else rounds)

    def _has_stepped(self, after_a_batch: bool, loop: Loop) -> bool:
        """Or should have: where each round has a step, a rank that leaves one out must keep count with the others."""
        if has_stepped := self._adapter.steps.has_ended(after_a_batch):
            self._fit.step_fetched()
            # More often at first: at each power of two.
            if not ((step := self._adapter.step) % _ESTIMATE_EVERY and step & (step - 1)):
                self._estimate_the_end()
        if 0 <= loop.streak < _STREAK:
            loop.streak = loop.streak + 1 if has_stepped else -1
        return has_stepped or (loop.streak == _STREAK and not self._adapter.is_sharded())

    def _safe_point(self) -> None:
        self._nest.is_at_the_start, self._step_at_the_point = False, self._adapter.step
        self._fit.safe_point()

    def _estimate_the_end(self) -> None:
        done = 0.0
        for loop in reversed(list(self._adapter.block.chain())[1:]):
            count = (loop.limit or 0) - loop.start
            done = (loop.index - loop.start + done) / count if count > 0 else 0
        if done:
            self._fit.will_end_at(loop.first_step + round((self._adapter.step - loop.first_step) / done))

    # Epochs and steps

    def _range(self, kind: str, rounds: range, is_direct: bool) -> Iterator[int]:
        if self._is_plain(kind):
            yield from self._plain(rounds)
            return
        adapter, fit, nest, is_safe = self._adapter, self._fit, self._nest, False
        with nest.inside(loop := Loop(kind, rounds.stop, rounds.start, rounds.start)) as stood:
            self._look_around(loop, is_direct)
            if stood is not None and (way_back := nest.way_back) is not None:
                if stood.inner is None:
                    nest.arrive(way_back, loop)
                    fit.verify()
                else:
                    loop.mark = stood.mark
                    way_back.round_begins(loop)
                    yield loop.index
                    is_safe = self._round_ends(loop, first_step=-1)
            adapter.script.pass_begins()
            while not loop.was_left and loop.index < rounds.stop:
                if is_safe or nest.is_at_the_start:
                    self._safe_point()
                # A mark serves a resume into the epoch, and would cost more than a short one.
                loop.is_marked = kind == EPOCHS and self._bare_epochs < _STREAK
                if loop.is_marked:
                    fit.epoch_begins()
                    loop.mark = nest.marks.take(fit.state.room)
                if kind == STEPS or is_safe:
                    fit.heartbeat.step_begins(adapter.step, Work.LOOP if kind == STEPS else Work.BETWEEN_EPOCHS)
                if fit.trace is not None and fit.trace.running and kind == STEPS:
                    fit.trace.batch(loop.index)
                step = adapter.step
                yield loop.index
                is_safe = self._round_ends(loop, step)
            self._bare_epochs = 0

    def _round_ends(self, loop: Loop, first_step: int) -> bool:
        """Returns whether that is a safe point. One before a batch is better, so none follows a round with those."""
        if self._nest.way_back is not None:
            self._nest.way_back.fail()
        self._nest.leave_within(loop)
        had_loops = loop.count > 0
        self._nest.marks.use.end()
        if loop.kind == EPOCHS:
            self._bare_epochs = 0 if had_loops else self._bare_epochs + 1
        loop.round_begins(loop.index + 1)
        return self._has_stepped(not had_loops, loop) or self._step_at_the_point <= first_step < self._adapter.step

    # Batches

    def _behind_a_bar(self, bar: Any, start: int) -> Iterator[tuple[int, Any]]:
        """The bar goes around our loop, so that its loader can take the short cut."""
        rounds: Any = self.batches(bar.iterable, start)
        if (stood := self._nest.saved()[1]) is not None and not bar.disable:
            bar.n = bar.last_print_n = bar.initial = stood.index
        with _patches.attribute("bar's batches", bar, "iterable", rounds):
            yield from bar

    def _enumerate(self, loader: Any, start: int, is_direct: bool) -> Iterator[tuple[int, Any]]:
        adapter, fit, nest = self._adapter, self._fit, self._nest
        if self._is_plain(BATCHES):
            yield from self._plain(enumerate(loader, start))
            return
        with nest.inside(loop := Loop(BATCHES, _length(loader))) as stood:
            if loop.was_left:
                return
            self._look_around(loop, is_direct)
            if nest.is_at_the_start:
                self._safe_point()
            feed = adapter.feed = adapter.script.sources.feed(loader)
            adapter.script.pass_begins()
            if stood is not None and (way_back := nest.way_back) is not None:
                nest.arrive(way_back, loop, feed)
                self._safe_point()
            else:
                feed.pass_begins()
            tracked, checked, ends_unchecked = feed.tracked, functools.partial(self._checked, feed), None
            # Under `Join`, the ranks have different numbers of batches, and meet only between epochs.
            joinable = self._joinable = adapter.ddp_modules() if self._joinable is None else self._joinable
            while True:
                fit.heartbeat.step_begins(adapter.step, Work.LOOP)
                # In a list, so that this frame does not keep the batch alive beside the script.
                fetched = [fit.fetch(checked) if fit.wants_the_batch else next(tracked, _END)]
                if fetched[0] is _END:
                    return
                fit.step_fetched()
                yield start + loop.index, fetched.pop()
                loop.index += 1
                if not self._has_stepped(True, loop) or any(one._join_config.enable for one in joinable):
                    continue
                if ends_unchecked is None:
                    ends_unchecked = self._ends_unchecked(loop, feed)
                if not (ends_unchecked and loop.index == loop.limit):
                    self._safe_point()

    def _checked(self, feed: Feed) -> Any:
        batch = next(feed.tracked, _END)
        self._fit.batch_fetched(None if batch is _END else digests.only_the_batch(batch))
        return batch

    def _ends_unchecked(self, loop: Loop, feed: Feed) -> bool:
        """Whether to pass over the last safe point: no batch follows it, and only one could prove this order."""
        is_own = loop.limit is not None and bool(order.own_order(feed.inner))
        return is_own and self._fit.group.collect(loop.limit, lambda limits: len({*limits}) == 1)


def _length(loader: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(loader)
    return None
