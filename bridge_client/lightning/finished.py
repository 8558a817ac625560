"""What a finished fit leaves for the code after it, and for a later attempt that has more to train."""

from __future__ import annotations

import functools
import pickle
from collections import Counter
from typing import TYPE_CHECKING, Any

from bridge_client._state import digests, randomness
from bridge_client._state.attributes import TIMING, Attributes, Copies, loads, with_its_tensors
from bridge_client._state.best_effort import BestEffort
from bridge_client._state.names import is_lightnings
from bridge_client.lightning import buffers, marks, shards
from bridge_client.lightning.internals import Internals, overrides

if TYPE_CHECKING:
    from bridge_client.lightning.exact.place import Place

_PART = "what the finished fit left"


class Finished:
    def __init__(self, trainer: Any, place: Place | None, best_effort: BestEffort, has_ckpt_path: bool) -> None:
        self._trainer = trainer
        self._internals = Internals(trainer)
        self._place = place
        self._best_effort = best_effort
        self._has_ckpt_path = has_ckpt_path
        self._owners = best_effort.run(_PART, self._watch) or {}
        self._going_on: dict[str, Any] = {}
        self._weights: list[str] | None = None

    def _watch(self) -> dict[str, Attributes]:
        """Scripts collect their results in attributes of the module, or of a callback or a logger of their own."""
        trainer, counts = self._trainer, Counter[str]()
        watch = functools.partial(Attributes, sign=with_its_tensors)
        owners = {"the module": watch(trainer.lightning_module, _base_fields(self._internals.package()))}
        for one in (*trainer.callbacks, *trainer.loggers):
            if not (is_lightnings(type(one).__module__) or type(one).__module__.startswith("bridge_client.")):
                name = type(one).__name__
                counts[name] += 1
                stock = any(is_lightnings(kind.__module__) for kind in type(one).__mro__ if "__init__" in vars(kind))
                # The private attributes of one that extends Lightning's are that one's business.
                private = frozenset(field for field in vars(one) if stock and field.startswith("_"))
                owners[f"{name} {counts[name]}"] = watch(one, private)
        return owners

    # As the fit ends

    def epoch_is_cut_short(self) -> bool:
        trainer = self._trainer
        return (trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step) and (
            not self._internals.epoch_is_over()
        )

    def note_place(self, place: str) -> None:
        """Where training would go on: before the hooks that end it, which a longer run would not have run yet."""
        trainer = self._trainer
        if self._going_on or self._place is None:
            return
        own = (trainer.lightning_module, *trainer.callbacks)
        hooked = any(overrides(one, "on_train_epoch_end") for one in own)
        early = place == "fetch" and (hooked or (trainer.should_stop and trainer.enable_validation))
        self._going_on = {
            "state": self._place.capture(place, True),
            "epochs": self._internals.epochs_done(),
            "notes": ["the fit had ended in mid-epoch, and has run that epoch's end once already"] * bool(early),
        }
        self._weights = self._best_effort.run(_PART, lambda: digests.of_weights(trainer.lightning_module))

    def capture(self) -> bytes | None:
        trainer = self._trainer

        def pack() -> bytes:
            if self._going_on and self._weights != digests.of_weights(trainer.lightning_module):
                self._going_on["notes"].append("the hooks at the end of the fit had changed the weights")
            more = {
                "attributes": self._best_effort.run(_PART, self._attributes),
                "trainable": {name: one.requires_grad for name, one in trainer.lightning_module.named_parameters()},
                "logged": dict(trainer.logged_metrics),
                "sums": self._place and self._place.capture_sums(),
                "going_on": self._going_on,
                "buffers": buffers.take(trainer),
                "stepped": shards.stepped(trainer) if self._internals.loads_into_a_template() else None,
                "limits": marks.limits(trainer),
                "should_stop": trainer.should_stop,
                "converged": self._converged(),
                "ckpt_path": self._has_ckpt_path,
            }
            return pickle.dumps({"random": randomness.take(), "metrics": dict(trainer.callback_metrics), **more})

        return self._best_effort.run(_PART, pack)

    def _attributes(self) -> dict[str, Copies]:
        return {label: attributes.copies(self._trainer.world_size) for label, attributes in self._owners.items()}

    def counters(self) -> dict[str, float]:
        """The module's plain numbers that training has changed. Only its author knows whether they may be put back."""
        module = self._owners["the module"]
        numbers = module.changed(only=(int, float))
        return {name: value for name, value in numbers.items() if module.was_a_number(name) and not TIMING.search(name)}

    def _converged(self) -> bool:
        kind = self._internals.package().callbacks.EarlyStopping
        return any(
            one.stopped_epoch or one.wait_count >= max(one.patience, 1) or getattr(one, "stopping_reason_message", None)
            for one in self._trainer.callbacks
            if isinstance(one, kind)
        )

    # In a later attempt

    def goes_on(self, end: dict[str, Any], run_had_finished: bool) -> bool:
        """Within one submission a fit stays finished, whatever ended it: later stages build on it."""
        trainer = self._trainer
        epochs = end.get("going_on", {}).get("epochs", self._internals.epochs_done())
        at_limit = 0 <= trainer.max_steps <= trainer.global_step or 0 <= (trainer.max_epochs or 0) <= epochs
        if at_limit or end.get("converged", self._converged()):
            return False
        limits = marks.limits(trainer)
        again = run_had_finished or (self._has_ckpt_path and not end.get("ckpt_path", True))
        return end.get("limits", limits) != limits or (again and bool(end.get("should_stop", True)))

    def reopen(self, end: dict[str, Any], checkpoint: dict[str, Any]) -> list[str]:
        """Undo what ended the fit. Returns what is approximate."""
        trainer = self._trainer
        trainer.should_stop = False
        for timer in marks.timers_of(trainer):
            if timer.time_remaining() <= 0:
                # `max_time` was the script's wall time, and this is another job.
                timer.load_state_dict({})
                checkpoint["callbacks"].pop(timer.state_key, None)
        by_function = any(hasattr(config.scheduler, "lr_lambdas") for config in trainer.lr_scheduler_configs)
        notes = list(end.get("going_on", {}).get("notes", []))
        if by_function and end.get("limits") != marks.limits(trainer):
            notes.append("the steps so far followed the schedule of the earlier limits")
        return notes

    def restore(self, end: dict[str, Any]) -> list[str]:
        """Returns the attributes that the fit had changed, and that are not as it left them."""
        if self._trainer.global_rank < end.get("ranks", 0):
            self._best_effort.run(_PART, lambda: self._restore(end))
        attributes = end.get("attributes") or {}
        return [f"{name} of {label}" for label, kept in attributes.items() for name in kept if kept[name] is None]

    def _restore(self, end: dict[str, Any]) -> None:
        trainer = self._trainer
        if self._place:
            self._place.restore_end(end)
        for label, kept in (end.get("attributes") or {}).items():
            for name, stored in kept.items():
                if stored and label in self._owners:
                    self._owners[label].put(name, loads(stored[1]), in_place=stored[0])
        for name, parameter in trainer.lightning_module.named_parameters():
            parameter.requires_grad = end.get("trainable", {}).get(name, parameter.requires_grad)
        buffers.put(trainer, end.get("buffers", {}))
        randomness.put(end["random"])
        trainer.should_stop = end.get("should_stop", trainer.should_stop)
        trainer.callback_metrics.update(end["metrics"])
        trainer.logged_metrics.update(end.get("logged", {}))


@functools.cache
def _base_fields(package: Any) -> frozenset[str]:
    return frozenset({*vars(package.LightningModule()), "_hparams", "_hparams_initial", "_hparams_name"})
