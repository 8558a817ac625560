"""Whether weights that are trained have turned NaN or infinite."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from bridge_client._state import instances

PART = "the check that the weights are finite"
Named = Iterable[tuple[object, Any]]
_FINITE, _INFINITE, _NAN = range(3)


class Divergence:
    """A mask may hold infinities by design, so each parameter is held against what it was at first."""

    def __init__(self, parameters: Named = ()) -> None:
        self._at_first = {name: kind for name, one in parameters if (kind := _kind(one))}

    def has_come(self, parameters: Named, had_come: bool) -> bool:
        """Where it `had_come` in an earlier launch, the NaN that were there at first may have been loaded."""
        allowed = {name: min(kind, _INFINITE) if had_come else kind for name, kind in self._at_first.items()}
        return any(one.requires_grad and _kind(one) > allowed.get(name, _FINITE) for name, one in parameters)


class Optimizers:
    """Those that exist in the process now. A loop of one's own tells us of no model."""

    def __init__(self) -> None:
        base = getattr(sys.modules.get("torch.optim"), "Optimizer", None)
        self._found = [weakref.ref(one) for one in (instances.of(base) if base else ()) if "param_groups" in vars(one)]

    def __bool__(self) -> bool:
        return any(found() is not None for found in self._found)

    def parameters(self) -> Iterator[tuple[int, Any]]:
        groups = (group for found in self._found if (one := found()) is not None for group in one.param_groups)
        return ((id(parameter), parameter) for group in groups for parameter in group["params"])


def _kind(parameter: Any) -> int:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(parameter):
        return _FINITE
    # Under ZeRO-3 a parameter itself is empty between its uses.
    held = getattr(parameter, "ds_tensor", parameter).detach()
    local = held.to_local() if hasattr(held, "to_local") else held
    if local.layout != torch.strided or local.is_meta or not local.numel():
        return _FINITE
    local = torch.view_as_real(local) if local.is_complex() else local
    if local.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return _FINITE
    # Each is one pass, with no copy. The first is quicker, but may overflow.
    if math.isfinite(local.sum().item()):
        return _FINITE
    ends = [end.item() for end in local.aminmax()]
    return _NAN if any(map(math.isnan, ends)) else _INFINITE if any(map(math.isinf, ends)) else _FINITE
