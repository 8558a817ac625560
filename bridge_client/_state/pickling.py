"""Pickles of bounded size, whose tensors come to the device of the rank that reads them."""

from __future__ import annotations

import io
import pickle
from typing import Any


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


def _storage_here(data: bytes) -> Any:
    import torch

    def restore(storage: Any, location: str) -> Any:
        return torch.serialization.default_restore_location(storage, str(_here(location)))

    return torch.load(io.BytesIO(data), map_location=restore, weights_only=False)
