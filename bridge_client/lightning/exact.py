"""What Lightning's checkpoint lacks for an exact resume, on one rank; and that resume.

A checkpoint is made at one of these places, and the resume does the rest of the epoch from there:
"fetch", before a training batch is fetched; "validation", before a validation; or the name of the hook in
which ModelCheckpoint saved.
"""

from __future__ import annotations

import copy
import pickle
from typing import Any, Callable

import torch

from bridge_client.lightning import randomness
from bridge_client.lightning.data import Data
from bridge_client.lightning.internals import TESTED, Internals, overrides
from bridge_client.lightning.sums import Sums

PLACES = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


class Exact:
    def __init__(self, trainer: Any, internals: Internals, replay: bool) -> None:
        self.data = Data(trainer, internals, replay)
        self._sums = Sums(trainer, internals)
        self._trainer = trainer
        self._internals = internals

    def capture(self, place: str, between_steps: bool) -> bytes:
        return pickle.dumps(
            {
                "place": place,
                "between_steps": between_steps,
                "lightning": self._internals.package().__version__,
                "counters": self._internals.counters(),
                "data": self.data.capture(),
                "sums": self._sums.capture(),
            }
        )

    def capture_end(self) -> bytes:
        """What the code after fit() can see."""
        return pickle.dumps({"random": randomness.take(), "metrics": dict(self._trainer.callback_metrics)})

    def restore_end(self, states: list[bytes]) -> None:
        if self._trainer.global_rank < len(states):
            state = pickle.loads(states[self._trainer.global_rank])
            randomness.put(state["random"])
            self._trainer.callback_metrics.update(state["metrics"])

    def resume(
        self, states: list[bytes], checkpoint: dict[str, Any], run: Callable[[], None], say: Callable[[list[str]], None]
    ) -> None:
        """Stands in for Lightning's fit loop. Empties `checkpoint`, which is large, once it is used."""
        trainer, internals = self._trainer, self._internals
        state = pickle.loads(states[trainer.global_rank % len(states)])
        place = state["place"]
        if trainer.global_step != checkpoint["global_step"]:
            # A tuner's callback has run since the restore.
            internals.load_again(copy.copy(checkpoint))
        internals.forget_restart()
        self.data.prepare(state["data"])
        torch.set_grad_enabled(True)
        internals.begin_training()
        if place != "on_train_epoch_end":
            internals.begin_epoch()
        self._undo_start_hooks(checkpoint)
        checkpoint.clear()

        internals.set_counters(state["counters"])
        same = (state["lightning"], len(states)) == (internals.package().__version__, trainer.world_size)
        summed = same and state["sums"] is not None and self._sums.restore(state["sums"])
        notes = [] if summed else ["this epoch's running metrics start afresh"]
        notes += self.data.restore(state["data"], len(states))
        if trainer.global_rank >= len(states):
            # A new rank must not draw the same numbers as an old one.
            torch.manual_seed(torch.initial_seed() + trainer.global_rank)
        say([*notes, *self._limits(state)])
        internals.finish_epoch(place)
        internals.finish_training(run)

    def _undo_start_hooks(self, checkpoint: dict[str, Any]) -> None:
        """They ran again, to rebuild what no checkpoint holds. What they did to the rest, they had done before."""
        if any(map(has_start_hooks, (self._trainer.lightning_module, *self._trainer.callbacks))):
            self._internals.load_again(checkpoint)
        for callback in self._trainer.callbacks:
            if checkpoint["callbacks"].get(callback.state_key):
                callback.load_state_dict(checkpoint["callbacks"][callback.state_key])

    def _limits(self, state: dict[str, Any]) -> list[str]:
        version = self._internals.package().__version__
        tested = TESTED[0] <= tuple(int(part) for part in version.split(".")[:2]) <= TESTED[1]
        missed = state["place"] in PLACES[:2] and overrides(self._trainer.lightning_module, state["place"])
        stock = self._internals.package().callbacks
        reshaping = any(isinstance(one, (stock.BaseFinetuning, stock.ModelPruning)) for one in self._trainer.callbacks)
        limits = {
            "a finetuning or pruning callback keeps state that no checkpoint holds": reshaping,
            f"Lightning {version} is not one that exactness was tested on": not tested,
            "the checkpoint was made between optimizer steps, whose gradients are lost": not state["between_steps"],
            f"the checkpoint was made before the module's own {state['place']}, which is not made up for": missed,
            "with over two ranks, gradients may be summed in another order": self._trainer.world_size > 2,
        }
        return [limit for limit, applies in limits.items() if applies]


def has_start_hooks(owner: object) -> bool:
    return overrides(owner, "on_train_start", "on_train_epoch_start")


def weights_probe(module: Any) -> torch.Tensor:
    """A sample of each parameter, to notice that a hook has swapped in others, as averaging does for validation."""
    parameters = (getattr(parameter, "to_local", parameter.detach)() for parameter in module.parameters())
    samples = [parameter.detach().flatten()[:: max(1, parameter.numel() // 16)].double() for parameter in parameters]
    return torch.cat([sample.to(samples[0].device) for sample in samples]).nan_to_num() if samples else torch.zeros(0)
