"""Objects in an owner's attributes that training changes in place: models, generators, tensors, helpers."""

from __future__ import annotations

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from bridge_client._protocol.fingerprints import digest
from bridge_client._state import contents, digests, generators
from bridge_client._state.architecture import saved_tensors
from bridge_client._state.attributes import MAX_HELPERS, is_a_source, is_the_users, leaves, put_tensor
from bridge_client._state.names import extends_lightning
from bridge_client._state.order import is_stateful

_SAMPLED, _LOOKED_AT = 4096, 128
_LISTS = (list, tuple, dict, OrderedDict)


class Items:
    """Shows the objects in a list or dict as attributes."""


class _Some(dict[str, Any]):
    """Some entries of a `state_dict`. Checkpoints name this class."""


def helper(value: Any, owner: object) -> object:
    """The object whose attributes are to be watched too, such as a running average or a meter; or None."""
    if type(value) in _LISTS and len(value) <= MAX_HELPERS:
        items = Items()
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        vars(items).update(
            (f"item {key!r}", one)
            for key, one in pairs
            if type(key) in (str, int) and not isinstance(one, torch.Tensor) and (has_a_state(one) or _is_own(one))
        )
        return items if vars(items) else None
    # What a library's layer keeps of its own kind, such as the object that allots an adapter's ranks.
    package = type(value).__module__.partition(".")[0]
    is_kindred = package == type(owner).__module__.partition(".")[0] and package not in ("torch", "builtins")
    is_plain = is_kindred and hasattr(value, "__dict__") and not (callable(value) or extends_lightning(type(value)))
    is_a_helper = _is_own(value) or _is_a_metric(value) or (is_plain and not hasattr(type(value), "__len__"))
    return value if is_a_helper else None


def keeps_no_caches(value: object) -> bool:
    """What a library's object changes in private is mostly a cache, and a metric's sums are not."""
    return is_the_users(value) or _is_a_metric(value)


def has_a_state(value: Any) -> bool:
    # The attributes of the user's own objects are watched one by one.
    is_a_librarys = is_stateful(value) and not (is_the_users(value) or is_a_source(value))
    kinds = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
    is_known = issubclass(type(value), kinds) or generators.is_generator(value) or bool(tensors(value))
    return is_known or (is_a_librarys and not extends_lightning(type(value)))


def tensors(value: Any) -> list[Any]:
    """A parameter, or the tensors in a list or dict."""
    if type(value) not in _LISTS:
        return [value] if issubclass(type(value), torch.nn.Parameter) else []
    items = value.values() if isinstance(value, dict) else value
    has_some = any(isinstance(one, torch.Tensor) for one in itertools.islice(items, _LOOKED_AT))
    return [one for one in items if isinstance(one, torch.Tensor)] if has_some else []


def state_of(one: Any) -> Any:
    if found := tensors(one):
        return [tensor.detach() for tensor in found]
    return generators.read(one) if generators.is_generator(one) else one.state_dict()


def size(one: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _all_tensors(one).values())


def smallest(one: Any, room: int) -> Any:
    """As `state_of`, with only so many bytes of tensors."""
    return _Some((name, tensor.detach().clone()) for name, tensor in that_fit(_all_tensors(one), room))


def that_fit(named: dict[str, Any], room: int) -> Iterator[tuple[str, Any]]:
    """The smallest first, since large ones are mostly constants."""
    for name, tensor in sorted(named.items(), key=lambda item: item[1].numel()):
        if (room := room - tensor.numel() * tensor.element_size()) >= 0:
            yield name, tensor


def put(present: Any, saved: Any) -> bool:
    """Returns whether the state has fitted."""
    if isinstance(saved, _Some):
        for name, tensor in _all_tensors(present).items():
            if name in saved:
                put_tensor(tensor, saved[name])
    elif found := tensors(present):
        for tensor, one in zip(found, saved):
            put_tensor(tensor, one)
        return len(found) == len(saved)
    elif generators.is_generator(present):
        generators.write(present, saved)
    else:
        present.load_state_dict(saved)
    return True


def signature(one: Any) -> Any:
    """A teacher is large and stays as it is. A generator or an optimizer always counts as changed."""
    if not (isinstance(one, torch.nn.Module) or tensors(one)):
        return object()
    # Of an embedding or a memory bank, training may change only a few numbers.
    return list(map(contents.checksum_if_readable, _some_tensors(one)))


def _some_tensors(one: Any) -> list[Any]:
    found = [*one.parameters(), *one.buffers()] if isinstance(one, torch.nn.Module) else tensors(one)
    ready = [digests.local_part(tensor) for tensor in found if not torch.nn.parameter.is_lazy(tensor)]
    return ready[:: len(ready) // _SAMPLED + 1]


def digest_of(one: Any) -> str:
    """The same in each process."""
    if isinstance(one, torch.nn.Module) or tensors(one):
        return digest(
            list(map(digests.sample if isinstance(one, torch.nn.Module) else digests.of_array, _some_tensors(one)))
        )
    return digests.of(state_of(one) if has_a_state(one) else one)


def memory_of(module: Any) -> set[int]:
    return {*map(address, saved_tensors(module).values())} - {0}


def aliases(value: Any, live: set[int]) -> bool:
    """Whether it holds tensors that change with a model, as those of a `state_dict()` do. A copy would not."""
    return bool(live) and any(isinstance(one, torch.Tensor) and address(one) in live for one in leaves(value))


def _is_a_metric(value: object) -> bool:
    return digests.is_from("torchmetrics", value)


def _is_own(value: Any) -> bool:
    """A data set may cache all its samples."""
    is_data = isinstance(value, (dict, list, tuple, set)) or digests.is_plain(value)
    return is_the_users(value) and not (is_data or is_a_source(value))


def _all_tensors(one: Any) -> dict[str, Any]:
    found: Iterable[tuple[object, Any]] = (
        saved_tensors(one).items() if isinstance(one, torch.nn.Module) else enumerate(tensors(one))
    )
    return {str(name): tensor for name, tensor in found}


def address(tensor: Any) -> int:
    """Where its storage begins; 0 for one that has none of its own, as a sparse, lazy or sharded one."""
    with contextlib.suppress(RuntimeError, ValueError):
        return int(tensor.untyped_storage().data_ptr())
    return 0
