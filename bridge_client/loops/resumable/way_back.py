"""Takes a script back to where its checkpoint was made.

It runs from its top. The loops that had ended are passed over, and the open ones begin at the round that they were in.
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.fingerprints import OTHER_DATA
from bridge_client._protocol.work import Work
from bridge_client._session.resume import RESIZED, Resume
from bridge_client._state import buckets, generators, order
from bridge_client._state.best_effort import PLACE
from bridge_client._state.parts import (
    ATTRIBUTES,
    BUCKETS,
    BUFFERS,
    LOADERS,
    RANDOM,
    TRAINABLE,
    WEIGHTS,
    RankState,
    read_rank,
)
from bridge_client._state.passes import estimated
from bridge_client.loops.resumable import storage
from bridge_client.loops.resumable.adapter import (
    EARLIER_WEIGHTS,
    GRADIENTS,
    LOOPS,
    OPTIMIZERS,
    STATE,
    VARIABLES,
    LoopAdapter,
)
from bridge_client.loops.resumable.feeds import Feed, Saved
from bridge_client.loops.resumable.marks import Mark, Marks
from bridge_client.loops.resumable.place import BATCHES, Loop

# Among the facts of a checkpoint that is from the end of the block.
WEIGHTS_AT_THE_END = "weights"
_SHARED = "a loader and the model draw from one global generator, so this epoch's order may differ"


class WayBack:
    """Made as the block is entered, where it gives the script its `run.state`."""

    def __init__(self, adapter: LoopAdapter, marks: Marks, resume: Resume) -> None:
        self.resume, self._folder = resume, resume.checkpoint.path
        self._adapter, self._fit, self._marks = adapter, adapter.fit, marks
        resume.read(self._read)
        if (block := resume.saved(LOOPS)) is None:
            self._refuse("it was not saved by Resumable, or lacks its place in the loops; submit a new run")
        self.block: Loop = block
        self._ranks_before = resume.state.ranks if resume.state else 0
        self._loaders = resume.saved(LOADERS) or {"idle": {}, "running": None, "name": None}
        self._errors: list[Exception | None] = [None, None]
        self._loaded = ""
        resume.report(LOOPS, *resume.facts["doubts"])
        self._put_for_now(STATE)

    def loops_begin(self) -> None:
        """The code on the way finds a trained model. Until now the script has run as it did the first time."""
        adapter, resume, passed = self._adapter, self.resume, self._adapter.passed
        then, now = {*resume.facts["names"]}, {*storage.names(passed)}
        resume.report(LOOPS, *(f"{name} is not in the checkpoint, and starts afresh" for name in sorted(now - then)))
        resume.report(LOOPS, *(f"{name} is no longer passed to Resumable" for name in sorted(then - now)))
        self._saved = storage.reader(passed, self._folder, self._fit.group, self._ranks_before)
        for mark, weights in zip(self.block.marks(), self._saved.read(EARLIER_WEIGHTS)):
            mark.weights = weights
        adapter.steps.count, adapter.steps.were_heard = resume.checkpoint.step or 0, resume.facts["steps_were_heard"]
        self._load()
        storage.load_light(passed.others, self._saved)
        self._put_for_now(ATTRIBUTES)

    def pass_over(self, loop: Loop, ended: Loop) -> None:
        """`ended` is how this loop had ended."""
        if (loop.kind, loop.limit) != (ended.kind, ended.limit) and loop.limit is not None:
            self.resume.report(LOOPS, f"a loop that had ended with a limit of {ended.limit} now has {loop.limit}")
        self.put(ended.mark)

    def goes_on(self, loop: Loop, ended: Loop) -> bool:
        """Whether the last loop of a checkpoint from after it has since got a higher limit."""
        self._require_rounds(loop, ended.index + ended.was_left)
        has_more = self._fit.has_more_to_train(self.resume) and not self._adapter.is_at_limit(0, self.resume.facts)
        return has_more and not ended.was_left

    def round_begins(self, loop: Loop) -> None:
        """The one that holds the saved place."""
        self._require_rounds(loop, loop.index + 1)
        self._fit.epoch_begins()
        if self._fit.state.rebuilding.put(self.resume, as_the_epoch_began=True) or any(self._errors):
            self._load()
        self.put(loop.mark)

    def put(self, mark: Mark | None) -> None:
        if mark is None or mark.rest is None:
            # The values of the save are the nearest that there are.
            self._put_for_now(VARIABLES)
        self.resume.report(LOOPS, *self._marks.put(mark, self._loaders["name"], self.resume.saved(VARIABLES)))

    def arrive(self, loop: Loop | None, feed: Feed | None) -> None:
        """At the saved place: in this `loop`, or after the last."""
        adapter, fit, resume = self._adapter, self._fit, self.resume
        self._put_parts(feed)
        for name in (TRAINABLE, ATTRIBUTES, STATE, VARIABLES, OPTIMIZERS, BUFFERS):
            resume.restore(name)
        if resume.has_other_ranks:
            # Each rank's shards, and so their samples, are others.
            resume.reports[OPTIMIZERS] = [RESIZED]
        resume.report(LOADERS)
        keeps_workers = feed is not None and feed.is_opaque
        if feed is not None and loop is not None and self._loaders["running"] is not None:
            self._go_to(loop, feed, self._loaders["running"])
        self._lose(lambda: adapter.script.sources.put(self._loaders["idle"], keeps_workers=keeps_workers))
        if feed is not None and self._loaders["running"] is not None:
            self._lose(lambda: feed.put_now(self._loaders["running"]))
        if resume.is_finished:
            return fit.hand_back(resume)
        if fit.state.buckets is not None and fit.group.all(resume.saved(BUCKETS)):
            make = functools.partial(buckets.make_again, adapter.wrapped_model, resume.saved(BUCKETS))
            fit.best_effort.run(buckets.PART, make)
        fit.training_begins(resume)
        # It holds this rank's tensors.
        del self._saved

    def put_the_result(self) -> None:
        """As the block ends. Where the checkpoint is from there, the code after the loop has now run once more."""
        if WEIGHTS_AT_THE_END not in self.resume.facts:
            return
        if self._fit.group.any(self._fit.state.weights() != self.resume.facts[WEIGHTS_AT_THE_END]):
            self._fit.group.say(
                "warning: the code after the loop changes the model each time that it runs, and has run again; the "
                "model is put back, but not what that code has written. Move it out of the `with` block"
            )
        if self._fit.group.any(storage.checksum(self._adapter.passed) != self._loaded):
            self._load()

    def fail(self) -> NoReturn:
        self._refuse(
            "the script has not come back to the loop of the save; have it begin the same loops in each attempt"
        )

    def _require_rounds(self, loop: Loop, count: int) -> None:
        if loop.kind != BATCHES and (loop.limit or 0) < count and count > loop.start:
            self._refuse(
                f"it has come to {count} {loop.kind}, and the script now asks for only {loop.limit}; "
                "undo that, or submit a new run"
            )

    def _refuse(self, why: str) -> NoReturn:
        raise BridgeError(f"{self._folder} cannot be resumed from: {why}")

    def _read(self) -> RankState | None:
        packed = read_rank(self._folder, self._fit.group.rank) or read_rank(self._folder, 0)
        return RankState.unpacked(packed) if packed else None

    def _put_for_now(self, name: str) -> None:
        """With no report, since it is restored again at the saved place."""
        parts = self._fit.state.parts(False) if self._adapter.has_loops else self._adapter.parts(False)
        if (part := parts.get(name)) and (restore := part.restore) and (saved := self.resume.saved(name)) is not None:
            self._fit.best_effort.run(part.label, lambda: restore(saved))

    def _load(self) -> None:
        passed = self._adapter.passed
        self._errors = storage.load_heavy(passed, self._folder, self._saved, self.resume.facts["stepped"])
        self._loaded = storage.checksum(passed)
        self._adapter.steps.forget()

    def _put_parts(self, feed: Feed | None) -> None:
        adapter, resume, rebuilding = self._adapter, self.resume, self._fit.state.rebuilding
        passed = adapter.passed
        has_changed = rebuilding.put(resume) or any(self._errors) or storage.checksum(passed) != self._loaded
        if self._fit.group.any(has_changed):
            self._load()
        rebuilding.require(resume, *self._errors)
        # The loader takes its own parts back to their place.
        inside = {id(part) for _, part in order.parts(feed.inner)} if feed else set()
        sources = {name: one for name, one in storage.light_sources(passed).items() if id(one) not in inside}
        storage.load_light({**passed.others, **sources}, self._saved)
        adapter.steps.put_gradients(self._saved.read(GRADIENTS))
        for ddp, syncs in zip(adapter.ddp_modules(), resume.facts["syncs_buffers"]):
            ddp.require_forward_param_sync = syncs
        if resume.has_other_ranks and passed.is_sharded:
            resume.report(WEIGHTS)

    def _go_to(self, loop: Loop, feed: Feed, saved: Saved) -> None:
        adapter, fit, resume = self._adapter, self._fit, self.resume
        before, now = (saved["batch_size"] or 1) * self._ranks_before, (feed.batch_size or 1) * fit.group.size
        if before != now or resume.has_other_ranks:
            resume.report(LOADERS, RESIZED)
            # About as many samples as before count as done.
            loop.index = min(loop.index * before // now, loop.limit or loop.index * before)
            saved = {**saved, "position": estimated(saved["position"], loop.index)}
        feed.tracked.dropped = lambda: fit.heartbeat.beat(Work.STARTING)
        replays_all = fit.replay.of_all_passes(resume, [saved["position"]])

        def go_there(replays: bool, replays_all: bool = False) -> list[str]:
            lost = feed.go_to(saved, False, replays, replays_all)
            shared = feed.tracked.drew_from & generators.differences(generators.take(), of_the_save)
            feed.put_now(saved)
            return [*lost, *[_SHARED] * bool(shared)]

        def go_back(replays: bool) -> None:
            given = generators.take(given=adapter.passed.generators)
            fit.best_effort.run(PLACE, lambda: go_there(replays))
            generators.put(given, given=adapter.passed.generators)

        of_the_save, adapter.goes_back = resume.saved(RANDOM) or {}, go_back
        replays = fit.replay.comes_first(feed.tracked)
        if (lost := fit.best_effort.run(PLACE, lambda: go_there(replays, replays_all))) is None:
            lost, loop.index = ["the loader begins this epoch again"], 0
            feed.pass_begins()
        has_other_data = fit.best_effort.run(PLACE, lambda: adapter.script.sources.contents(feed) != saved["contents"])
        resume.report(LOADERS, *lost, *[OTHER_DATA] * bool(has_other_data))

    def _lose(self, restore: Any) -> None:
        self.resume.report(LOADERS, *self._fit.best_effort.run(PLACE, restore) or ())
