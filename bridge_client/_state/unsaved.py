"""The model's tensors that training changes, and that the trainer's or the script's own save leaves out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bridge_client._state import digests
from bridge_client._state.attributes import put_tensor

PART = "the weights that the trainer does not save"


class Unsaved:
    """Made before a checkpoint is loaded, so that what one brings counts as changed. All tensors are by name."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._first = {name: digests.of_array(one) for name, one in tensors.items() if not one.requires_grad}

    def changed(self, left_out: Mapping[str, Any]) -> dict[str, Any]:
        """The script makes the others again, such as a frozen backbone."""
        return {
            name: one.detach()
            for name, one in left_out.items()
            if one.requires_grad or digests.of_array(one) != self._first.get(name)
        }


def put(present: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for name in present.keys() & saved.keys():
        put_tensor(present[name], saved[name])
