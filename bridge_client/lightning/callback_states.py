"""One rank's own state of Lightning's callbacks, such as early stopping's best score. A checkpoint has rank 0's."""

from __future__ import annotations

from typing import Any

from bridge_client._state.attributes import copy_of
from bridge_client._state.names import is_lightnings
from bridge_client._state.parts import Part
from bridge_client._state.pickling import loads

_MAX_BYTES = 1 << 20


def part(trainer: Any) -> Part:
    # Those of the user's own classes are among the plain attributes.
    stock = {one.state_key: one for one in trainer.callbacks if is_lightnings(type(one).state_dict.__module__)}

    def take() -> dict[str, bytes | None] | None:
        states = {} if trainer.is_global_zero else {key: one.state_dict() for key, one in stock.items()}
        return {key: copy_of(state, _MAX_BYTES) for key, state in states.items() if state} or None

    def put(saved: dict[str, bytes | None]) -> None:
        for key, callback in stock.items():
            if state := saved.get(key):
                # In another folder, ModelCheckpoint would forget which models were best.
                folder = {"dirpath": callback.dirpath} if hasattr(callback, "dirpath") else {}
                callback.load_state_dict({**loads(state), **folder})

    return Part("this rank's state of the callbacks", take, put)
