"""Plain attributes that change during a fit: noticing which did, and giving them to another process's objects."""

from __future__ import annotations

import collections
import contextlib
import inspect
import io
import itertools
import pickle
import re
from typing import Any, Callable, Optional

import torch

from bridge_client._state import digests

TIMING = re.compile(r"time|^_*t\d?$|tic$|start|began|elapsed|seconds")
# By name: whether it is still the object that it was, and its pickle. None for one that cannot be copied.
Copies = dict[str, Optional[tuple[bool, bytes]]]
_ITEMS = 128
# Of one attribute, which may be a copy of the best weights. Rank 0 may hold every rank's state during a save.
_MAX_BYTES, _MAX_BYTES_OF_A_RANK = 1 << 30, 16 << 20


class TooLarge(pickle.PicklingError):
    pass


class Bounded(io.BytesIO):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most:
            raise TooLarge
        return super().write(data)


def dumps(value: object, most: int) -> bytes:
    pickle.dump(value, buffer := Bounded(most))
    return buffer.getvalue()


class Unpickler(pickle.Unpickler):
    """A pickled tensor names its GPU, which may now be another rank's, or absent. Each comes to this rank's."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: torch.load(io.BytesIO(data), map_location=_restore_here, weights_only=False)
        return _here if (module, name) == ("torch", "device") else super().find_class(module, name)


def loads(data: bytes) -> Any:
    return Unpickler(io.BytesIO(data)).load()


def _here(*saved: Any) -> torch.device:
    if (device := torch.device(*saved)).type != "cuda":
        return device
    # A lone process may use several.
    is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    if is_alone and (device.index or 0) < torch.cuda.device_count():
        return device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")


def _restore_here(storage: Any, location: str) -> Any:
    return torch.serialization.default_restore_location(storage, str(_here(location)))


def signature(value: Any, depth: int = 0) -> Any:
    """Changes when the value does, within one process. Of a long list, some items are looked at."""
    if isinstance(value, (*digests.SCALARS, range)):
        return repr(value)
    if digests.is_array(value):
        return digests.of_array(value) if depth == 0 else id(value)
    if isinstance(value, (list, tuple, collections.deque)) and depth < 3:
        places = digests.spread(len(value), _ITEMS >> 3 * depth)
        return len(value), [signature(value[at], depth + 1) for at in places]
    if isinstance(value, (dict, set)) and depth < 3:
        items = itertools.islice(value.items() if isinstance(value, dict) else value, _ITEMS >> 3 * depth)
        return len(value), [signature(item, depth + 1) for item in items]
    return id(value)


def with_its_tensors(value: Any) -> Any:
    """A `signature` that also changes with a plain tensor in a list or dict, such as a running average."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    tensors = (item for item in itertools.islice(items, _ITEMS) if type(item) is torch.Tensor)
    return signature(value), list(map(digests.of_array, tensors))


class Attributes:
    """Of one object, against what they were when this was made."""

    def __init__(
        self, owner: object, skipped: frozenset[str] = frozenset(), sign: Callable[[Any], Any] = signature
    ) -> None:
        self.owner = owner
        self._skipped, self._sign = skipped, sign
        self._first = {name: (id(value), sign(value)) for name, value in self._fields().items()}
        self._numbers = {name for name, value in self._fields().items() if type(value) in (int, float)}

    def changed(self, only: tuple[type, ...] = (object,)) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._fields().items()
            if isinstance(value, only) and (name not in self._first or self._sign(value) != self._first[name][1])
        }

    def copies(self, ranks: int) -> Copies:
        """Of those that have changed."""
        # A strategy sets `forward` anew for each step.
        changed = {name: value for name, value in self.changed().items() if not inspect.ismethod(value)}
        kept: Copies = dict.fromkeys(changed)
        for name, value in changed.items():
            with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
                if digests.is_plain(value):
                    kept[name] = (
                        self.is_the_first(name),
                        dumps(value, _MAX_BYTES_OF_A_RANK if ranks > 1 else _MAX_BYTES),
                    )
        return kept

    def was_a_number(self, name: str) -> bool:
        return name in self._numbers

    def is_the_first(self, name: str) -> bool:
        """Whether the attribute is still the object that it was, which others may also hold."""
        return name in self._first and id(vars(self.owner)[name]) == self._first[name][0]

    def put(self, name: str, value: Any, in_place: bool) -> None:
        present: Any = vars(self.owner).get(name)
        in_place &= isinstance(value, type(present))
        if in_place and isinstance(present, (list, collections.deque, dict, set)):
            present.clear()
            (present.update if isinstance(present, (dict, set)) else present.extend)(value)
        elif in_place and digests.is_array(present) and present.shape == value.shape and hasattr(value, "__setitem__"):
            present[...] = value
        else:
            vars(self.owner)[name] = value

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.owner).items() if name not in self._skipped}
