"""One train(): which fit it is, the checkpoint that it begins from, and what it leaves."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from transformers.trainer_utils import TrainOutput

from bridge_client._identity.fingerprint import draw_anew
from bridge_client._protocol import environment
from bridge_client._protocol.errors import BridgeError
from bridge_client._ranks.group import Group, RankFailed
from bridge_client._session import search
from bridge_client._session.connection import Connection
from bridge_client._state.best_effort import BestEffort, say_once
from bridge_client._storage.folder import is_ours
from bridge_client.huggingface import files
from bridge_client.huggingface.marks import Marks
from bridge_client.huggingface.points import Points
from bridge_client.huggingface.resume import Resume
from bridge_client.huggingface.saves import Saves
from bridge_client.huggingface.steps import Loaded, Steps

# The trainer's loop, which resumes from the folder that it is given, or else as the script has asked.
Run = Callable[["str | None"], Any]


class Fit:
    """`call` has the arguments of the trainer's loop."""

    def __init__(self, trainer: Any, stage: str | None, signal: str | int | None, call: dict[str, Any]) -> None:
        self._trainer = trainer
        self._call = call
        self._loop = Connection(stage, [signal], has_workers=True)
        self._best_effort = BestEffort(speaks=trainer.is_world_process_zero)
        self._saves = Saves(trainer, self._loop, self._best_effort)

    def run(self, run: Run) -> Any:
        loop = self._loop
        try:
            loop.listen()
            group = Group.of_torch() if self._trainer.args.world_size > 1 else Group()
            marks = Marks(self._trainer, loop.stage, self._best_effort, self._call)
            output = self._train(group, run) if self._open(group, marks) else run(None)
            self._best_effort.run("a digest of the weights", marks.fit_ended)
        except BaseException as error:
            loop.abort(error)
            raise
        loop.close(group)
        return output

    def _open(self, group: Group, marks: Marks) -> bool:
        """Whether it can be protected. One that cannot still trains, unless that would throw work away."""
        loop, store = self._loop, self._saves.store
        if not loop.open(group, group.on(0, marks.message)):
            return False
        search.current().heard(loop.match, loop.began_too_late)
        store.open(group, loop.stage, loop.offered)
        try:
            if loop.unreachable:
                raise BridgeError(loop.unreachable)
            store.folder(group)
        except BridgeError as error:
            if isinstance(error, RankFailed) or store.known or (loop.unreachable and not environment.is_first_launch()):
                raise
            # The folder's own remedy is an argument that the trainer does not have.
            cause = str(error).replace("with dirpath=", "with --state-dir")
            if group.rank == 0:
                say_once(f"warning: this train() will neither save at a stop nor resume: {cause}")
            group.leave()
            loop.stand_aside()
        return loop.is_open

    def _find(self, group: Group) -> Resume | None:
        loop, store, match = self._loop, self._saves.store, self._loop.match or {}
        # The trainer's own checkpoints are the script's to delete.
        only_its_own = not match.get("unmarked") and not any(is_ours(one.path, loop.stage) for one in store.known)
        if (found := store.newest_good(group, may_be_gone=bool(match.get("left_behind")) or only_its_own)) is None:
            if match.get("repeats_start"):
                draw_anew(group, loop.stage)
            return None
        resume = Resume(self._trainer, group, found, loop.stage, self._best_effort)
        if found.final and resume.kept:
            had_finished = bool(match.get("run_had_finished"))
            what = "the run had finished" if had_finished else "this stage has finished"
            if not group.on(0, lambda: resume.goes_on(had_finished)):
                group.say(f"{what}, so it is not trained again; loaded {found.path}")
                return resume
            group.say(f"{what} at step {found.step}, but the script has more to train, so it goes on")
            resume = self._before_the_best(group, resume) if resume.kept["has_best_weights"] else resume
            resume.reopen()
        resume.notes += match.get("changes", [])
        return resume

    def _before_the_best(self, group: Group, final: Resume) -> Resume:
        """A longer run goes on from the last weights, which the best have replaced in the final checkpoint."""
        store = self._saves.store
        store.known = [one for one in store.known if not one.final and one.step == final.found.step]
        if store.known and (found := store.newest_good(group, may_be_gone=True)):
            return Resume(self._trainer, group, found, self._loop.stage, self._best_effort)
        store.known = [final.found]
        final.notes.append("it goes on from the best weights, since the last are gone")
        return final

    def _train(self, group: Group, run: Run) -> Any:
        trainer, resume = self._trainer, self._find(group)
        self._loop.training_begins((resume.found.step or 0) if resume else 0)
        # As train() does for the script's own checkpoint. A sharded model is loaded once the loop has wrapped it.
        if resume is not None and not files.is_sharded(trainer):
            resume.load_weights()
        points = Points(trainer, self._loop, group, self._saves, self._best_effort, resume)
        steps = Steps(trainer, points, self._call)
        with contextlib.ExitStack() as patches:
            steps.attach(patches)
            try:
                output = run(resume.folder if resume else None)
            except Loaded as loaded:
                return loaded.args[0]
        points.give_verdict(None)
        last = points.progress.capture(
            output=list(output) if type(output) is TrainOutput else output,
            going_on=steps.at_the_end,
            has_best_weights=steps.will_load_the_best(),
        )
        self._saves.save_at_the_end(group, last, True, trainer.state.global_step < trainer.state.max_steps)
        return output
