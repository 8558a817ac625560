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


def make_again(wrapped: Any, saved: dict[str, Any]) -> None:
    """On every rank, for DDP modules that the script had made before it came to us. As unpickling one does."""
    for ddp, one in zip(_rebuilding(wrapped), [saved, *saved.get("others", ())]):
        # A hook that is built in cannot be read back.
        if not one["names"] or (ddp._get_ddp_logging_data().get("comm_hook") and not ddp._comm_hooks):
            continue
        # PyTorch has renamed it.
        parameters, are_sparse = (
            getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
        )()
        ddp._remove_autograd_hooks()
        with made_in_order(one["names"]):
            labels = ddp._build_debug_param_to_name_mapping(parameters)
            ddp._ddp_init_helper(parameters, are_sparse, labels, ddp.static_graph)
        ddp._has_rebuilt_buckets = False
        if ddp.static_graph:
            ddp._static_graph_delay_allreduce_enqueued = False
            ddp.reducer._set_static_graph()
            ddp.logger._set_static_graph()
        for hook, state in ddp._comm_hooks:
            torch.distributed._register_comm_hook(ddp.reducer, state, hook)


class Buckets:
    """`wrapped` is the model as training calls it. Each `step` is the number of optimizer steps so far."""

    def __init__(self, wrapped: Any) -> None:
        self.first_step = 0
        self._orders = list(map(_Order, _rebuilding(wrapped)))
        self.are_used = bool(self._orders)

    def are_undecided(self, step: int) -> bool:
        """With a static graph, the second step decides, and is itself summed as the first."""
        return step == self.first_step + 1 and any(not one.names and one.ddp.static_graph for one in self._orders)

    def settle(self, step: int) -> None:
        """On every rank: the exchange that the next step would begin with."""
        for one in self._orders if step > self.first_step and not self.are_undecided(step) else ():
            one.settle()

    def capture(self, step: int) -> dict[str, Any]:
        first, *others = (one.capture(step > self.first_step) for one in self._orders)
        return {**first, "others": others}

    def restore(self, saved: dict[str, Any]) -> list[str]:
        kept = [saved, *saved.get("others", ())]
        are_back = [order.restore(one) for order, one in zip(self._orders, kept)]
        return [OTHER_ORDER] * (len(kept) != len(self._orders) or not all(are_back))


class _Order:
    """That of one DDP module. Of several, one may have its first backward pass much later than another."""

    def __init__(self, ddp: Any) -> None:
        self.ddp = ddp
        self.names: list[str] = []
        self._was_asked = False

    def settle(self) -> None:
        if not (self._was_asked and self.ddp._has_rebuilt_buckets):
            # The step will raise the same, if there is one.
            with contextlib.suppress(RuntimeError):
                self.ddp._has_rebuilt_buckets |= self.ddp.reducer._rebuild_buckets()
                self._was_asked = True

    def capture(self, has_stepped: bool) -> dict[str, Any]:
        if self._was_asked and self.ddp._has_rebuilt_buckets and not self.names:
            buckets = self.ddp.reducer._get_zeros_like_grad_buckets()
            self.names = _names(self.ddp, [one for bucket in buckets for one in bucket.parameters()])
        is_unused = self._was_asked and not getattr(self.ddp, "_static_graph_delay_allreduce_enqueued", False)
        return {"names": self.names, "is_unknown": not self.names and has_stepped and not is_unused}

    def restore(self, saved: dict[str, Any]) -> bool:
        if _made_with.get(self.ddp) == saved["names"]:
            self.ddp.reducer._push_all_rebuilt_params()
            self.names = saved["names"]
        return not saved["is_unknown"] and self.names == saved["names"]


def hooks_state(wrapped: Any) -> list[str]:
    """What is lost of it. PowerSGD, for one, keeps what it has rounded away."""
    hooks = (hook for one in wrapped.modules() for hook in vars(one).get("_comm_hooks", ()))
    states = (state for _, state in hooks if not isinstance(state, (type(None), torch.distributed.ProcessGroup)))
    return [f"the {type(state).__name__} of DDP's communication hook starts afresh" for state in states]


def _rebuilding(wrapped: Any) -> list[Any]:
    found = (one for one in wrapped.modules() if isinstance(one, DistributedDataParallel) and hasattr(one, "reducer"))
    return [one for one in found if one.static_graph or not one.find_unused_parameters]


def _names(ddp: Any, parameters: list[Any]) -> list[str]:
    names = {id(one): name for name, one in ddp.module.named_parameters()}
    return [names[id(one)] for one in parameters]
