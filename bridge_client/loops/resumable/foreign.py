"""Objects of libraries that have no `state_dict`, such as an environment or a distribution."""

from __future__ import annotations

import io
from collections.abc import Container
from typing import Any

import torch

from bridge_client._state import code, digests, held, reach
from bridge_client._state.attributes import is_a_source, leaves

_MAX_OBJECTS = 500


def is_self_contained(value: object, saved: Container[int]) -> bool:
    """A logger leads to a file or a thread, and a helper of the model's to what is `saved`, by id."""
    found = [one for _, one in reach.walk(value)]
    return len(found) < _MAX_OBJECTS and not any(id(one) in saved or _is_a_handle(one) for one in found)


def digest(value: object, saved: Container[int]) -> str | None:
    """Of one that may hold state. Those of Python and of the frameworks hold settings and caches."""

    def is_foreign(one: Any) -> bool:
        is_an_object = hasattr(one, "__dict__") and not (callable(one) or held.has_a_state(one) or is_a_source(one))
        return is_an_object and code.is_a_librarys(type(one)) and not digests.is_plain(one)

    # Not the user's own objects, whose attributes are looked at one by one.
    is_one = any(map(is_foreign, leaves(value) if type(value) in (list, tuple, dict) else [value]))
    return digests.of(value) if is_one and is_self_contained(value, saved) else None


def _is_a_handle(value: object) -> bool:
    kind = type(value)
    is_of_the_process = str(kind.__module__).partition(".")[0] in {*digests.LIVE} - {"random"}
    return is_of_the_process or issubclass(kind, (io.IOBase, torch.nn.Module)) or reach.is_running(value)
