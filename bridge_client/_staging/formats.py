"""Files of tensors, each made in two halves: a copy now, and later the bytes that its library would write."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import pickle
import sys
import types
from collections.abc import Mapping
from typing import Any, Callable

import torch

from bridge_client._staging.buffers import Buffers

# Writes the copy into a file.
Later = Callable[[Any], None]
# While it is patched, too.
_save: Any = torch.serialization.save


class Unfit(Exception):
    """The library is left to write it at once, or to say what is wrong with it."""


class _Pickled(Exception):
    pass


def of_torch(buffers: Buffers, value: Any) -> Later:
    """PyTorch itself pickles it now, so that all but the tensors is fixed, and each of those keeps its device."""
    twins: dict[int, Any] = {}
    copies, keys, pickled = list[tuple[torch.Tensor, torch.Tensor]](), dict[int, str](), io.BytesIO()

    def stand_in(register: Callable[[Any], Any], one: Any) -> Any:
        storage = getattr(one, "_untyped_storage", one)
        if (twin := twins.get(storage._cdata)) is None:
            source = torch.empty(0, dtype=torch.uint8, device=_known(storage.device)).set_(storage)
            copies.append((buffers.take(storage.nbytes(), source.device), source))
            twin = twins[storage._cdata] = copies[-1][0].untyped_storage()
        typed = twin if one is storage else torch.TypedStorage(wrap_storage=twin, dtype=one.dtype, _internal=True)
        tag, kind, keys[storage._cdata], _, count = register(typed)
        return tag, kind, keys[storage._cdata], torch.serialization.location_tag(storage), count

    def dump(file: Any, protocol: int, register: Callable[[Any], Any]) -> None:
        pickler = _Pickler(pickled, protocol)
        pickler.stand_in = functools.partial(stand_in, register)
        pickler.dump(value)
        raise _Pickled

    try:
        with contextlib.suppress(_Pickled):
            _save_with(dump, io.BytesIO())
        buffers.fill(copies)
    finally:
        # PyTorch leaves a cycle that leads here, and the originals may be all that a GPU has room for.
        copies.clear()
        value = None
    storages = {keys[place]: twin for place, twin in twins.items()}
    return functools.partial(_save_with, functools.partial(_replay, pickled.getvalue(), storages))


def length(later: Later) -> int:
    """Of what `of_torch` will write."""
    sink = _Sink()
    with torch.serialization.skip_data():
        later(sink)
    return sink.size


def of_safetensors(buffers: Buffers, tensors: Mapping[str, Any], metadata: Mapping[str, str] | None) -> Later:
    """The library keeps the GIL while it writes, and training would stand still. Its format is a header and bytes."""
    is_plain = all(type(one) in (torch.Tensor, torch.nn.Parameter) and one.is_contiguous() for one in tensors.values())
    is_text = all(isinstance(one, str) for one in (*tensors, *(metadata or {}), *(metadata or {}).values()))
    if not (is_plain and is_text) or len({one.untyped_storage().data_ptr() for one in tensors.values()}) < len(tensors):
        raise Unfit
    header: dict[str, Any] = {} if metadata is None else {"__metadata__": dict(metadata)}
    copies, end = [], 0
    # The widest first, so that each is aligned.
    for name, one in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        source = one.detach().reshape(-1).view(torch.uint8)
        copies.append((buffers.take(len(source), _known(one.device)), source))
        header[name] = {
            "dtype": _name_of(one.dtype),
            "shape": list(one.shape),
            "data_offsets": [end, end + len(source)],
        }
        end += len(source)
    buffers.fill(copies)
    text, contents = json.dumps(header).encode(), [buffer for buffer, _ in copies]
    text += b" " * (-len(text) % 8)

    def later(file: Any) -> None:
        file.write(len(text).to_bytes(8, "little") + text)
        for content in contents:
            file.write(content.numpy())

    return later


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    made = sys.modules["safetensors.torch"].save({"one": torch.empty(1, dtype=dtype, device="cpu")})
    entry = json.loads(made[8 : 8 + int.from_bytes(made[:8], "little")])["one"]
    if entry["shape"] != [1] or sys.byteorder != "little":
        raise Unfit
    return str(entry["dtype"])


def _known(device: torch.device) -> torch.device:
    if device.type not in ("cpu", "cuda"):
        raise Unfit
    return device


class _Pickler(pickle.Pickler):
    stand_in: Callable[[Any], Any]

    def persistent_id(self, one: Any) -> Any:
        return self.stand_in(one) if isinstance(one, (torch.TypedStorage, torch.UntypedStorage)) else None


def _replay(pickled: bytes, storages: Mapping[str, Any], file: Any, _: int, register: Callable[[Any], Any]) -> None:
    if [register(one)[2] for one in storages.values()] != list(storages):
        raise RuntimeError("this PyTorch does not name its storages by their order")
    file.write(pickled)


def _save_with(dump: Callable[[Any, int, Callable[[Any], Any]], None], file: Any) -> None:
    """`torch.save`, with `dump` in place of its pickler. That is given what registers a storage to be written."""

    class Pickler:
        persistent_id: Callable[[Any], Any]

        def __init__(self, file: Any, protocol: int) -> None:
            self._options = file, protocol

        def dump(self, _: object) -> None:
            dump(*self._options, self.persistent_id)

    _save(None, file, types.SimpleNamespace(__name__=__name__, Pickler=Pickler))


class _Sink:
    size = 0

    def write(self, content: Any) -> None:
        self.size += len(content)

    def seek(self, ahead: int, whence: int) -> None:
        self.size += ahead

    def flush(self) -> None:
        pass
