"""`Fit`: a session that trains a PyTorch model, and that stops, saves, resumes and finishes by itself.

An adapter tells it where training is. In order:

    meet, resume                      which fit this is, and the checkpoint that it takes up
    optimizers_made, hooks_begin      what the script has made, before training changes it
    hand_back                         a finished fit ends here
    training_begins                   the rest is restored
    safe_point, step_fetched, ...     for each step
    training_ends, finish, close
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any, Callable, NoReturn, TypeVar

import torch

from bridge_client._identity.model import ModelFingerprint, draw_anew
from bridge_client._protocol import checkpoints, environment
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.match import Match
from bridge_client._protocol.work import Work
from bridge_client._ranks.group import Group, RankFailed
from bridge_client._session import finished, trace
from bridge_client._session.adapter import FitAdapter
from bridge_client._session.batch_check import BatchCheck
from bridge_client._session.fit_state import OTHER_WEIGHTS, WEIGHTS_DIGEST, FitState
from bridge_client._session.logs import Logs
from bridge_client._session.replay import IN_VAIN, Missed, Replay
from bridge_client._session.resume import Resume
from bridge_client._session.session import Capture, Session
from bridge_client._session.trace import Trace
from bridge_client._state import cudnn, generators
from bridge_client._state.best_effort import PLACE, say_once
from bridge_client._state.parts import ARCHITECTURE, WEIGHTS, RankState
from bridge_client._storage import mounts
from bridge_client._storage.folder import is_ours

T = TypeVar("T")


class Fit(Session):
    _adapter: FitAdapter
    # These are made as it begins.
    state: FitState
    logs: Logs
    replay: Replay
    _batches: BatchCheck
    _fingerprint: ModelFingerprint

    # For `rehearse --compare`.
    trace: Trace | None = None
    # There is work that our newest checkpoint lacks; and a step that every recorded one lacks.
    _is_unsaved = _has_stepped = False
    _keeps_checkpoints = _has_resumed = False
    # From the start of the evaluation under way: the state that a stop in it saves, and a digest of the weights.
    _before_evaluation: bytes | None = None
    _weights: list[str] | None = None
    _is_first_of_evaluation = _is_first_of_epoch = False
    # Where training would go on, if the run were extended.
    _going_on: bytes | None = None

    # The beginning

    def meet(self, group: Group, replays: bool | None = None) -> None:
        """`replays` is the user's wish that a resume load the skipped batches, whatever that costs."""
        self.best_effort.speaks = group.rank == 0
        self._fingerprint = self._adapter.fingerprint(self.stage, self.best_effort)
        self.logs = Logs(self._adapter, self._agent, group.rank, self.best_effort)
        self.state = FitState(self._adapter, group.size, self.best_effort, group.say)
        self.replay = Replay(group, environment.switch(environment.REPLAY, False) if replays is None else replays)
        # Not through `self`, a cycle that would keep the model alive.
        logs, replay = self.logs, self.replay
        self.state.facts = lambda: {**logs.mark(), IN_VAIN: replay.was_in_vain}
        self._batches = BatchCheck(self._adapter, self._agent, group, self.best_effort, self.replay)
        is_awaited = self._search.awaits(self._fingerprint.kind)
        self.weights_are_made()
        self.begin(group, self._fingerprint, may_be_silent=not is_awaited)

    @property
    def is_recognised(self) -> bool:
        """Whether the agent knows its checkpoints to be this fit's. An old ledger has no fingerprints."""
        return (match := self._agent.welcome.match) is not None and not match.unmarked

    def resume(self) -> Resume | None:
        """None for a fit that trains from its start. The adapter loads the checkpoint, and has it `read` the state."""
        if not (self.is_open and self._can_be_kept()):
            return None
        match, self.replay.seconds_left = self._match, self._agent.welcome.seconds_left
        # The framework's own checkpoints are the script's to delete.
        only_theirs = self.is_recognised and not any(is_ours(one.path, self.stage) for one in self.known)
        if (found := self.find(may_be_gone=match.left_behind or only_theirs)) is not None:
            if trace.is_a_control() and not found.final:
                return None
            self._has_resumed = True
            resume = Resume(found, list(match.changes), self.state.parts, self.group, self.best_effort)
            resume.on_read = functools.partial(self.state.expect, self.group)
            return resume
        if match.repeats_start and draw_anew(self.stage):
            self.group.say(
                "warning: this fit begins from the same weights as a finished one that the script has skipped; "
                "if they are random, and the fits must be independent, seed each"
            )
        return None

    def hooks_begin(self) -> None:
        """The model and the optimizers are ready, and no hook of the training loop has run."""
        self.state.optimizers_made()
        self.state.watch()
        self._agent.listen().around = self.state.around_a_handler
        if request := trace.requested():
            self.trace = Trace(self._adapter, self.group.rank, self.stage, self._has_resumed, request)

    def on_the_way_back(self) -> None:
        """A safe point while skipped batches are loaded: a stream may take long to get to its place."""
        self.heartbeat.beat(Work.STARTING)
        if self.trace is None and self.stop_is_due():
            # There is nothing to say yet of how the resume went.
            self._batches.resume = None
            self.leave(self._adapter.step)

    def training_begins(self, resume: Resume | None) -> None:
        """The adapter has gone back to its place, and has restored the parts whose order matters to it."""
        adapter = self._adapter
        self._agent.training_begins(adapter.step)
        self.state.training_begins(resume)
        self.logs.training_begins(resume)
        if resume is None:
            return
        self._restore_rest(resume)
        self._is_first_of_epoch = False
        if resume.is_reopened and resume.reports.get(WEIGHTS) == [OTHER_WEIGHTS]:
            resume.reports[WEIGHTS] = ["the hooks at the end of the fit had changed the weights"]
        if resume.facts.get("limits", limits := adapter.limits()) != limits and adapter.schedule_follows_limits():
            resume.report("schedule", "the steps so far followed the schedule of the earlier limits")
        resume.report("dropout", *cudnn.lost_dropout(adapter.model))
        self._batches.awaits(resume)

    # A fit that had finished

    def has_more_to_train(self, resume: Resume) -> bool:
        """Once the state is read. If not, the fit is handed back; if it had finished all the same, it is reopened."""
        adapter, found, had_finished = self._adapter, resume.checkpoint, self._match.run_had_finished
        if resume.has_other_ranks and adapter.is_sharded():
            # The shards are cut anew, and cannot be compared.
            resume.report(WEIGHTS)
        if not found.final:
            return True
        resume.is_reopened = self.group.on(0, lambda: finished.goes_on(adapter, resume, had_finished))
        resume.is_finished = not resume.is_reopened
        what = "the run had finished" if had_finished else "this stage has finished"
        if resume.is_finished:
            self.group.say(f"{what}, so it is not trained again; loaded {found.path}")
        else:
            self.group.say(f"{what} at step {found.step}, but the script has more to train, so it goes on")
        return resume.is_reopened

    def reopen(self, resume: Resume, read: Callable[[Checkpoint], RankState | None] | None = None) -> None:
        """Go back to before the hooks that ended the fit. Where those bring in the best weights, `read` is needed."""
        final, state = resume.checkpoint, resume.state
        if read is not None and resume.facts.get("has_best_weights"):
            self._catalog.known = [one for one in self.known if not one.final and one.step == final.step]
            if self.known and (last := self._catalog.newest_good(self.group, may_be_gone=True)):
                resume.checkpoint = last
                return resume.read(lambda: read(last))
            self._catalog.known = [final]
            resume.report(WEIGHTS, "it goes on from the best weights, since the last are gone")
        before = resume.facts.get("going_on")
        resume.read(lambda: RankState.unpacked(before) if before else state)
        if resume.state and state and ARCHITECTURE in state.parts:
            # It must fit the weights, which are those from after the hooks.
            resume.state.parts[ARCHITECTURE] = state.parts[ARCHITECTURE]

    def hand_back(self, resume: Resume) -> None:
        """The script gets what the fit left the first time."""
        finished.require_its_weights(self._adapter, resume)
        self._restore_rest(resume)
        if self._match.then_draws:
            draw_anew(self._match.then_draws)

    # Training

    def safe_point(self, **facts: Any) -> None:
        """No gradients are held, and the next batch has not been fetched. `facts` say where that is."""
        if self.state.is_undecided():
            return
        self.state.settle()
        if self.trace is not None:
            self._follow(self.trace, facts)
        elif self.stop_is_due():
            self._stop(lambda: self.state.capture(**facts), in_turn=True)
        elif self.save_is_due() and self._has_stepped and self._is_worth_checkpoints():
            self.save_and_go_on(lambda: self.state.capture(**facts))

    def epoch_begins(self) -> None:
        """Before its hooks."""
        self.state.rebuilding.epoch_begins()
        self._is_first_of_epoch = True

    def step_fetched(self) -> None:
        self._is_unsaved = self._has_stepped = True
        if self._is_first_of_epoch:
            self._is_first_of_epoch = False
            self.state.hooks_have_run()

    @property
    def wants_the_batch(self) -> bool:
        return self._batches.wants_a_batch or self.trace is not None

    def fetch(self, fetch: Callable[[], T]) -> T:
        """Where it `wants_the_batch`, this runs what calls `batch_fetched`; and again, if a resume missed its place."""
        resume = self._batches.resume
        before = resume and self.best_effort.run(PLACE, generators.take)
        while resume is not None:
            try:
                return fetch()
            except Missed as missed:
                replays = missed.replays
            self._adapter.go_back(replays)
            generators.put(before or {})
            self._batches.awaits(resume)
        return fetch()

    def batch_fetched(self, batch: Any) -> None:
        """Before any hook has seen it."""
        self._batches.check(batch)
        if self.trace is not None and self.trace.running:
            self.trace.batch(batch)

    def stop_was_set(self, place: str) -> None:
        """A hook has just ended training, maybe as its answer to a warning, and then maybe on one rank alone."""
        adapter, group = self._adapter, self.group
        if not adapter.stops_early() or adapter.has_converged():
            return
        self.listen()
        heard = self.script_has_heard
        # Some ranks may never ask, so the longer wait is only for one whose thread has told of a signal.
        if group.any_rank(f"should-stop/{place}", heard, lambda: 15.0 if group.peek("signal") else 1.0):
            adapter.should_stop = False

    def verify(self, first_batch: str | None = "") -> None:
        """Say how the resume went, if that is still to be said."""
        self._batches.conclude(first_batch)

    # Evaluations within the fit

    @contextlib.contextmanager
    def evaluating(self, is_between_steps: bool, **facts: Any) -> Iterator[None]:
        """A stop in here saves the state from before, and the resume evaluates again."""
        self.state.settle()
        if not self._is_silent:
            if is_between_steps and self.trace is None and not self.state.is_undecided() and self.state.is_affordable():
                self._before_evaluation = self.state.capture(**facts)
            self._weights, self._is_first_of_evaluation = self.state.weights(), True
        yield
        self._before_evaluation = self._weights = None
        self._points_left, self._is_first_of_evaluation, self._is_unsaved = 0, False, True

    def evaluation_begins(self, batches: float | None) -> None:
        loses_nothing = self._before_evaluation is not None or not self._is_unsaved
        super().evaluation_begins(batches if loses_nothing and self.trace is None else 0)

    def evaluation_batch(self) -> None:
        is_first, self._is_first_of_evaluation = self._is_first_of_evaluation, False
        if is_first and self._points_left and self._has_other_weights():
            self._points_left = 0
        super().evaluation_batch()

    # The framework's own checkpoints

    @property
    def trains_in_vain(self) -> bool:
        """The steps of a comparison are trained again, and must leave nothing behind."""
        return self.trace is not None and not self.trace.awaits_a_save

    def would_adopt(self) -> bool:
        """Whether to add our state to a checkpoint that the script has asked for."""
        self.state.settle()
        if not (self._is_worth_checkpoints() and self.group.all(self.state.is_affordable())):
            return False
        self._speak_up()
        self.keep_the_random_start()
        return self.is_open

    def adopt(self, path: str, seconds: float | None, add: Callable[[str], None] | None, mark: str = "") -> None:
        """Make it one to resume from. `add` puts this rank's state into a folder. A failure must not cost training."""
        group, began = self.group, time.monotonic()
        path = group.on(0, lambda: checkpoints.locate(path))
        is_recorded = False
        with self._only_warning(f"{path} will not be resumed from, since the ranks' state could not be added"):
            if not group.on(0, lambda: mounts.dies_with_container(path)):
                if add is not None:
                    group.each(lambda: add(path))
                is_recorded = not self._has_other_weights() and self.record_theirs(path, seconds, mark=mark)
        if not is_recorded:
            # Its time still tells the agent how early to stop.
            self._agent.report(group, "TRAINING", save_seconds=seconds)
        self._search.saved((seconds or 0) + time.monotonic() - began)

    # The end

    def training_ends(self) -> None:
        """No step follows, and the hooks for the end of training have yet to run."""
        if self.trace is not None and self.trains_in_vain:
            self.trace.step_taken()
            self.leave(None)

    def could_go_on_here(self, then_loads_the_best: bool = False, **facts: Any) -> None:
        """The fit is ending, and a longer one would not have run the hooks that come next."""
        self.state.settle()
        if self._is_worth_checkpoints():
            self._going_on = self.state.capture(**facts)
            if then_loads_the_best and self._is_unsaved:
                self._save_at_the_end(lambda: self._going_on, final=False)

    def may_end_here(self, **facts: Any) -> None:
        """No hook ends a loop of one's own, and the script may do anything next. So it saves now, to `finish` later."""
        self.state.settle()
        if not self.trains_in_vain and self._is_worth_checkpoints():
            self._save_at_the_end(functools.partial(self.state.capture, **facts), final=False)

    def finish(self, is_saved: bool = False, **facts: Any) -> None:
        """The hooks for the end of training have run. `is_saved` says that the newest checkpoint is the result."""
        if self.trains_in_vain:
            self.leave(None)
        if not is_saved:
            self._leave_if_cut_short()
        has_trained = self._batches.resume and self._batches.resume.checkpoint.step != self._adapter.step
        self.verify("" if has_trained else None)
        self.logs.training_ended()
        self._search.last_fit_seconds = time.monotonic() - self._began
        if not self._is_worth_checkpoints():
            return self._search.explain(self.group)
        if is_saved:
            result = self._completed(self.describe(self.known[0].path, self.known[0].step, final=True))
            return self.record(result, prunes=True)
        self._save_at_the_end(functools.partial(self.state.capture, True, going_on=self._going_on, **facts), final=True)

    def model_is_final(self) -> None:
        """A later fit of this process may take its weights over."""
        if not self._is_silent:
            self.best_effort.run(WEIGHTS_DIGEST, self._fingerprint.fit_ended)

    def leave(self, step: int | None) -> NoReturn:
        self.verify()
        super().leave(step)

    def abort(self, error: BaseException) -> None:
        try:
            # A fit may fail before it has begun.
            if hasattr(self, "_batches"):
                self.state.close()
                # The other ranks may be anywhere.
                if self.group.rank == 0:
                    self._batches.conclude(group=Group())
        finally:
            super().abort(error)

    @property
    def _match(self) -> Match:
        return self._agent.welcome.match or Match()

    def _can_be_kept(self) -> bool:
        """Where a script has no way to name a folder, it trains unprotected, unless that would throw work away."""
        try:
            self._require_the_agent()
            # Most fits of a search never save.
            if self.known or not self._search.under_way:
                self._catalog.folder(self.group)
        except BridgeError as error:
            may_have_work = self.known or (self._agent.unreachable and not environment.is_first_launch())
            if isinstance(error, RankFailed) or may_have_work or self._adapter.takes_a_dirpath:
                raise
            if self.group.rank == 0:
                cause = str(error).replace("with dirpath=", "with --state-dir")
                say_once(f"warning: this fit will neither save at a stop nor resume: {cause}")
            self.group.leave()
            self.stand_aside()
        return self.is_open

    def _restore_rest(self, resume: Resume) -> None:
        resume.restore_rest()
        if resume.state and self.group.rank >= resume.state.ranks:
            # A new rank must not draw the same numbers as an old one.
            torch.manual_seed(torch.initial_seed() + self.group.rank)

    def _leave_if_cut_short(self) -> None:
        if self._adapter.was_cut_short():
            self.group.say("the script has left its loop after a signal, so the next attempt takes up the last save")
            self.leave(None)

    def _is_worth_checkpoints(self) -> bool:
        """Those that no stop asks for."""
        if not self._keeps_checkpoints:
            affords = self._search.affords_a_save(time.monotonic() - self._began)
            self._keeps_checkpoints = self.group.on(0, lambda: affords or bool(self.known))
        return self._keeps_checkpoints

    def _has_other_weights(self) -> bool:
        """Whether a hook has swapped them in for the evaluation under way, as averaging does."""
        return self.group.any(self._weights is not None and self._weights != self.state.weights())

    def _stop(self, capture: Capture, in_turn: bool) -> NoReturn:
        """`in_turn` says that a training batch would be fetched next."""
        adapter = self._adapter
        if self._is_unsaved:
            self.save(capture)
        # After the save, which a slow or broken loader must not cost.
        if self._batches.wants_a_batch and (in_turn or self.group.any(self._batches.data_order().unchecked)):
            in_turn = in_turn and not adapter.hooks_precede_the_fetch()
            self._batches.check(self.best_effort.run(PLACE, adapter.peek), in_turn, is_trained=False)
        self.leave(adapter.step)

    def _stop_in_evaluation(self) -> NoReturn:
        self._stop(lambda: self._before_evaluation, in_turn=False)

    def _follow(self, trace: Trace, facts: dict[str, Any]) -> None:
        trace.safe_point()
        if trace.is_over:
            self.leave(None)
        if trace.awaits_a_save and self.stop_is_due():
            if self._is_unsaved:
                self.save(lambda: self.state.capture(**facts))
            trace.begin()

    def _save_at_the_end(self, capture: Capture, final: bool) -> None:
        began = time.monotonic()
        self._speak_up()
        self._search.saved(time.monotonic() - began)
        # The trained model is in memory, and the code after the fit may still put it to use.
        with self._only_warning("training has finished, but"):
            if self.is_open:
                self.save(capture, final)

    def _will_save(self) -> None:
        self._leave_if_cut_short()

    def _will_record(self, checkpoint: Checkpoint) -> None:
        self._has_stepped, self._batches.is_owed = False, not checkpoint.final

    def _completed(self, saved: Checkpoint) -> Checkpoint:
        """Not for one in the background: that may yet fail, so a stop must not count on it."""
        self._is_unsaved = False
        if not saved.final:
            return saved
        size = self.group.on(0, lambda: self.best_effort.run("its size", lambda: checkpoints.size(saved.path)) or 0)
        return dataclasses.replace(saved, size=size, stopped_early=self._adapter.stops_early())
