"""The traits of a train() that only the Hugging Face `Trainer` can give."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from bridge_client._identity import fingerprint, hyperparameters
from bridge_client._protocol.fingerprints import digest
from bridge_client._state import digests, spelling
from bridge_client._state.best_effort import BestEffort

# Of `TrainingArguments`: how training is run, watched and saved, and not what is trained.
_IDLE = re.compile(
    r"(log|logging|save|eval|hub|push_to|dataloader|ddp|fsdp|torch|do|include|skip|trackio|per_device|per_gpu|tpu)_"
    r"|(gradient_accumulation|gradient_checkpointing|activation_checkpointing|accelerator|parallelism|ray|jit)"
    r"|(report_to|disable_tqdm|deepspeed|fsdp|debug|use_cpu|no_cuda|use_cache|dataset_num_proc|ignore_data_skip)$"
    r"|(overwrite_output_dir|restore_callback_states_from_checkpoint|auto_find_batch_size|enable_jit_checkpoint)$"
    r"|(prediction_loss_only|batch_eval_metrics|average_tokens_across_devices|evaluation_strategy|\w+_full_eval)$"
    r"|generation_|predict_"
)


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


def plain(batch: Any) -> Any:
    """A collator's own kind of mapping holds more than the batch."""
    return dict(batch) if isinstance(batch, Mapping) else batch


def limits(trainer: Any) -> list[Any]:
    return [trainer.args.max_steps, trainer.args.num_train_epochs]


class TrainerFingerprint(fingerprint.Fingerprint):
    """`call` has the arguments of the trainer's loop."""

    def __init__(self, trainer: Any, name: str, best_effort: BestEffort, call: dict[str, Any]) -> None:
        self._trainer, self._arguments = trainer, call
        super().__init__(trainer.model, name, best_effort)

    def _settings(self) -> None:
        trainer, model = self._trainer, self._module
        chosen = _chosen(trainer.args)
        self._idle.update({name: spelling.text(chosen.pop(name)) for name in list(chosen) if _IDLE.match(name)})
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

    def _call(self) -> None:
        super()._call()
        self.has_ckpt_path = bool(self._arguments.get("resume_from_checkpoint"))
        if hasattr(trial := self._arguments.get("trial"), "params"):
            self._add_trial(trial)

    def _data_sets(self) -> None:
        for label, data in (("training", self._trainer.train_dataset), ("validation", self._trainer.eval_dataset)):
            if data is not None and (sketch := digest(Digester().of(data))) == digest(Digester().of(data)):
                self._add_data(label, fingerprint.length(data), sketch[:8])

    def _circumstances(self) -> None:
        args = self._trainer.args
        self._add_hints(args.world_size, [self._arguments.get("batch_size")], limits(self._trainer), [args.output_dir])


def _chosen(settings: Any) -> dict[str, Any]:
    """Most of the hundred fields have their defaults, and an upgrade adds more of those."""
    fields = (field for field in dataclasses.fields(settings) if not field.name.startswith("_"))
    values = ((field, vars(settings).get(field.name, field.default)) for field in fields)
    return {
        field.name: getattr(value, "value", value)
        for field, value in values
        if field.name in ("learning_rate", "seed") or (value is not dataclasses.MISSING and value != field.default)
    }
