"""What Lightning's checkpoint lacks for an exact resume, on one rank; and that resume.

A checkpoint is made at one of these places, and the resume does the rest of the epoch from there:
"fetch", before a training batch is fetched; "validation", before a validation; "end", after the last
epoch; or the name of the hook in which ModelCheckpoint saved.
"""

from __future__ import annotations

import copy
from typing import Any, Callable

import torch

from bridge_client._session.fit import Fit
from bridge_client._session.resume import Resume
from bridge_client._state.best_effort import PLACE
from bridge_client._state.parts import ATTRIBUTES, BUFFERS, LOADERS, TRAINABLE, Part, RankState
from bridge_client._state.pickling import loads
from bridge_client.lightning.exact.data import Data
from bridge_client.lightning.internals import Internals, has_start_hooks, overrides
from bridge_client.lightning.metrics import Metrics
from bridge_client.lightning.stored import CALLBACKS, COUNTERS, METRICS, THAWED
from bridge_client.lightning.whole import Loading

# Those in which a save by ModelCheckpoint can be resumed from.
HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
_AFRESH = "this epoch's running metrics start afresh"


class Place:
    def __init__(self, trainer: Any, internals: Internals, fit: Fit) -> None:
        self.data = Data(trainer, internals, fit)
        self._metrics = Metrics(trainer, internals.logged_sums)
        self._trainer = trainer
        self._internals = internals
        self._fit, self._best_effort = fit, fit.best_effort

    def parts(self, final: bool) -> dict[str, Part]:
        metrics = Part("the running metrics", lambda: self._metrics.capture(self._fit.state.room), self._put_metrics)
        counters = Part("the loops' counters", self._internals.counters, self._internals.set_counters)
        loaders = Part(PLACE, self.data.capture)
        return {METRICS: metrics} if final else {COUNTERS: counters, METRICS: metrics, LOADERS: loaders}

    def go_to(
        self, resume: Resume, checkpoint: dict[str, Any], loading: Loading, load_shards: Callable[[], None]
    ) -> None:
        """Where the checkpoint was made. This empties `checkpoint`, which is large."""
        trainer, internals, facts, group = self._trainer, self._internals, resume.facts, self._fit.group
        if is_tuned := trainer.global_step != checkpoint["global_step"]:
            # A tuner's callback has run since the restore.
            internals.load_again(copy.copy(checkpoint))
        internals.forget_restart()
        self.data.prepare(resume.saved(LOADERS))
        self.data.wake(resume)
        torch.set_grad_enabled(True)
        internals.begin_training()
        rebuilding, is_rebuilt = self._fit.state.rebuilding, False
        if facts["place"] not in ("on_train_epoch_end", "end"):
            if is_rebuilt := rebuilding.put(resume, as_the_epoch_began=True):
                internals.load_weights(checkpoint)
            internals.begin_epoch()
        is_hooked = any(map(has_start_hooks, (trainer.lightning_module, *trainer.callbacks)))
        is_hooked |= rebuilding.put(resume) or is_rebuilt
        if internals.is_sharded() and group.any(is_hooked or is_tuned):
            load_shards()
        self._best_effort.run("what the start hooks had done", lambda: self._undo_start_hooks(checkpoint, is_hooked))
        rebuilding.require(resume, loading.weights_error, loading.optimizers_error)
        checkpoint.clear()
        # The shards' flags come second: a hook may have had gathered copies in hand, and left the shards as they were.
        for name in (TRAINABLE, THAWED, BUFFERS, CALLBACKS, COUNTERS, ATTRIBUTES):
            resume.restore(name)
        if (
            resume.has_other_ranks
            or facts["lightning"] != internals.package().__version__
            or not resume.restore(METRICS)
        ):
            resume.report(METRICS, _AFRESH)
        resume.report(LOADERS, *self.data.restore())
        resume.report("hooks", *self.limits(facts))

    def train(self, place: str, run: Callable[[], None]) -> None:
        """After `go_to`, this stands in for Lightning's fit loop, which is `run`."""
        self._internals.finish_epoch(place)
        self._internals.finish_training(run)

    def restore_end(self, resume: Resume) -> None:
        """Leave the loaders as a finished fit left them."""

        def restore() -> None:
            before = resume.facts.get("going_on")
            if before and (loaders := RankState.unpacked(before).parts.get(LOADERS)):
                self.data.restore_end(loads(loaders))

        self._best_effort.run("what the finished fit left", restore)

    def _put_metrics(self, saved: bytes) -> list[str]:
        return [] if self._metrics.restore(saved) else [_AFRESH]

    def _undo_start_hooks(self, checkpoint: dict[str, Any], is_hooked: bool) -> None:
        """They ran again, to rebuild what no checkpoint holds. What they did to the rest, they had done before."""
        if is_hooked:
            self._internals.load_again(checkpoint)
        for callback in self._trainer.callbacks:
            if checkpoint["callbacks"].get(callback.state_key):
                callback.load_state_dict(checkpoint["callbacks"][callback.state_key])

    def limits(self, facts: dict[str, Any]) -> list[str]:
        """What a resume from this place cannot make up for. Formats 1 and 2 were resumed from at any."""
        place = facts["place"]
        missed = place in HOOKS[:2] and overrides(self._trainer.lightning_module, place)
        # A checkpoint of format 1 may have been made in the middle of DeepSpeed's accumulation.
        is_whole = self._internals.holds_no_gradients(facts.get("between_steps", True))
        limits = {
            "the checkpoint was made between optimizer steps, whose gradients are lost": not is_whole,
            f"the checkpoint was made before the module's own {place}, which is not made up for": missed,
            "the fit had ended in mid-epoch, and has run that epoch's end once already": facts.get(
                "has_ended_its_epoch"
            ),
        }
        return [limit for limit, applies in limits.items() if applies]
