"""The traits of a train() that only the Hugging Face `Trainer` can give."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from bridge_client._identity import hyperparameters
from bridge_client._identity.call_site import CallSite
from bridge_client._identity.model import ModelFingerprint, length
from bridge_client._protocol.fingerprints import digest
from bridge_client._state import code, digests
from bridge_client._state.best_effort import BestEffort

# The groups of `TrainingArguments` that say how training is run, watched and saved, and not what is trained.
_IDLE = re.compile(
    r"(log|logging|save|eval|hub|push_to|dataloader|ddp|fsdp|torch|do|include|skip|trackio|per_device|per_gpu|tpu)_"
    r"|(gradient_accumulation|gradient_checkpointing|activation_checkpointing|accelerator|parallelism|ray|jit)"
    r"|(report_to|disable_tqdm|deepspeed|fsdp|debug|use_cpu|no_cuda|use_cache|dataset_num_proc|ignore_data_skip)$"
    r"|(overwrite_output_dir|restore_callback_states_from_checkpoint|auto_find_batch_size|enable_jit_checkpoint)$"
    r"|(prediction_loss_only|batch_eval_metrics|average_tokens_across_devices|evaluation_strategy|\w+_full_eval)$"
    r"|generation_|predict_"
)
# Also at their defaults, so that a change has two sides.
_SIZES = ("per_device_train_batch_size", "gradient_accumulation_steps", "dataloader_num_workers", "output_dir")


class Digester(digests.Digester):
    """Also reads a table of `datasets`, without its transforms, which may draw random numbers."""

    def _of_parts(self, value: Any) -> Any:
        if digests.is_from("datasets", value) and hasattr(value, "_indices"):
            order = None if value._indices is None else value._indices.column(0).to_numpy()
            places = [int(at if order is None else order[at]) for at in digests.spread(len(value))]
            return self.of(order), [self.of(value.data.fast_slice(at, 1).to_pydict()) for at in places]
        if digests.is_from("transformers", value):
            # An encoding is data, and a tokenizer is not.
            return self.of(dict(value)) if isinstance(value, Mapping) else type(value).__name__
        return super()._of_parts(value)

    def _of_fields(self, fields: dict[Any, Any]) -> list[Any]:
        # A stream keeps its place, which an earlier train() has moved.
        return super()._of_fields({key: one for key, one in fields.items() if not re.search("epoch|state", str(key))})


def limits(trainer: Any) -> list[Any]:
    return [trainer.args.max_steps, trainer.args.num_train_epochs]


class TrainerFingerprint(ModelFingerprint):
    """`call` has the arguments of the trainer's loop."""

    def __init__(self, trainer: Any, name: str, best_effort: BestEffort, call: dict[str, Any]) -> None:
        self._trainer, self._arguments = trainer, call
        super().__init__(trainer.model, name, best_effort)

    def _settings(self) -> None:
        trainer, model = self._trainer, self._module
        chosen = _chosen(trainer.args)
        self._format_2.idle = {name: chosen.pop(name) for name in list(chosen) if _IDLE.match(name)}
        self._sizes.update(self._format_2.idle)
        self._add(chosen, "", firm=(object,))
        config = getattr(model, "config", None)
        self._add({"model_name": getattr(config, "name_or_path", None) or None}, "", firm=(str,))
        for adapter, settings in getattr(model, "peft_config", {}).items():
            numbers = {name: one for name, one in _chosen(settings).items() if isinstance(one, (int, float))}
            self._add(numbers, f"adapter {adapter}.", firm=(object,))
        owners = {
            "model.": {**hyperparameters.arguments(model), **getattr(config, "__dict__", {})},
            "trainer.": hyperparameters.arguments(trainer),
            "collator.": getattr(trainer.data_collator, "__dict__", {}),
            "optimizer.": getattr(trainer.optimizer, "defaults", {}),
        }
        for prefix, fields in owners.items():
            self._add({name: one for name, one in fields.items() if isinstance(one, float)}, prefix, firm=(float,))

    def _data_sets(self) -> None:
        for label, data in (("training", self._trainer.train_dataset), ("validation", self._trainer.eval_dataset)):
            if data is not None and (sketch := digest((first := Digester()).of(data))) == digest(Digester().of(data)):
                self._add_data(f"the {label} data", length(data), sketch[:8], first.left_out)

    def _circumstances(self, call: CallSite) -> None:
        args, given = self._trainer.args, self._arguments
        self._format_2.batch_sizes, self._format_2.limits = [given.get("batch_size")], limits(self._trainer)
        # `max_steps` overrides the other.
        steps, epochs = (args.max_steps, math.inf) if args.max_steps > 0 else (math.inf, args.num_train_epochs)
        self._sizes.update({name: getattr(args, name) for name in _SIZES}, max_steps=steps, num_train_epochs=epochs)
        for name in self._sizes.keys() | {"resume_from_checkpoint"}:
            self.traits.pop(name, None)
        self._add_start(given.get("resume_from_checkpoint"))
        if hasattr(trial := given.get("trial"), "params"):
            self._add_trial(trial)

    def _code(self) -> str:
        trainer, callbacks = self._trainer, self._trainer.callback_handler.callbacks
        return code.of_training([*self._module.modules(), trainer, trainer.data_collator, *callbacks])


def _chosen(settings: Any) -> dict[str, Any]:
    """Most of the hundred fields have their defaults, and an upgrade adds more of those."""
    fields = (field for field in dataclasses.fields(settings) if not field.name.startswith("_"))
    values = ((field, vars(settings).get(field.name, field.default)) for field in fields)
    return {
        field.name: getattr(value, "value", value)
        for field, value in values
        if field.name in ("learning_rate", "seed") or (value is not dataclasses.MISSING and value != field.default)
    }
