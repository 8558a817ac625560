"""The random generators of Python, NumPy and PyTorch, with their states as values that fit JSON."""

from __future__ import annotations

import contextlib
import importlib
import random
import sys
from collections.abc import Collection
from typing import Any, Protocol


class Generator(Protocol):
    # A state fits only a generator of the same kind.
    kind: str

    def read(self) -> Any: ...

    def write(self, state: Any) -> None: ...

    def seed(self, seed: int) -> None: ...


class _OfPython:
    kind = "random.Random"

    def __init__(self, source: Any) -> None:
        self._source = source

    def read(self) -> Any:
        return self._source.getstate()

    def write(self, state: Any) -> None:
        version, words, next_gauss = state
        self._source.setstate((version, tuple(words), next_gauss))

    def seed(self, seed: int) -> None:
        self._source.seed(seed)


class _OfNumPy:
    def __init__(self, source: Any) -> None:
        self._source = source
        self._is_legacy = hasattr(source, "get_state")
        self._algorithm = self.read()["bit_generator"]
        self.kind = f"numpy {'RandomState' if self._is_legacy else 'Generator'} {self._algorithm}"

    def read(self) -> Any:
        return _listed(self._source.get_state(legacy=False) if self._is_legacy else self._source.bit_generator.state)

    def write(self, state: Any) -> None:
        if self._is_legacy:
            self._source.set_state(state)
        else:
            self._source.bit_generator.state = state

    def seed(self, seed: int) -> None:
        make = getattr(sys.modules["numpy.random"], self._algorithm, None) or type(self._source.bit_generator)
        self.write(make(seed).state)


class _OfTorch:
    def __init__(self, source: Any) -> None:
        self._source = source
        self.kind = f"torch.Generator {source.device.type}"

    def read(self) -> Any:
        return bytes(self._source.get_state().tolist()).hex()

    def write(self, state: Any) -> None:
        torch = sys.modules["torch"]
        self._source.set_state(torch.tensor(list(bytes.fromhex(state)), dtype=torch.uint8, device="cpu"))

    def seed(self, seed: int) -> None:
        self._source.manual_seed(seed)


def given(source: object) -> Generator:
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    if isinstance(source, random.Random) and not isinstance(source, random.SystemRandom):
        return _OfPython(source)
    if numpy and isinstance(source, (numpy.Generator, numpy.RandomState)):
        return _OfNumPy(source)
    if torch and isinstance(source, torch.Generator):
        return _OfTorch(source)
    raise TypeError(
        f"keep_random_state() cannot keep a {type(source).__name__}; pass each random.Random, NumPy Generator or "
        "RandomState, or torch.Generator as an argument of its own. The libraries' global generators need none"
    )


def of_the_process() -> dict[str, Generator]:
    """The global ones, of the libraries that are in use."""
    found: dict[str, Generator] = {"python": _OfPython(random)}
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = _OfNumPy(numpy)
    if torch := sys.modules.get("torch"):
        found["torch"] = _OfTorch(torch.default_generator)
    if torch and torch.cuda.is_initialized():
        # The current GPU comes first, since a rank may have another number on its next node.
        gpus, current = list(torch.cuda.default_generators), torch.cuda.current_device()
        found.update((f"cuda {at}", _OfTorch(one)) for at, one in enumerate([gpus.pop(current), *gpus]))
    return found


def bring_in(names: Collection[str]) -> None:
    """Load what an earlier process had in use. This one may come to it only later, too late for its state."""
    for name, module in (("numpy", "numpy.random"), ("torch", "torch")):
        if name in names:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
    # PyTorch holds a seed back until CUDA starts, and it would then replace the state.
    if "cuda 0" in names and (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        torch.cuda.init()


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _listed(part) for name, part in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
