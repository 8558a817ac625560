"""`Evaluation`: a session that predicts, tests or validates, and that stops, saves and resumes by itself.

The framework takes its batches from `batches()`. A resume gives it only those that are left, once all that the earlier
ones had changed is back. Whatever stands in the way of that, the evaluation starts afresh: it is never approximate.

A checkpoint has each rank's state. The outputs, the batches' digests and the script's text files are appended to a
file of each rank's beside the checkpoints.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any, Callable, NoReturn

import torch

from bridge_client._identity import evaluation as identity
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.fingerprints import AFRESH, digest
from bridge_client._protocol.work import Work
from bridge_client._ranks.abreast import Abreast
from bridge_client._ranks.group import Group, RankFailed
from bridge_client._session import evaluation_files as stored
from bridge_client._session.adapter import EvaluationAdapter
from bridge_client._session.evaluation_data import END, Batches
from bridge_client._session.evaluation_state import EvaluationState, Unfit
from bridge_client._session.session import Session
from bridge_client._state import generators
from bridge_client._state.best_effort import say_once
from bridge_client._state.pickling import Pickler
from bridge_client._state.written import Written
from bridge_client._storage.appended import Appended
from bridge_client._storage.catalog import Catalog
from bridge_client._storage.places import default_place

# One that is over sooner is computed again.
_LONG_SECONDS = 1.0
# For loading the earlier batches: a share of the time that they took and of the attempt, within bounds.
_SHARE, _LEAST_SECONDS, _MOST_SECONDS = 0.05, 1.0, 30.0


class Evaluation(Session):
    _adapter: EvaluationAdapter
    _batches: Batches
    # Absent where it was unfit from the start.
    _state: EvaluationState

    def __init__(self, adapter: EvaluationAdapter, stage: str | None, signals: Iterable[str | int | None]) -> None:
        super().__init__(adapter, stage, signals, Catalog(keep=2))
        self._written = Written()
        self._cleanup = contextlib.ExitStack()
        self._random: generators.Snapshot = {}
        self._traits: identity.Traits = {}
        self._unfit = ""
        self._appended: Appended | None = None
        # How many digests, and which outputs, are in that file; and the step of the newest checkpoint.
        self._digests_saved = self._saved_at = 0
        self._outputs_saved: Any = None
        self._is_finished = False
        # How long its batches took in earlier attempts, and when it went on.
        self._seconds, self._since = 0.0, time.monotonic()

    def watch(self) -> None:
        """Before the script's first hook."""
        self._cleanup.enter_context(self._written.watching())

    def iterator_is_next(self) -> None:
        self._random = generators.take()

    def batches(self, group: Group, count: float | None) -> Iterator[Any]:
        """After the hooks for the start. `count` is as for `evaluation_begins`."""
        adapter, batches = self._adapter, Batches(self._adapter, self._random)
        self._batches = batches
        self._cleanup.callback(batches.close)
        batches.fetch()
        self._meet(group)
        self.evaluation_begins(count)
        if self.is_open and not self._unfit:
            self._resume()
        self._points_left -= adapter.step
        self._agent.training_begins(adapter.step)
        self.will_end_at(sum(adapter.lengths()))
        self._since, abreast = time.monotonic(), Abreast(group)
        while batches.in_hand is not END:
            self.heartbeat.step_begins(adapter.step, Work.EVALUATION)
            if self.may_stop_in_evaluation:
                abreast.reached()
            self.evaluation_batch()
            yield batches.in_hand
            adapter.step += 1
            batches.fetch()
        self._finish()
        self.heartbeat.beat(Work.BETWEEN_EPOCHS)

    def evaluation_batch(self) -> None:
        is_a_safe_point = self.may_stop_in_evaluation
        super().evaluation_batch()
        if is_a_safe_point and self.save_is_due() and self._adapter.step > self._saved_at:
            self._keep(is_periodic=True)

    def close(self) -> None:
        with self._cleanup:
            super().close()

    def abort(self, error: BaseException) -> None:
        with self._cleanup:
            super().abort(error)

    # The beginning

    def _meet(self, group: Group) -> None:
        adapter = self._adapter

        def look() -> None:
            self._state = EvaluationState(adapter, self._written)
            self._traits = {
                **identity.of_the_call(group.size, self._state.named),
                "the stage's name": self.stage,
                "the weights": digest(self._state.weights),
                "the data": digest(self._batches.digests, adapter.lengths()),
            }

        adapter.rank, self._unfit = group.rank, _agreed(group, look)
        self._agent.stage = group.collect(self._traits, functools.partial(identity.stage_of, adapter.kind))
        self.begin(group, None, may_be_silent=not os.path.isdir(default_place(self.stage)), claims=True)

    def _resume(self) -> None:
        adapter, group, state, kind = self._adapter, self.group, self._state, self._adapter.kind
        if (found := self._catalog.newest_good(group, may_be_gone=True)) is None:
            return
        saved: dict[str, Any] = {}
        entries: list[stored.Entry] = []

        def read() -> None:
            with torch.inference_mode(False):
                saved.update(stored.state(found.path, group.rank))
                entries.extend(stored.entries(found.path, group.rank, saved["mark"]))
            if why := state.objection(saved, [one.files for one in entries]):
                raise Unfit(why)

        why, left = _agreed(group, read), self._agent.welcome.seconds_left or float("inf")
        if not why:
            seconds = min(max(_SHARE * saved["seconds"], _LEAST_SECONDS), _SHARE * left, _MOST_SECONDS)
            expected = [one for entry in entries for one in entry.digests]
            if not self._batches.go_to(group, expected, saved["sketch"], seconds, self._on_the_way_back):
                why = "its batches are other ones; if they are drawn at random, give them a generator of their own"
        if why:
            adapter.afresh = AFRESH
            return group.say(f"warning: this {kind}() starts afresh, and not from {found.path}, since {why}")
        self._take_up(found, saved, entries)

    def _take_up(self, found: Checkpoint, saved: dict[str, Any], entries: list[stored.Entry]) -> None:
        adapter, group, state, kind = self._adapter, self.group, self._state, self._adapter.kind
        adapter.step = self._saved_at = len(self._batches.digests) - 1
        self._appended = stored.appended(os.path.dirname(found.path), group.rank, saved["mark"])
        self._digests_saved, self._is_finished, self._seconds = adapter.step + 1, found.final, saved["seconds"]
        first = group.on(0, lambda: saved["mark"])

        def restore() -> None:
            # What is made in inference mode could not be changed after the evaluation.
            with torch.inference_mode(False):
                own = stored.entries(found.path, 0, first) if adapter.shares_outputs and group.rank else entries
                self._outputs_saved = adapter.put_outputs([one.outputs for one in own])
                state.restore(saved)
            longer = self._written.put_back([one.files for one in entries])
            for path in () if found.final else longer:
                say_once(f"warning: {path} has grown since the save, so later batches may come to stand in it twice")

        if why := _agreed(group, restore):
            raise BridgeError(f"this {kind}() cannot resume, since {why}; delete {os.path.dirname(found.path)}")
        if found.final:
            group.say(f"this {kind}() had finished, so it is not computed again; loaded {found.path}")
        else:
            group.say(f"resumed {kind}() at batch {found.step} from {found.path}")

    def _on_the_way_back(self) -> None:
        self.heartbeat.beat(Work.STARTING)
        # Ranks get there at speeds of their own, and so pass no safe points together.
        if self.group.size == 1 and self.stop_is_due():
            self.leave(None)

    # Saves

    def _stop_in_evaluation(self) -> NoReturn:
        if self._adapter.step > self._saved_at:
            self._keep()
        self.leave(None)

    def _finish(self) -> None:
        seconds = time.monotonic() - self._since
        # Most are short, and need leave nothing in the ledger.
        self._agent.training_begins(None)
        if self._is_finished or not (self.is_active and self._adapter.can_be_handed_back):
            return
        is_long = seconds >= _LONG_SECONDS and self._search.affords_a_save(seconds)
        # A warning in the last batch must cost no more than one in any other.
        if self.group.any(self._agent.signal_seen or self._saved_at or (is_long and self.group.rank == 0)):
            self._speak_up()
            self._keep(final=True)

    def _keep(self, final: bool = False, is_periodic: bool = False) -> None:
        """Its results are worth less than the script, so a failure is only a warning."""
        adapter, kind = self._adapter, self._adapter.kind
        if not self.is_open:
            return
        try:
            if self._unfit:
                raise Unfit(self._unfit)
            if not (self._saved_at or adapter.afresh):
                adapter.afresh = self.group.on(0, self._follows_another)
            self._save(self._capture, final, is_periodic, in_background=False)
            self._saved_at = adapter.step
        except RankFailed:
            raise
        except (Unfit, BridgeError) as error:
            self._unfit = str(error) if isinstance(error, Unfit) else ""
            # One that has finished may never be needed again.
            if self.group.rank == 0 and not (final and self._unfit):
                say_once(f"warning: this {kind}() is not saved, so a later attempt computes it again: {error}")

    def _capture(self) -> bytes:
        adapter, group, state, packed = self._adapter, self.group, self._state, []
        folder = self._catalog.folder(group).path
        appended = self._appended = self._appended or stored.appended(folder, group.rank)

        def capture() -> None:
            files = self._written.news()
            saved = state.capture({*files, *self._written.known})
            outputs, cursor = adapter.outputs_since(self._outputs_saved)
            entry = self._batches.digests[self._digests_saved :], outputs, files
            if adapter.shares_outputs and group.rank:
                entry = entry[0], None, files
            appended.append(lambda file: Pickler(file).dump(entry))
            self._digests_saved, self._outputs_saved = len(self._batches.digests), cursor
            self._written.note(files)
            seconds = self._seconds + time.monotonic() - self._since
            saved.update(mark=appended.mark, sketch=self._batches.sketch, seconds=seconds)
            packed.append(stored.packed(saved, group.size, self._traits))

        if why := _agreed(group, capture, passes=(OSError,)):
            raise Unfit(why)
        return packed[0]

    def _follows_another(self) -> str:
        """If the attempt before has left one unfinished that is nearly this, each attempt may do the same."""
        kind = self._adapter.kind
        for path, traits in stored.left_unfinished(kind):
            changed = ", ".join(identity.differing(traits, self._traits)[:6]) or "another rank's weights or data"
            self.group.say(f"this {kind}() has started afresh; the unfinished one of {path} differs in {changed}")
            return AFRESH
        return ""


def _agreed(group: Group, work: Callable[[], None], passes: tuple[type[Exception], ...] = ()) -> str:
    """Do it on each rank, and give all the first reason why it has failed. Errors that it `passes` are raised."""

    def tried() -> str | None:
        try:
            work()
        except passes as error:
            raise BridgeError(f"{type(error).__name__}: {error}") from None
        except Exception as error:
            return str(error) if isinstance(error, (Unfit, BridgeError)) else f"{type(error).__name__}: {error}"[:300]
        return None

    return str(group.each(tried, lambda reasons: next(filter(None, reasons), "")))
