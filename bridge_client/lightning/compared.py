"""For `rehearse --compare`: the state that Lightning's trainer and its callbacks keep."""

from __future__ import annotations

from typing import Any

import torch

from bridge_client._state import attribute_state
from bridge_client._state.attribute_state import Owner
from bridge_client.lightning import fingerprint
from bridge_client.lightning.internals import Internals


def state_of(trainer: Any, internals: Internals | None) -> dict[str, dict[str, Any]]:
    """`internals` is None on a Lightning whose loops are unknown."""
    found: dict[str, dict[str, Any]] = {}
    clocks = {*map(id, fingerprint.timers_of(trainer))}
    callbacks = attribute_state.numbered(Owner(one) for one in trainer.callbacks if id(one) not in clocks)
    for label, owner in callbacks.items():
        callback = owner.value
        # Lightning's averages are in no `state_dict`.
        models = {name: one for name, one in vars(callback).items() if isinstance(one, torch.nn.Module)}
        found[label] = {**models, "state_dict()": callback.state_dict()}
    found["the precision plugin"] = {"state_dict()": trainer.precision_plugin.state_dict()}
    found["the trainer"] = {"current_epoch": trainer.current_epoch}
    if internals is None:
        return found
    # Not the property of that name, which may be an exchange between ranks.
    found["the trainer"]["callback_metrics"] = internals.counters()["values"]["_logger_connector._callback_metrics"]
    found["self.log"] = {
        f"the epoch's sum for {one.meta.name!r} in {one.meta.fx}": one.value
        for one in internals.logged_sums().values()
        if one.meta.on_epoch and one.is_tensor and not one.has_reset
    }
    return found
