"""One call of fit(), validate(), test() or predict(): its loop, group and store, and the patches that end with it."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any, Callable, NoReturn

from bridge_client._patches import nothing
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import Interrupted
from bridge_client._ranks.group import Group
from bridge_client._session import search
from bridge_client._session.connection import Connection
from bridge_client._storage.catalog import Catalog
from bridge_client.lightning import loggers
from bridge_client.lightning.internals import Internals


class Session:
    """Alone it serves an evaluation, which saves nothing: the next attempt runs it again."""

    def __init__(self, trainer: Any, stage: str | None, signal: str | int | None, store: Catalog) -> None:
        self.trainer = trainer
        self.internals = Internals(trainer)
        self.loop = Connection(stage, [signal, self.internals.requeue_signal()], has_workers=True)
        self.group = Group()
        self.store = store
        self.patches = contextlib.ExitStack()
        self.search = search.current()
        self.began = time.monotonic()
        # In a search, a short loop may be over before it has told the agent anything.
        self.silent = False
        self.has_begun = False
        # Of the evaluation under way, the batches that are still safe points.
        self.batches_left = 0.0
        self._marks: Callable[[], dict[str, Any]] | None = None
        self.loop.listen()

    def begin(self, marks: Callable[[], dict[str, Any]] | None = None, may_resume: bool = False) -> None:
        """Called on every rank once they can talk to each other. Only a fit has `marks`."""
        self._marks, self.has_begun = marks, True
        # One rank may evaluate alone while the process group still exists.
        if self.loop.active and self.trainer.world_size > 1:
            self.group = Group.of_torch()
        self.silent = self.loop.active and self.group.size == 1 and self.search.allows_silence() and not may_resume
        if self.loop.active and not self.silent:
            self._open(self.group, begun=False)
        # Also without a stage: Lightning's own requeue would hand this model's weights to the next fit().
        self.wrap("install handlers", (lambda _: self.loop.listen()) if self.loop.active else nothing)
        self.wrap("choose checkpoint", self._pass_over_strays)

    def wrap(self, seam: str, wrapper: Callable[..., Any]) -> None:
        """Until the session ends."""
        self.patches.enter_context(self.internals.wrap(seam, wrapper))

    def stop_requested(self, group: Group) -> bool:
        if self.silent:
            short = time.monotonic() - self.began < search.SILENT_SECONDS
            if short and not (self.loop.signal_seen or self.search.stop_may_be_due()):
                return False
            self.speak_up(group)
        return self.loop.stop_requested(group)

    def speak_up(self, group: Group) -> None:
        if self.silent:
            self.silent = False
            self._open(group, begun=True)

    def evaluation_begins(self, group: Group, batches: Any) -> None:
        """Only the batches that every rank has are safe points: the others would be waiting for the metrics."""
        if self.loop.active:
            mine = sum(batches) if isinstance(batches, list) else batches
            self.batches_left = group.collect(mine, lambda all_: 0 if math.inf in all_ and all_[1:] else min(all_))

    def evaluation_batch(self, group: Group) -> None:
        if self.stops_at_this_batch(group):
            self.leave(group, step=None)

    def stops_at_this_batch(self, group: Group) -> bool:
        if self.batches_left <= 0:
            return False
        self.batches_left -= 1
        return self.stop_requested(group)

    def leave(self, group: Group, step: int | None) -> NoReturn:
        self.speak_up(group)
        self.loop.request(group, Checkpoint("", step), self.store.newest_path)
        loggers.finish(self.trainer)
        group.wait()
        # The patches stay until Lightning has told the callback of the exception.
        self.loop.close(group, done=False)
        raise Interrupted

    def close(self, group: Group) -> None:
        with self.patches:
            if self.loop.signal_seen:
                # The agent passes the warning on to the next loop.
                self.speak_up(group)
            self.loop.close(group)

    def abort(self, error: BaseException) -> None:
        with self.patches:
            self.loop.abort(error)

    def _open(self, group: Group, begun: bool) -> None:
        marks, loop = self._marks, self.loop
        fit = marks and group.on(0, lambda: {**marks(), "begun": begun})
        # An evaluation may come after the fit() of its stage, and takes nothing from it.
        if loop.open(group, fit, claims=marks is not None):
            if self.internals.is_sharded():
                # It would take one for a local path.
                self.store.refuse_urls(group, f"{type(self.trainer.strategy).__name__} cannot save to a URL")
            self.store.open(group, loop.stage, loop.offered)
        if not loop.unreachable:
            self.search.heard(loop.match, loop.began_too_late)

    def _pass_over_strays(
        self, resume_start: Callable[..., None], path: Any = None, *more: Any, **options: Any
    ) -> None:
        if self.internals.is_stray(path):
            self.group.say(
                f"warning: not loading {path}, which any job may have written; to use it, rename it and pass ckpt_path"
            )
            path = None
        resume_start(path, *more, **options)
