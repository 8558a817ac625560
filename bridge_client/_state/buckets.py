"""The order of the gradients in DDP's buckets.

DDP's first step has them in the order of the parameters, and later steps in the order in which they became ready.
With over two ranks, a sum depends on its place in the bucket. So a resumed DDP is given its parameters in the saved
order, and told that this is how they became ready. No backward pass runs, so none of the script's hooks does.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from bridge_client import _patches

PART = "the order of DDP's buckets"
OTHER_ORDER = "gradients may be summed in another order"
# By DDP module: the names of its parameters, where we have ordered them.
_made_with: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def made_in_order(names: list[str]) -> contextlib.AbstractContextManager[None]:
    """For a DDP module with these parameters that is made in the block."""
    make: Any = DistributedDataParallel._ddp_init_helper

    def in_order(ddp: Any, parameters: list[Any], are_sparse: list[bool], labels: dict[int, str], *more: Any) -> Any:
        places = {name: at for at, name in enumerate(_names(ddp, parameters))}
        if places.keys() == set(names):
            _made_with[ddp], order = names, [places[name] for name in names]
            parameters, are_sparse = [parameters[at] for at in order], [are_sparse[at] for at in order]
            labels = {new: labels[old] for new, old in enumerate(order) if old in labels}
        return make(ddp, parameters, are_sparse, labels, *more)

    return _patches.attribute("parameters' order", DistributedDataParallel, "_ddp_init_helper", in_order)


class Buckets:
    """`wrapped` is the model as training calls it. Each `step` is the number of optimizer steps so far."""

    def __init__(self, wrapped: Any) -> None:
        self.first_step = 0
        found = (one for one in wrapped.modules() if isinstance(one, DistributedDataParallel))
        self._ddp: Any = next((one for one in found if hasattr(one, "reducer") and _rebuilds(one)), None)
        self.are_used = self._ddp is not None
        self._names: list[str] = []
        self._is_settled = False

    def are_undecided(self, step: int) -> bool:
        """With a static graph, the second step decides, and is itself summed as the first."""
        return not self._names and self._ddp.static_graph and step == self.first_step + 1

    def settle(self, step: int) -> None:
        """On every rank: the exchange that the next step would begin with."""
        if not self._is_settled and step > self.first_step and not self.are_undecided(step):
            self._is_settled = True
            # The step will raise the same, if there is one.
            with contextlib.suppress(RuntimeError):
                self._ddp._has_rebuilt_buckets |= self._ddp.reducer._rebuild_buckets()

    def capture(self, step: int) -> dict[str, Any]:
        if self._is_settled and not self._names:
            buckets = self._ddp.reducer._get_zeros_like_grad_buckets()
            self._names = _names(self._ddp, [one for bucket in buckets for one in bucket.parameters()])
        return {"names": self._names, "is_unknown": not self._names and step > self.first_step}

    def restore(self, saved: dict[str, Any]) -> list[str]:
        if _made_with.get(self._ddp) == saved["names"]:
            self._ddp.reducer._push_all_rebuilt_params()
            self._names = saved["names"]
        return [OTHER_ORDER] * (saved["is_unknown"] or self._names != saved["names"])


def hooks_state(wrapped: Any) -> list[str]:
    """What is lost of it. PowerSGD, for one, keeps what it has rounded away."""
    hooks = (hook for one in wrapped.modules() for hook in vars(one).get("_comm_hooks", ()))
    states = (state for _, state in hooks if not isinstance(state, (type(None), torch.distributed.ProcessGroup)))
    return [f"the {type(state).__name__} of DDP's communication hook starts afresh" for state in states]


def _rebuilds(ddp: Any) -> bool:
    return bool(ddp.static_graph or not ddp.find_unused_parameters)


def _names(ddp: Any, parameters: list[Any]) -> list[str]:
    names = {id(one): name for name, one in ddp.module.named_parameters()}
    return [names[id(one)] for one in parameters]
