"""For `rehearse --compare`: the state that the Hugging Face `Trainer` keeps."""

from __future__ import annotations

import dataclasses
from typing import Any

from transformers.trainer_callback import ExportableState

from bridge_client._state import attribute_state
from bridge_client._state.attribute_state import Owner

# How the trainer names the speeds that it logs.
_SPEEDS = ("_runtime", "_per_second", "_model_preparation_time")


def state_of(trainer: Any, loss: Any) -> dict[str, dict[str, Any]]:
    """`loss` is the sum since the last line of the log."""
    state = {field.name: getattr(trainer.state, field.name) for field in dataclasses.fields(trainer.state)}
    # It is only as new as the last save. The callbacks themselves are asked.
    del state["stateful_callbacks"]
    state["log_history"] = [
        {name: one for name, one in line.items() if not name.endswith(_SPEEDS)} for line in state["log_history"]
    ]
    callbacks = (Owner(one) for one in trainer.callback_handler.callbacks if isinstance(one, ExportableState))
    scaler = trainer.accelerator.scaler
    return {
        "trainer.state": state,
        "the trainer": {"the sum of the losses": loss},
        "the GradScaler": scaler.state_dict() if scaler else {},
        **{label: {"state()": one.value.state()} for label, one in attribute_state.numbered(callbacks).items()},
    }
