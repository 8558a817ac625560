"""`Session`: one loop under the agent. Saving, recording, pruning and stopping happen here, and nowhere else.

All ranks make the same calls in the same order, but for `listen`, `abort` and those that only tell of progress.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable, NoReturn

from bridge_client._identity.fingerprint import Fingerprint
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError, Interrupted
from bridge_client._protocol.text import printable
from bridge_client._ranks.group import Group, RankFailed
from bridge_client._session import search
from bridge_client._session.adapter import Adapter
from bridge_client._session.background import Background
from bridge_client._session.connection import Connection
from bridge_client._startup import start
from bridge_client._state import divergence, generators
from bridge_client._state.best_effort import BestEffort
from bridge_client._storage import shares
from bridge_client._storage.catalog import Catalog, PathLike
from bridge_client._storage.folder import is_ours

# Gives this rank's packed state.
Capture = Callable[[], "bytes | None"]
RANDOM_STATE = "the random state"
_MAX_ERROR_CHARACTERS = 900
_SAVES_TOLD, _TELLING_SECONDS = 20, 1800
_PERIODIC_SAVE_FAILED = "a periodic save failed, and training goes on, but a stop would fail too"


class Session:
    """`signals` are warnings to hear besides the agent's. `has_workers` says that it may use a PyTorch loader."""

    def __init__(
        self,
        adapter: Adapter,
        stage: str | None = None,
        signals: Iterable[str | int | None] = (),
        catalog: Catalog | None = None,
        has_workers: bool = True,
    ) -> None:
        # Weakly, so that a script which deletes its trainer frees the model at once.
        self._adapter: Adapter = weakref.proxy(adapter)
        self._agent = Connection(stage, signals, has_workers)
        self._catalog = catalog or Catalog()
        self._background = Background()
        self._periodic_saves, self._told_at = 0, 0.0
        self._search = search.current()
        self._began, self._began_at = time.monotonic(), time.time()
        self._fingerprint: Fingerprint | None = None
        self._claims = False
        self._divergence = divergence.Divergence()
        # In a search, a short loop may be over before it has told the agent anything.
        self._is_silent = False
        # Of the evaluation under way, the batches that are still safe points.
        self._points_left = 0.0
        self.group = Group()
        self.heartbeat = self._agent.heartbeat
        self.best_effort = BestEffort()

    @property
    def stage(self) -> str:
        return self._agent.stage

    @property
    def is_active(self) -> bool:
        """False with no agent, once it is closed, and where it has stood aside."""
        return self._agent.active

    @property
    def is_open(self) -> bool:
        """Whether the agent knows of it."""
        return self._agent.is_open

    @property
    def is_stopping(self) -> bool:
        return self._agent.stopped_at is not None

    @property
    def script_has_heard(self) -> bool:
        """Whether a signal handler of the script's has run on this rank."""
        return self._agent.script_has_heard

    @property
    def known(self) -> list[Checkpoint]:
        """The stage's checkpoints, newest first."""
        self._await_the_background()
        return self._catalog.known

    @property
    def offered(self) -> Sequence[Checkpoint]:
        """All that the ledger had as the session began, also those that were then found damaged."""
        return [*self._agent.welcome.checkpoints, *self._agent.welcome.abandoned]

    # The beginning

    def listen(self) -> None:
        """From now on a warning signal is only noted. Repeated, it takes back one that other code has claimed."""
        self._agent.listen()

    def begin(
        self, group: Group, fingerprint: Fingerprint | None, may_be_silent: bool = False, claims: bool = False
    ) -> None:
        """Once the ranks have met. One without a fingerprint gets a stage only if it `claims` the one that it names."""
        self._claims = claims or fingerprint is not None
        self.group, self._fingerprint, self.best_effort.speaks = group, fingerprint, group.rank == 0
        self._is_silent = may_be_silent and self.is_active and group.size == 1 and self._search.allows_silence()
        if self.is_active and not self._is_silent:
            self._open(has_begun=False)

    def stand_aside(self) -> None:
        """The loop cannot be saved, so a warning leaves it the time that remains."""
        self._agent.stand_aside()

    def find(self, may_be_gone: bool = False) -> Checkpoint | None:
        """The newest good checkpoint, or None if there never was one. Raises if all are lost, unless they may be."""
        self._require_the_agent()
        self._await_the_background()
        found = self._catalog.newest_good(self.group, may_be_gone)
        self._agent.training_begins((found.step or 0) if found else 0)
        return found

    def weights_are_made(self) -> None:
        """What is not finite in them now is so by design."""
        made = self.best_effort.run(divergence.PART, lambda: divergence.Divergence(self._adapter.parameters()))
        self._divergence = made or self._divergence

    def keep_the_random_start(self) -> None:
        """A checkpoint is about to hold the random state, so what was drawn before the loop must be drawn again."""
        start.running().keep()

    def will_end_at(self, step: float | None) -> None:
        """For `bridge-agent status`."""
        self._agent.last_step = step

    def best_is(self, path: str | None) -> None:
        """For `bridge-agent history`: the script's own best checkpoint."""
        self._agent.best = path

    # Safe points

    def stop_is_due(self) -> bool:
        """Count a safe point, and say whether to stop at it. After `scancel` it interrupts: no save should start."""
        if self._is_silent:
            is_short = time.monotonic() - self._began < search.SILENT_SECONDS
            if is_short and not (self._agent.signal_seen or self._search.stop_may_be_due()):
                return False
            self._speak_up()
        if not self._agent.reached_stop():
            return False
        if not self.is_stopping:
            self._agent.stopped_at = time.monotonic()
            stop = self._agent.report(self.group, "SAVING")
            self.group.say(f"stopping: {stop.reason}")
            if stop.cancelled:
                self._background.close(may_finish=False)
                self._interrupt()
        return True

    def save_is_due(self) -> bool:
        """Count a point at which the loop could save and go on. It says yes once for each periodic save."""
        return self._agent.reached_save()

    def evaluation_begins(self, batches: float | None) -> None:
        """`batches` is this rank's number, or None where all ranks surely have the same.

        Only those that every rank has are safe points: the others would be waiting for the metrics.
        """

        def shared(all_: list[Any]) -> float:
            return 0 if all_[1:] and math.inf in all_ else min(math.inf if one is None else one for one in all_)

        self._points_left = self.group.collect(batches, shared) if self.is_active else 0

    def evaluation_batch(self) -> None:
        if self._points_left > 0:
            self._points_left -= 1
            if self.stop_is_due():
                self._stop_in_evaluation()

    @property
    def may_stop_in_evaluation(self) -> bool:
        return self._points_left > 0

    # Saves

    def save(self, capture: Capture = lambda: None, final: bool = False) -> Checkpoint:
        """Have the adapter write a checkpoint; verify, publish and record it, and prune older ones."""
        return self._save(capture, final, is_periodic=False, in_background=False)

    def save_and_go_on(self, capture: Capture = lambda: None, in_background: bool = True) -> Checkpoint | None:
        """A periodic save. The work in memory is worth more than the save, so a failure is only a warning.

        `in_background`, it returns once the state is copied, and the checkpoint has yet to come into being.
        """
        with self._only_warning(_PERIODIC_SAVE_FAILED):
            return self._save(capture, final=False, is_periodic=True, in_background=self.group.all(in_background))
        return None

    def saving(self) -> contextlib.AbstractContextManager[float]:
        """Around any save, also the framework's own. Gives the time. No two overlap, so they are recorded in order."""
        self._await_the_background()
        return self._agent.saving()

    def describe(self, path: PathLike, step: int | None, final: bool) -> Checkpoint:
        """One that the script has written in its own way."""
        with self.saving():
            return self._catalog.describe(self.group, path, step, final, self._agent.stopped_at)

    def record_theirs(self, path: str, seconds: float | None, final: bool = False, mark: str = "") -> bool:
        """Record what the framework has just saved, and say whether it was there. A `mark` is a text inside it."""
        with self.saving():
            checksum = mark or shares.fingerprint(self.group, path)
        if checksum:
            self.record(Checkpoint(path, self._adapter.step, final, checksum, self._adapter.note(), seconds))
        return bool(checksum)

    def record(self, checkpoint: Checkpoint, prunes: bool = False) -> None:
        self._will_record(checkpoint)
        self._record(self.group, self._ready(checkpoint), prunes)

    def rescue_the_sound_one(self) -> None:
        """The framework is about to save, and then to overwrite or delete its last checkpoint."""
        last = next(iter(self.known), None)
        if last and not (last.diverged or is_ours(last.path, self.stage)) and self._has_diverged():
            with self._only_warning(f"{last.path} has the last finite weights, and cannot be copied"), self.saving():
                self._record(self.group, self._catalog.copy(self.group, last))

    # The end

    def request_requeue(self, checkpoint: Checkpoint) -> bool:
        """Returns whether the agent accepted. `checkpoint` may have only a step."""
        self._speak_up()
        self._await_the_background()
        accepted, message = self._agent.request(self.group, self._ready(checkpoint))
        outcome = "requeue accepted" if accepted else f"no requeue: {message}"
        kept = checkpoint.path or self._catalog.newest_path
        self.group.say(f"{outcome}; the checkpoint is {kept}" if kept else f"{outcome}; there is no checkpoint yet")
        if accepted:
            self._agent.listen().catch_up()
        return accepted

    def leave(self, step: int | None) -> NoReturn:
        """Ask for another attempt, and end this one."""
        self.request_requeue(Checkpoint("", step))
        self._adapter.wind_down()
        self.group.wait()
        self._interrupt()

    def close(self) -> None:
        """The loop ran to its end."""
        self._await_the_background()
        self._background.close()
        if self._agent.signal_seen:
            # The agent passes the warning on to the next loop.
            self._speak_up()
        self._agent.close(self.group)

    def abort(self, error: BaseException) -> None:
        """Close on this rank alone. The others get an error when they next wait for it."""
        try:
            if self._background.is_busy and not isinstance(error, SystemExit):
                # Now, or the errors that it causes on other ranks would come first.
                self.report_failure(error)
            self._background.close(may_finish=not isinstance(error, KeyboardInterrupt))
        finally:
            self._agent.abort(error)

    def report_failure(self, error: BaseException) -> None:
        """Where the framework will not come to `abort`, the agent must still find the first error."""
        self._agent.report_end(error)

    def _open(self, has_begun: bool) -> None:
        agent, group, own = self._agent, self.group, self._fingerprint
        fingerprint = group.on(0, lambda: own.fields(group.size, has_begun)) if own else {}
        if agent.open(group, fingerprint, claims=self._claims):
            if why := self._adapter.why_no_url():
                self._catalog.refuse_urls(self.group, why)
            self._catalog.open(self.group, agent.stage, agent.welcome.checkpoints, agent.welcome.abandoned)
        if not agent.unreachable:
            self._search.heard(agent.welcome.match, agent.welcome.stop_due)

    def _speak_up(self) -> None:
        if self._is_silent:
            self._is_silent = False
            self._open(has_begun=True)

    def _require_the_agent(self) -> None:
        if self._agent.unreachable:
            raise BridgeError(self._agent.unreachable)

    def _interrupt(self) -> NoReturn:
        self._background.close()
        self._agent.close(self.group, done=False)
        raise Interrupted

    def _save(self, capture: Capture, final: bool, is_periodic: bool, in_background: bool) -> Checkpoint:
        self._will_save()
        adapter, group = self._adapter, self.group
        with self._telling_of_failure(), self.saving() as began, self._drawing_nothing():
            if (state := capture()) is not None:
                self.keep_the_random_start()
            saved = Checkpoint("", adapter.step, final, diverged=self._has_diverged())
            # The agent may answer weights that have diverged by sending the loop back.
            in_background = in_background and not saved.diverged
            draft = self._catalog.draft(group, adapter.step, final)
            write = functools.partial(adapter.save, draft.partial, state, final)
            if in_background:
                self._background.copy(group, draft, write)
            else:
                draft.write(group, write)
                saved = dataclasses.replace(saved, fingerprint=draft.publish(group))
        saved = dataclasses.replace(saved, path=draft.path, note=adapter.note())
        self._will_record(saved)
        self._can_resume()

        def record(group: Group, whole: Checkpoint) -> None:
            self._record(group, dataclasses.replace(whole, save_seconds=time.monotonic() - began), prunes=True)
            if is_periodic:
                self._tell_of(whole)

        def finish(group: Group) -> None:
            try:
                with self._telling_of_failure():
                    draft.write(group, self._background.write)
                    whole = dataclasses.replace(saved, fingerprint=draft.publish(group))
                record(group, whole)
            except Exception as error:
                if not self._background.is_cancelled:
                    group.say(f"warning: {_PERIODIC_SAVE_FAILED}: {error}")
            finally:
                self._agent.writing_ends()

        def is_late(seconds: float) -> None:
            why = f"{draft.path} is still being written after {seconds / 60:.0f} minutes; check that storage"
            group.say(f"warning: {why}. No other save can begin before it ends")
            self._agent.report_unsaved(printable(why)[:_MAX_ERROR_CHARACTERS])

        if in_background:
            saved = dataclasses.replace(saved, stall_seconds=time.monotonic() - began)
            self._agent.writing_begins()
            self._background.start(group, finish, is_late)
        else:
            record(group, saved := self._completed(saved))
        self._search.saved(time.monotonic() - began, saved.size)
        return saved

    def _tell_of(self, saved: Checkpoint) -> None:
        """A week has thousands."""
        self._periodic_saves += 1
        if self._periodic_saves <= _SAVES_TOLD or time.monotonic() - self._told_at > _TELLING_SECONDS:
            self._told_at = time.monotonic()
            self.group.say(f"periodic save at step {saved.step}: {saved.path}")
        if self._periodic_saves == _SAVES_TOLD:
            self.group.say(f"from now on, the log names one periodic save in {_TELLING_SECONDS // 60} minutes")

    def _await_the_background(self) -> None:
        if self._background.is_busy:
            with self._agent.saving():
                self._background.wait()

    def _can_resume(self) -> None:
        if self.group.rank == 0:
            start.running().keep_those_done_by(self._began_at)

    def _ready(self, checkpoint: Checkpoint) -> Checkpoint:
        """For the agent, which must know whether it has diverged. From here on the loop can resume."""
        if not checkpoint.path:
            return checkpoint
        self._can_resume()
        for known in self.known[:1]:
            # One that is named again holds the weights of the first time.
            if (known.path, known.fingerprint, known.step) == (
                checkpoint.path,
                checkpoint.fingerprint,
                checkpoint.step,
            ):
                return dataclasses.replace(checkpoint, diverged=known.diverged)
        return dataclasses.replace(checkpoint, diverged=self._has_diverged())

    def _has_diverged(self) -> bool:
        weights, before = self._adapter.parameters, any(one.diverged for one in self.offered)
        return self.group.any(
            self.best_effort.run(divergence.PART, lambda: self._divergence.has_come(weights(), before))
        )

    def _record(self, group: Group, checkpoint: Checkpoint, prunes: bool = False) -> None:
        """Until it is safely in the ledger, nothing older may go."""
        recorded = self._agent.record(group, self._catalog.add(group, checkpoint))
        if recorded.goes_back and group is self.group:
            self._interrupt()
        if recorded.written:
            if prunes:
                self._catalog.prune(group)
            # A script may drop its loop while a save ends in the background.
            with contextlib.suppress(ReferenceError):
                self._adapter.pruned()

    @contextlib.contextmanager
    def _telling_of_failure(self) -> Iterator[None]:
        """The log is not where an owner who has gone home will look."""
        try:
            yield
        except BridgeError as error:
            if not (isinstance(error, RankFailed) or self._background.is_cancelled):
                self._agent.report_unsaved(printable(error)[:_MAX_ERROR_CHARACTERS])
            raise

    @contextlib.contextmanager
    def _drawing_nothing(self) -> Iterator[None]:
        """An undisturbed run makes no save, so whatever the script's hooks draw in one must not count."""
        own = self._adapter.own_generators()
        before = {} if own is None else self.best_effort.run(RANDOM_STATE, lambda: generators.take(given=own)) or {}
        try:
            yield
        finally:
            self.best_effort.run(RANDOM_STATE, lambda: generators.put(before, given=own))

    @contextlib.contextmanager
    def _only_warning(self, what: str) -> Iterator[None]:
        """For an error that all ranks have. With a rank that is gone, nothing can go on."""
        try:
            yield
        except RankFailed:
            raise
        except (BridgeError, OSError) as error:
            self.group.say(f"warning: {what}: {error}")

    # What a `Fit` or an `Evaluation` does otherwise

    def _will_save(self) -> None:
        pass

    def _will_record(self, checkpoint: Checkpoint) -> None:
        pass

    def _completed(self, saved: Checkpoint) -> Checkpoint:
        return saved

    def _stop_in_evaluation(self) -> NoReturn:
        raise NotImplementedError
