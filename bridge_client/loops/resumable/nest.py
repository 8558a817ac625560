"""Follows the script into and out of its loops; and in a resume, back to the one that it was in."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Callable

import torch

from bridge_client import _patches
from bridge_client._protocol.work import Work
from bridge_client._session.resume import Resume
from bridge_client.loops.resumable import liveness
from bridge_client.loops.resumable.adapter import VARIABLES, LoopAdapter
from bridge_client.loops.resumable.feeds import Feed
from bridge_client.loops.resumable.marks import Marks
from bridge_client.loops.resumable.place import BATCHES, KEPT_ENDS, Loop
from bridge_client.loops.resumable.way_back import WEIGHTS_AT_THE_END, WayBack


class Nest:
    """`patches` is closed as the block ends."""

    def __init__(self, adapter: LoopAdapter, patches: contextlib.ExitStack) -> None:
        self.marks = Marks(adapter.passed, adapter.script, adapter.fit.best_effort)
        # Until the script stands where it stood.
        self.way_back: WayBack | None = None
        # Nothing has been trained since the start, or since the checkpoint.
        self.is_at_the_start = self.has_ended = False
        self._adapter, self._fit, self._block, self._patches = adapter, adapter.fit, adapter.block, patches
        # That of a finished loop.
        self._handed_back: WayBack | None = None
        # The step of a checkpoint from the end of a loop.
        self._result_step: int | None = None
        patches.callback(self._close)

    def resumes(self, resume: Resume) -> None:
        self.way_back = WayBack(self._adapter, self.marks, resume)

    def saved(self) -> tuple[Loop | None, Loop | None]:
        """On the way back: how the loop that begins next had ended, or else how it stood."""
        if self.way_back is None:
            return None, None
        *_, (outer, then) = zip(self._block.chain(), self.way_back.block.chain())
        return (then.ended_as(outer.count), None) if outer.count < then.count else (None, then.inner)

    @contextlib.contextmanager
    def inside(self, loop: Loop) -> Iterator[Loop | None]:
        """Gives how it stood at the save, if that was within it. One that had ended gets `was_left`."""
        adapter = self._adapter
        if not adapter.has_loops:
            self._loops_begin()
        self.marks.loop_begins()
        (ended, stood), (*_, outer) = self.saved(), self._block.chain()
        outer.inner, loop.first_step = loop, adapter.step
        if (way_back := self.way_back) is not None:
            is_the_last = outer is self._block and way_back.block.inner is None
            is_the_last &= outer.count + 1 == way_back.block.count
            if ended is not None and not (is_the_last and way_back.goes_on(loop, ended)):
                loop.was_left = True
                yield None
                outer.inner_has_ended(ended)
                return self._arrive_at_the_end(way_back, ended) if is_the_last else way_back.pass_over(loop, ended)
            stood = dataclasses.replace(ended, mark=None) if ended else stood
            if stood is None or stood.kind != loop.kind:
                way_back.fail()
            loop.start, loop.index, loop.first_step = stood.start, stood.index, stood.first_step
        try:
            yield stood
        except GeneratorExit:
            # Python drops the iterator of a loop that is left. Nothing may be raised or exchanged here.
            if outer.inner is loop and not self.has_ended:
                self.leave_within(outer, any(map(liveness.is_leaving_a_loop, adapter.script.frames.now())))
            raise
        if outer.inner is loop:
            self.leave_within(loop)
            self._end(outer, loop)
        if outer is self._block and outer.count <= KEPT_ENDS:
            self._save_the_result(loop)

    def arrive(self, way_back: WayBack, loop: Loop | None = None, feed: Feed | None = None) -> None:
        self.way_back = None
        way_back.arrive(loop, feed)
        self.is_at_the_start = loop is not None

    def leave_within(self, outer: Loop, is_orderly: bool = True) -> None:
        """The script has left the loops that are open in this one. After an exception, the GPU may not answer."""
        adapter = self._adapter
        if (loop := outer.inner) is not None:
            self.leave_within(loop, is_orderly)
            adapter.steps.has_ended(after_a_batch=False)
            loop.was_left = True
            adapter.has_left_at_a_signal |= self._fit.script_has_heard
            self._end(outer, loop, is_orderly)

    def finish(self) -> None:
        """The block has come to its end."""
        adapter, fit = self._adapter, self._fit
        if self.way_back is not None:
            self.way_back.fail()
        if not adapter.has_loops:
            return
        self.leave_within(self._block)
        is_saved = adapter.step == self._result_step
        if is_saved and self._handed_back is not None:
            self._handed_back.put_the_result()
        else:
            fit.training_ends()
            fit.finish(is_saved, **{WEIGHTS_AT_THE_END: fit.state.weights()})
        fit.model_is_final()

    def _loops_begin(self) -> None:
        adapter, fit = self._adapter, self._fit
        adapter.loops_begin()
        self._patches.callback(adapter.steps.close)
        self._patches.enter_context(self.marks.use.watching())
        if fit.trace is not None:
            noting = functools.partialmethod(_backward, fit.trace.backward, torch.Tensor.backward)
            self._patches.enter_context(_patches.attribute("step's loss", torch.Tensor, "backward", noting))
        # The script may have set a handler of its own since.
        fit.listen()
        if self.way_back is not None:
            self.way_back.loops_begin()
        else:
            fit.training_begins(None)
            self.is_at_the_start = True

    def _arrive_at_the_end(self, way_back: WayBack, ended: Loop) -> None:
        resume = way_back.resume
        self.arrive(way_back)
        self._result_step, self._handed_back = self._adapter.step, way_back if resume.is_finished else None
        if WEIGHTS_AT_THE_END in resume.facts:
            way_back.put(ended.mark)
        if resume.is_finished and (lost := resume.reports.get(VARIABLES)):
            self._fit.group.say(f"warning: {lost[0]}")
        self._fit.verify(None)
        self._fit.heartbeat.beat(Work.DONE)

    def _end(self, outer: Loop, loop: Loop, is_orderly: bool = True) -> None:
        adapter = self._adapter
        if adapter.feed is not None:
            adapter.script.sources.pass_ends(adapter.feed)
            adapter.feed = adapter.goes_back = None
        loop.round_begins(loop.index)
        is_rare = outer is self._block and loop.kind != BATCHES
        loop.mark = self.marks.take(self._fit.state.room, at_any_cost=is_rare) if is_orderly else None
        if outer is self._block and outer.count == KEPT_ENDS:
            adapter.script.warn(
                "a resume passes over each loop that has ended, and runs the code between them again; "
                "put run.epochs() around them, in place of a loop of your own"
            )
        outer.inner_has_ended(loop)
        self._fit.heartbeat.beat(Work.DONE if is_rare and is_orderly else Work.BETWEEN_EPOCHS)

    def _save_the_result(self, loop: Loop) -> None:
        adapter, fit = self._adapter, self._fit
        # A rank with a longer loader may have left it by `break`.
        is_in_step = loop.kind != BATCHES or fit.group.size == 1
        if is_in_step and adapter.step not in (loop.first_step, self._result_step):
            known = fit.known[:1]
            fit.may_end_here()
            self._result_step = adapter.step if fit.known[:1] != known else None
            fit.heartbeat.beat(Work.DONE)

    def _close(self) -> None:
        # A cycle would keep the model alive.
        self.has_ended, self._adapter.goes_back = True, None


def _backward(loss: Any, note: Callable[..., Any], backward: Callable[..., Any], *more: Any, **keywords: Any) -> Any:
    return note(backward, loss, *more, **keywords)
