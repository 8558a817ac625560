"""Follows the script's loops to their safe points: wherever one of them is asked for its next round after a step."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, Callable

import torch

from bridge_client import _patches
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.work import Work
from bridge_client._ranks.group import Group
from bridge_client._state import order
from bridge_client.loops.resumable import liveness
from bridge_client.loops.resumable.adapter import LoopAdapter
from bridge_client.loops.resumable.feeds import Feed
from bridge_client.loops.resumable.given import is_a
from bridge_client.loops.resumable.marks import SMALL_BYTES, Marks
from bridge_client.loops.resumable.place import BATCHES, EPOCHS, KEPT_ENDS, STEPS, Loop
from bridge_client.loops.resumable.way_back import WayBack

_END = object()
_ESTIMATE_EVERY = 64


class Rounds:
    """A loop begins when it is iterated. It has a length, for a progress bar, only where it is known."""

    def __init__(self, begin: Callable[[], Iterator[Any]], length: Callable[[], int]) -> None:
        self._begin, self._length = begin, length
        self._begun: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        # Not kept, so that Python closes it at a `break`.
        return self._begun or self._begin()

    def __next__(self) -> Any:
        self._begun = iter(self)
        return next(self._begun)

    def __len__(self) -> int:
        return self._length()


class Run:
    def __init__(self, given: Mapping[str, Any], stage: str, state: dict[Any, Any]) -> None:
        self._adapter = adapter = LoopAdapter(given, stage, state)
        self._fit, self._block = adapter.fit, adapter.block
        self._marks = Marks(adapter.passed, adapter.script, adapter.fit.best_effort)
        self._patches = contextlib.ExitStack()
        self._patches.callback(adapter.script.sources.close)
        # A cycle would keep the model alive.
        self._patches.callback(setattr, adapter, "goes_back", None)
        self._thread = threading.current_thread()
        # Until the script stands where it stood.
        self._way_back: WayBack | None = None
        # A finished loop, whose checkpoint is from the end of the block.
        self._result: WayBack | None = None
        self._is_handed_back = self._is_first_point = self._was_left_in_training = self._has_ended = False
        # The step of a checkpoint from the end of a loop; and that of the latest safe point.
        self._result_step: int | None = None
        self._step_at_the_point = 0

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
                self._finish()
        self._has_ended = True
        with self._patches:
            self._fit.close() if error is None else self._fit.abort(error)

    def epochs(self, rounds: range) -> Iterable[int]:
        return Rounds(functools.partial(self._range, EPOCHS, rounds), lambda: self._rounds_left(rounds))

    def steps(self, rounds: range) -> Iterable[int]:
        return Rounds(functools.partial(self._range, STEPS, rounds), lambda: self._rounds_left(rounds))

    def batches(self, loader: Any, start: int) -> Iterable[tuple[int, Any]]:
        if is_a(loader, "tqdm", "tqdm"):
            return self._behind_a_bar(loader, start)
        return Rounds(functools.partial(self._enumerate, loader, start), lambda: self._rounds_left(range(len(loader))))

    # The block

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
            self._way_back = WayBack(adapter, self._marks, resume)

    def _loops_begin(self) -> None:
        adapter, fit = self._adapter, self._fit
        adapter.loops_begin()
        self._patches.callback(adapter.steps.close)
        self._patches.enter_context(self._marks.watching())
        if fit.trace is not None:
            noting = functools.partialmethod(_backward, fit.trace.backward, torch.Tensor.backward)
            self._patches.enter_context(_patches.attribute("step's loss", torch.Tensor, "backward", noting))
        # The script may have set a handler of its own since.
        fit.listen()
        if self._way_back is not None:
            self._way_back.loops_begin()
        else:
            fit.training_begins(None)
            self._is_first_point = True

    def _finish(self) -> None:
        adapter, fit = self._adapter, self._fit
        if self._way_back is not None:
            self._way_back.fail()
        if not adapter.has_loops:
            return
        self._leave_within(self._block)
        self._settle()
        if self._is_handed_back and adapter.step == self._result_step:
            if self._result is not None:
                self._result.put_the_result()
        else:
            fit.training_ends()
            fit.finish(is_saved=adapter.step == self._result_step, weights=fit.state.weights())
        fit.model_is_final()

    @contextlib.contextmanager
    def _aborting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._has_ended = True
            with self._patches:
                self._fit.abort(error)
            raise

    # Any loop

    def _is_plain(self, kind: str) -> bool:
        """Whether a loop that begins now is within a step, or only evaluates. A resume does not enter such a one."""
        if threading.current_thread() is not self._thread or self._has_ended:
            raise BridgeError(
                f"run.{kind}() saves between two rounds of the loop, so only the `with` block's own thread may go "
                "through it, within that block; put any prefetching inside it: run.enumerate(prefetched(loader))"
            )
        *_, innermost = self._block.chain()
        only_evaluates = kind == BATCHES and bool(self._adapter.passed.optimizers) and not torch.is_grad_enabled()
        return only_evaluates or innermost.kind in (STEPS, BATCHES)

    def _saved(self) -> tuple[Loop | None, Loop | None]:
        """On the way back: how the loop that begins next had ended, or else how it stood."""
        if self._way_back is None:
            return None, None
        *_, (outer, then) = zip(self._block.chain(), self._way_back.block.chain())
        return (then.ended_as(outer.count), None) if outer.count < then.count else (None, then.inner)

    def _rounds_left(self, rounds: range) -> int:
        ended, stood = self._saved()
        return len(range(one.index, rounds.stop) if (one := ended or stood) else rounds)

    @contextlib.contextmanager
    def _loop(self, loop: Loop) -> Iterator[Loop | None]:
        """Gives how it stood at the save, if that was within it. One that had ended has `was_left` set."""
        adapter, fit = self._adapter, self._fit
        if not adapter.has_loops:
            self._loops_begin()
        self._settle()
        self._marks.loop_begins()
        (ended, stood), (*_, outer) = self._saved(), self._block.chain()
        outer.inner, loop.first_step = loop, adapter.step
        if (way_back := self._way_back) is not None:
            stood = self._goes_on(way_back, outer, loop, ended) if ended else stood
            if ended is not None and stood is None:
                loop.was_left = True
                yield None
                return self._pass_over(way_back, outer, loop, ended)
            if stood is None or stood.kind != loop.kind:
                way_back.fail()
            loop.first_step = stood.first_step
        try:
            yield stood
        except GeneratorExit:
            # Python drops the iterator of a loop that is left. Nothing may be raised or exchanged here.
            if outer.inner is loop and not self._has_ended:
                self._leave_within(outer, any(map(liveness.is_leaving_a_loop, adapter.script.frames.now())))
            raise
        if outer.inner is loop:
            self._leave_within(loop)
            self._end(outer, loop)
        if (
            outer is self._block
            and outer.count <= KEPT_ENDS
            and adapter.step not in (loop.first_step, self._result_step)
        ):
            self._settle()
            known = fit.known[:1]
            fit.may_end_here()
            self._result_step = adapter.step if fit.known[:1] != known else None
            fit.heartbeat.beat(Work.DONE)

    def _goes_on(self, way_back: WayBack, outer: Loop, loop: Loop, ended: Loop) -> Loop | None:
        """The last loop of a checkpoint from after it may since have got a higher limit."""
        resume, saved = way_back.resume, way_back.block
        if outer is not self._block or saved.inner is not None or outer.count + 1 < saved.count:
            return None
        if loop.kind != BATCHES and (loop.limit or 0) < ended.index:
            raise BridgeError(
                f"{resume.checkpoint.path} has trained for {ended.index} {ended.kind}, and the script now asks for "
                f"only {loop.limit}; undo that, or submit a new run"
            )
        has_more = self._fit.has_more_to_train(resume) and not self._adapter.is_at_limit(0, resume.facts)
        return dataclasses.replace(ended, mark=None) if has_more and not ended.was_left else None

    def _pass_over(self, way_back: WayBack, outer: Loop, loop: Loop, ended: Loop) -> None:
        adapter, resume = self._adapter, way_back.resume
        outer.inner_has_ended(ended)
        if outer is not self._block or way_back.block.inner is not None or outer.count < way_back.block.count:
            return way_back.pass_over(loop, ended)
        self._arrive(way_back)
        self._result_step, self._is_handed_back = adapter.step, resume.is_finished
        if "weights" in resume.facts:
            way_back.put(ended.mark)
            self._result = way_back
        if resume.is_finished and (lost := resume.reports.get("variables")):
            self._fit.group.say(f"warning: {lost[0]}")
        self._fit.verify(None)
        self._fit.heartbeat.beat(Work.DONE)

    def _arrive(self, way_back: WayBack, loop: Loop | None = None, feed: Feed | None = None) -> None:
        self._way_back = None
        way_back.arrive(loop, feed)
        self._is_first_point = loop is not None

    def _leave_within(self, outer: Loop, is_orderly: bool = True) -> None:
        """The script has left the loops that are open in this one. After an exception, the GPU may not answer."""
        if (loop := outer.inner) is not None:
            self._leave_within(loop, is_orderly)
            self._adapter.steps.has_ended(after_a_batch=False)
            loop.was_left = True
            self._was_left_in_training |= self._adapter.step > loop.first_step
            self._end(outer, loop, is_orderly)

    def _end(self, outer: Loop, loop: Loop, is_orderly: bool = True) -> None:
        adapter = self._adapter
        if adapter.feed is not None:
            adapter.script.sources.pass_ends(adapter.feed)
            adapter.feed = adapter.goes_back = None
        loop.round_begins(loop.index)
        # Only the code after a loop of the block's may need a large variable, such as the best weights.
        is_rare = outer is self._block and loop.kind != BATCHES
        loop.mark = self._marks.take(self._fit.state.room if is_rare else SMALL_BYTES) if is_orderly else None
        outer.inner_has_ended(loop)
        self._fit.heartbeat.beat(Work.DONE if is_rare and is_orderly else Work.BETWEEN_EPOCHS)

    def _settle(self) -> None:
        """On every rank. A loop that the script has left at a signal is not over, so nothing later may be saved."""
        was_left, self._was_left_in_training = self._was_left_in_training, False
        if was_left and self._fit.group.any(self._fit.script_has_heard):
            self._fit.group.say(
                "the script has left its loop after a signal, so the next attempt takes up the last save"
            )
            self._fit.leave(None)

    def _has_stepped(self, after_a_batch: bool) -> bool:
        if has_stepped := self._adapter.steps.has_ended(after_a_batch):
            self._fit.step_fetched()
            if not ((step := self._adapter.step) % _ESTIMATE_EVERY and step & (step - 1)):
                self._estimate_the_end()
        return has_stepped

    def _safe_point(self) -> None:
        self._is_first_point, self._step_at_the_point = False, self._adapter.step
        self._fit.safe_point()

    def _estimate_the_end(self) -> None:
        done = 0.0
        for loop in reversed(list(self._block.chain())[1:]):
            count = (loop.limit or 0) - loop.start
            done = (loop.index - loop.start + done) / count if count > 0 else 0
        if done:
            self._fit.will_end_at(loop.first_step + round((self._adapter.step - loop.first_step) / done))

    # Epochs and steps

    def _range(self, kind: str, rounds: range) -> Iterator[int]:
        if self._is_plain(kind):
            yield from rounds
            return
        adapter, fit = self._adapter, self._fit
        with self._loop(loop := Loop(kind, rounds.stop, rounds.start, rounds.start)) as stood:
            loop.index, loop.start, is_safe = (stood or loop).index, (stood or loop).start, False
            if stood is not None and (way_back := self._way_back) is not None:
                if stood.inner is None:
                    self._arrive(way_back, loop)
                    fit.verify()
                else:
                    way_back.require_the_round(loop)
                    fit.epoch_begins()
                    loop.mark = stood.mark
                    way_back.round_begins(loop.mark)
                    yield loop.index
                    is_safe = self._round_ends(loop, first_step=-1)
            adapter.script.pass_begins()
            while not loop.was_left and loop.index < rounds.stop:
                if is_safe or self._is_first_point:
                    self._safe_point()
                if kind == EPOCHS:
                    fit.epoch_begins()
                    loop.mark = self._marks.take()
                if kind == STEPS or is_safe:
                    fit.heartbeat.step_begins(adapter.step, Work.LOOP if kind == STEPS else Work.BETWEEN_EPOCHS)
                if fit.trace is not None and fit.trace.running and kind == STEPS:
                    fit.trace.batch(loop.index)
                step = adapter.step
                yield loop.index
                is_safe = self._round_ends(loop, step)

    def _round_ends(self, loop: Loop, first_step: int) -> bool:
        """Returns whether that is a safe point. One before a batch is better, so none follows a round with those."""
        if self._way_back is not None:
            self._way_back.fail()
        self._leave_within(loop)
        self._settle()
        had_loops = loop.count > 0
        loop.round_begins(loop.index + 1)
        return self._has_stepped(not had_loops) or self._step_at_the_point <= first_step < self._adapter.step

    # Batches

    def _behind_a_bar(self, bar: Any, start: int) -> Iterator[tuple[int, Any]]:
        """The bar goes around our loop, so that its loader can take the short cut."""
        rounds: Any = self.batches(bar.iterable, start)
        if (stood := self._saved()[1]) is not None and not bar.disable:
            bar.n = bar.last_print_n = bar.initial = stood.index
        with _patches.attribute("bar's batches", bar, "iterable", rounds):
            yield from bar

    def _enumerate(self, loader: Any, start: int) -> Generator[tuple[int, Any], None, None]:
        adapter, fit = self._adapter, self._fit
        if self._is_plain(BATCHES):
            for item in enumerate(loader, start):
                fit.heartbeat.beat(Work.EVALUATION)
                yield item
            return
        with self._loop(loop := Loop(BATCHES, _length(loader))) as stood:
            if loop.was_left:
                return
            # Nothing has been trained yet, or all of it is saved.
            if self._is_first_point:
                self._safe_point()
            feed = adapter.feed = adapter.script.sources.feed(loader)
            adapter.script.pass_begins()
            if stood is not None and (way_back := self._way_back) is not None:
                loop.index = stood.index
                self._arrive(way_back, loop, feed)
                self._safe_point()
            else:
                feed.pass_begins()
            tracked, ends_unchecked = feed.tracked, None
            checked = functools.partial(self._checked, feed)
            while True:
                fit.heartbeat.step_begins(adapter.step, Work.LOOP)
                # In a list, so that this frame does not keep the batch alive beside the script.
                fetched = [fit.fetch(checked) if fit.wants_the_batch else next(tracked, _END)]
                if fetched[0] is _END:
                    return
                fit.step_fetched()
                yield start + loop.index, fetched.pop()
                loop.index += 1
                if not self._has_stepped(after_a_batch=True):
                    continue
                if ends_unchecked is None:
                    ends_unchecked = self._ends_unchecked(loop, feed)
                if not (ends_unchecked and loop.index == loop.limit):
                    self._safe_point()

    def _checked(self, feed: Feed) -> Any:
        batch = next(feed.tracked, _END)
        # A collator's own kind of mapping holds more than the batch.
        self._fit.batch_fetched(None if batch is _END else dict(batch) if isinstance(batch, Mapping) else batch)
        return batch

    def _ends_unchecked(self, loop: Loop, feed: Feed) -> bool:
        """Whether to pass over the last safe point: no batch follows it, and only one could prove this order."""
        is_own = loop.limit is not None and bool(order.own_order(feed.inner))
        return is_own and self._fit.group.collect(loop.limit, lambda limits: len({*limits}) == 1)


def _backward(loss: Any, note: Callable[..., Any], backward: Callable[..., Any], *more: Any, **keywords: Any) -> Any:
    return note(backward, loss, *more, **keywords)


def _length(loader: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(loader)
    return None
