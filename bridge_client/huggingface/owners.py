"""The objects around the Hugging Face `Trainer` in whose attributes a script may keep state."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from typing import Any

from transformers import EarlyStoppingCallback
from transformers.trainer import Trainer

from bridge_client._state import attribute_state
from bridge_client._state.attribute_state import OF_ANY_MODULE, Owner


def of(trainer: Any) -> dict[str, Owner]:
    callbacks = (
        Owner(one)
        for one in trainer.callback_handler.callbacks
        if type(one) is EarlyStoppingCallback
        or not type(one).__module__.startswith(("transformers.", "bridge_client."))
    )
    return {
        "the trainer": Owner(trainer, _trainers_names() - {"compute_loss_func"}),
        "the arguments": attribute_state.settings_of(args := trainer.args, args.__dataclass_fields__),
        "the model": Owner(trainer.model, OF_ANY_MODULE),
        **attribute_state.layers("the model", trainer.model),
        **attribute_state.numbered(callbacks),
    }


@functools.cache
def _trainers_names() -> frozenset[str]:
    """Every attribute that the `Trainer` itself sets. A subclass's `self.epoch` is not its `self.state.epoch`."""
    found = {*dir(Trainer), "objective"}
    methods = (inspect.unwrap(one) for kind in Trainer.__mro__ for one in vars(kind).values() if callable(one))
    for method in methods:
        steps = list(dis.get_instructions(method)) if isinstance(method, types.FunctionType) else []
        for before, step in zip(steps, steps[1:]):
            # From Python 3.13, one instruction may load two names.
            loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
            if step.opname == "STORE_ATTR" and loaded == ("self",):
                found.add(step.argval)
    return frozenset(found)
