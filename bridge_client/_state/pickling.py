"""Pickles of bounded size, whose tensors come to the device of the rank that reads them."""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import pickle
import types
from collections.abc import Iterator
from typing import Any

# What pickling raises for a value that it cannot take.
UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError)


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
    Pickler(buffer := Bounded(most)).dump(value)
    return buffer.getvalue()


class Pickler(pickle.Pickler):
    """Also takes a function that another has made, as libraries put them on layers. Its code stays in its source."""

    # A copy of a closure would lead to copies of the live objects in it.
    takes_closures = False

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not types.FunctionType or ".<locals>." not in value.__qualname__:
            return NotImplemented
        if value.__closure__ and not self.takes_closures:
            return NotImplemented
        home = value.__module__, value.__qualname__.partition(".<locals>.")[0]
        if (body := value.__code__) not in (bodies := list(_bodies(_outer(*home).__code__))):
            return NotImplemented
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        return _function, (home, bodies.index(body), body.co_name, held, value.__defaults__, value.__kwdefaults__)


def _outer(module: str, name: str) -> Any:
    return inspect.unwrap(functools.reduce(getattr, name.split("."), importlib.import_module(module)))  # type: ignore[arg-type]


def _bodies(body: types.CodeType) -> Iterator[types.CodeType]:
    for inner in (one for one in body.co_consts if isinstance(one, types.CodeType)):
        yield inner
        yield from _bodies(inner)


def _function(home: tuple[str, str], at: int, name: str, held: list[Any], defaults: Any, keywords: Any) -> Any:
    """Checkpoints name this function."""
    outer = _outer(*home)
    if (body := list(_bodies(outer.__code__))[at]).co_name != name:
        raise pickle.UnpicklingError(f"{home[1]} has changed since the checkpoint")
    made = types.FunctionType(body, outer.__globals__, name, defaults, tuple(map(types.CellType, held)))
    made.__qualname__, made.__kwdefaults__ = f"{home[1]}.<locals>.{name}", keywords
    return made


class Unpickler(pickle.Unpickler):
    """A pickled tensor names its GPU, which may now be another rank's, or absent. Each comes to this rank's."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _storage_here
        return _here if (module, name) == ("torch", "device") else super().find_class(module, name)


def loads(data: bytes) -> Any:
    return Unpickler(io.BytesIO(data)).load()


def _here(*saved: Any) -> Any:
    import torch

    if (device := torch.device(*saved)).type != "cuda":
        return device
    # A lone process may use several.
    is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    if is_alone and (device.index or 0) < torch.cuda.device_count():
        return device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")


def storage_to_here(storage: Any, location: str) -> Any:
    """As `map_location`."""
    import torch

    return torch.serialization.default_restore_location(storage, str(_here(location)))


def _storage_here(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), map_location=storage_to_here, weights_only=False)
