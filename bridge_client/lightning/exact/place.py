"""What Lightning's checkpoint lacks for an exact resume, on one rank; and that resume.

A checkpoint is made at one of these places, and the resume does the rest of the epoch from there:
"fetch", before a training batch is fetched; "validation", before a validation; "end", after the last
epoch; or the name of the hook in which ModelCheckpoint saved.
"""

from __future__ import annotations

import copy
import pickle
from typing import Any, Callable

import torch

from bridge_client._ranks.group import Group
from bridge_client._state.attributes import loads
from bridge_client._state.best_effort import PLACE, BestEffort
from bridge_client.lightning import buffers, shards
from bridge_client.lightning.exact.data import Data
from bridge_client.lightning.exact.sums import Sums
from bridge_client.lightning.internals import Internals, has_start_hooks, overrides
from bridge_client.lightning.saves import HOOKS

_COUNTERS = "the loops' counters"
_METRICS = "the running metrics"
_BUFFERS = "this rank's buffers"
_SHARDS = "a digest of the shards"


class Place:
    def __init__(self, trainer: Any, internals: Internals, replay: bool, best_effort: BestEffort) -> None:
        self.data = Data(trainer, internals, replay, best_effort)
        self._sums = best_effort.run(_METRICS, lambda: Sums(trainer, internals))
        self._trainer = trainer
        self._internals = internals
        self._best_effort = best_effort

    def capture(self, place: str, between_steps: bool) -> bytes | None:
        """None where not even the loops' counters can be had, which leaves Lightning's own resume."""
        counters = self._best_effort.run(_COUNTERS, self._internals.counters)
        data, sums = self._best_effort.run(PLACE, self.data.capture), self.capture_sums()
        between_steps = self._internals.holds_no_gradients(between_steps)
        sharded = self._best_effort.run(_SHARDS, lambda: self._shards(place)) if self._internals.is_sharded() else None
        own = self._best_effort.run(_BUFFERS, lambda: buffers.take(self._trainer))

        def packed(data: dict[str, Any] | None) -> bytes:
            version, lost = self._internals.package().__version__, list(self._best_effort.lost.values())
            state = {"place": place, "between_steps": between_steps, "lightning": version, "lost": lost}
            return pickle.dumps(
                {**state, "counters": counters, "data": data, "sums": sums, "buffers": own, **(sharded or {})}
            )

        if counters is None:
            return None
        return self._best_effort.run(PLACE, lambda: packed(data)) or self._best_effort.run(
            _COUNTERS, lambda: packed(None)
        )

    def capture_sums(self) -> bytes | None:
        return None if self._sums is None else self._best_effort.run(_METRICS, self._sums.capture)

    def restore_sums(self, saved: bytes | None) -> bool:
        sums = self._sums
        return bool(saved and sums and self._best_effort.run(_METRICS, lambda: sums.restore(saved)))

    def resume(
        self, group: Group, state: dict[str, Any], checkpoint: dict[str, Any], load_shards: Callable[[], None]
    ) -> list[str]:
        """Go to where the checkpoint was made, and say what is approximate. Empties `checkpoint`, which is large."""
        trainer, internals = self._trainer, self._internals
        if is_tuned := trainer.global_step != checkpoint["global_step"]:
            # A tuner's callback has run since the restore.
            internals.load_again(copy.copy(checkpoint))
        internals.forget_restart()
        self.data.prepare(state["data"])
        torch.set_grad_enabled(True)
        internals.begin_training()
        if state["place"] not in ("on_train_epoch_end", "end"):
            internals.begin_epoch()
        is_hooked = any(map(has_start_hooks, (trainer.lightning_module, *trainer.callbacks)))
        if internals.is_sharded() and group.any(is_hooked or is_tuned):
            load_shards()
            # The first time, a hook may have had gathered copies in hand, and left the shards as they were.
            shards.make_trainable(trainer, state.get("thawed", []))
        self._best_effort.run("what the start hooks had done", lambda: self._undo_start_hooks(checkpoint, is_hooked))
        checkpoint.clear()
        self._best_effort.run(_BUFFERS, lambda: buffers.put(trainer, state.get("buffers") or {}))

        self._best_effort.run(_COUNTERS, lambda: internals.set_counters(state["counters"]))
        same = (state["lightning"], state["ranks"]) == (internals.package().__version__, trainer.world_size)
        notes = [] if same and self.restore_sums(state["sums"]) else ["this epoch's running metrics start afresh"]
        if "shards" in state and state["ranks"] == trainer.world_size:
            notes += (
                self._best_effort.run(_SHARDS, lambda: shards.differences(state["shards"], shards.probe(trainer))) or []
            )
        notes += self.data.restore(state["data"], state["ranks"])
        if trainer.global_rank >= state["ranks"]:
            # A new rank must not draw the same numbers as an old one.
            torch.manual_seed(torch.initial_seed() + trainer.global_rank)
        return [*state.get("lost", []), *notes, *self._limits(state)]

    def train(self, place: str, run: Callable[[], None]) -> None:
        """After `resume`, this stands in for Lightning's fit loop, which is `run`."""
        self._internals.finish_epoch(place)
        self._internals.finish_training(run)

    def restore_end(self, end: dict[str, Any]) -> None:
        """Leave the loaders and the sums as a finished fit left them."""
        if (ended := end.get("going_on", {}).get("state")) and (data := loads(ended)["data"]):
            self._best_effort.run("what the finished fit left", lambda: self.data.restore_end(data))
        self.restore_sums(end.get("sums"))

    def _shards(self, place: str) -> dict[str, Any]:
        trainer, kept = self._trainer, {"shards": shards.probe(self._trainer)}
        if not self._internals.loads_into_a_template():
            return kept
        return {**kept, "stepped": shards.stepped(trainer, place in HOOKS), "thawed": shards.trainable(trainer)}

    def _undo_start_hooks(self, checkpoint: dict[str, Any], is_hooked: bool) -> None:
        """They ran again, to rebuild what no checkpoint holds. What they did to the rest, they had done before."""
        if is_hooked:
            self._internals.load_again(checkpoint)
        for callback in self._trainer.callbacks:
            if checkpoint["callbacks"].get(callback.state_key):
                callback.load_state_dict(checkpoint["callbacks"][callback.state_key])

    def _limits(self, state: dict[str, Any]) -> list[str]:
        missed = state["place"] in HOOKS[:2] and overrides(self._trainer.lightning_module, state["place"])
        stock = self._internals.package().callbacks
        reshaping = any(isinstance(one, (stock.BaseFinetuning, stock.ModelPruning)) for one in self._trainer.callbacks)
        # A checkpoint of format 1 may have been made in the middle of DeepSpeed's accumulation.
        is_whole = self._internals.holds_no_gradients(state["between_steps"])
        limits = {
            "a finetuning or pruning callback keeps state that no checkpoint holds": reshaping,
            "the checkpoint was made between optimizer steps, whose gradients are lost": not is_whole,
            f"the checkpoint was made before the module's own {state['place']}, which is not made up for": missed,
            "with over two ranks, gradients may be summed in another order": self._trainer.world_size > 2,
        }
        return [limit for limit, applies in limits.items() if applies]
