"""The parts that a script has passed, by kind, and without the wrappers that libraries put around them."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from bridge_client._protocol.errors import BridgeError
from bridge_client._state import generators, instances
from bridge_client._state.attributes import is_a_source
from bridge_client._state.optimizers import parameters_of
from bridge_client._state.pickling import TooLarge, dumps
from bridge_client.loops.resumable import trees
from bridge_client.loops.resumable.given import is_a, is_a_fabric, is_an_accelerator

# By package and class, where each wrapper keeps what the script has made.
_WRAPPERS = {
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "DataParallel"): "module",
    ("torch", "OptimizedModule"): "_orig_mod",
    ("lightning", "_FabricModule"): "_original_module",
    ("lightning", "_FabricOptimizer"): "optimizer",
    ("accelerate", "AcceleratedOptimizer"): "optimizer",
    ("accelerate", "AcceleratedScheduler"): "scheduler",
}
# Of a part whose state is noted as each epoch begins.
_SMALL_BYTES = 1 << 20


class Modules(torch.nn.Module):
    """Stands for the one model that a trainer has. Its own parameters are those that only an optimizer knows."""


class Parts:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.model, self.wrapped = Modules(), Modules()
        self.modules: dict[str, Any] = {}
        self.optimizers: dict[str, Any] = {}
        self.generators: dict[str, Any] = {}
        # Loaders, samplers and data sets.
        self.sources: dict[str, Any] = {}
        self.others: dict[str, Any] = {}
        self.fabric: Any = next(filter(is_a_fabric, given.values()), None)
        # As the script holds them.
        self.given = dict(given)
        self._seen: set[int] = set()
        self._large: set[str] = set()
        self.gather()

    def gather(self) -> None:
        """Safe to repeat: an accelerator may have prepared more since."""
        for accelerator in list(filter(is_an_accelerator, self.given.values())):
            self.given = {**self.given, **_prepared(accelerator), **self.given}
        for name, part in self.given.items():
            self._add(name, part)
        # A wrapper's `state_dict` often leaves out the optimizer that does its work.
        for name, part in (*self.optimizers.items(), *self.others.items()):
            for field, inner in {} if isinstance(part, LRScheduler) else dict(getattr(part, "__dict__", {})).items():
                if isinstance(inner, torch.optim.Optimizer):
                    self._add(f"{name}.{field}", inner)
        self._find_the_ddp()
        held = {*map(id, self.model.parameters())}
        for name, optimizer in self.optimizers.items():
            for at, one in enumerate(parameters_of(optimizer)):
                if id(one) not in held:
                    held.add(id(one))
                    self.model._parameters[f"parameter {at} of {name}"] = one
        self.is_sharded = any(map(trees.is_distributed, self.model.parameters())) or any(
            is_a(one, "torch", "FullyShardedDataParallel") for one in self.wrapped.modules()
        )

    @property
    def schedulers(self) -> list[Any]:
        return [one for one in self.others.values() if isinstance(one, LRScheduler)]

    def by_name(self) -> dict[str, Any]:
        """All that is saved with them, and that the script may refer to."""
        found = {f"{name} as given": one for name, one in self.given.items()}
        found.update({**self.optimizers, **self.generators, **self.others})
        found.update((f"layer {path}", one) for path, one in self.wrapped.named_modules())
        found.update((f"layer {path} unwrapped", one) for path, one in self.model.named_modules())
        found.update((f"parameter {path}", one) for path, one in self.model.named_parameters())
        for name, optimizer in self.optimizers.items():
            found.update((f"group {at} of {name}", one) for at, one in enumerate(optimizer.param_groups))
        return found

    def heavy(self) -> dict[str, Any]:
        """Those that are loaded only where they have changed. Of a ZeRO optimizer, the one inside has the state."""
        whole = {name: one for name, one in self.optimizers.items() if not hasattr(one, "consolidate_state_dict")}
        loose = {"_parameters": _Loose(self.model._parameters)} if self.model._parameters else {}
        return {**self.modules, **loose, **whole}

    def require_states(self) -> None:
        """A save must not be the first to find that one fails."""
        before = generators.take(given=self.generators)
        for name, part in {**self.heavy(), **self.others, **self.sources}.items():
            try:
                if not isinstance(part, torch.utils.data.DataLoader):
                    pickle.dumps(trees.mapped(part.state_dict(), lambda *_: None))
            except Exception as error:
                raise BridgeError(
                    f"Resumable cannot save {name}, a {type(part).__name__} ({type(error).__name__}: {error}); "
                    "have its state_dict() return tensors and plain data"
                ) from error
        generators.put(before, given=self.generators)

    # What is cheap to take

    def rates(self) -> dict[str, Any]:
        """The optimizers' settings."""
        return {
            name: [{key: one for key, one in group.items() if key != "params"} for group in optimizer.param_groups]
            for name, optimizer in self.optimizers.items()
        }

    def put_rates(self, saved: Mapping[str, Any]) -> None:
        for name in self.optimizers.keys() & saved.keys():
            for group, settings in zip(self.optimizers[name].param_groups, saved[name]):
                group.update(settings)

    def small_states(self) -> dict[str, bytes]:
        found = {}
        for name in self.others.keys() - self._large:
            with contextlib.suppress(TooLarge):
                self._large.add(name)
                state = self.others[name].state_dict()
                if sum(one.nbytes for one in trees.tensors(state).values()) <= _SMALL_BYTES:
                    found[name] = dumps(state, _SMALL_BYTES)
                    self._large.remove(name)
        return found

    def _find_the_ddp(self) -> None:
        """An accelerator lists a model without it, and a script may pass one so."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            paths, known = (
                {id(one): path for path, one in self.model.named_modules()},
                {*map(id, self.wrapped.modules())},
            )
            unknown = (one for one in instances.of(DistributedDataParallel) if id(one) not in known)
            found = {paths.get(id(unwrapped(one))): one for one in unknown if hasattr(one, "reducer")}
            self.wrapped._modules.update((f"around {path}", found[path]) for path in paths.values() if path in found)

    def _add(self, name: str, part: Any) -> None:
        inner = unwrapped(part)
        if isinstance(inner, torch.nn.Module) and inner is not part:
            # The script may have passed the model both with and without its wrapper.
            self.wrapped._modules[name] = part
        if id(inner) in self._seen or is_a_fabric(part):
            return
        self._seen.add(id(inner))
        if is_a(inner, "deepspeed", "DeepSpeedEngine"):
            raise BridgeError(
                f"Resumable cannot save {name}, since DeepSpeed's engine saves only in its own way; "
                "call its save_checkpoint() through DistributedBridge, or give the agent --checkpoints"
            )
        if isinstance(inner, torch.nn.Module):
            self.modules[name] = self.model._modules[name] = inner
            self.wrapped._modules[name] = part
        elif isinstance(inner, torch.optim.Optimizer):
            self.optimizers[name] = inner
        elif generators.is_generator(inner):
            self.generators[name] = inner
        elif is_a_source(inner):
            self.sources[name] = inner
        else:
            self.others[name] = _Accumulation(inner) if is_an_accelerator(inner) else inner


def unwrapped(part: Any) -> Any:
    field = next((field for kind, field in _WRAPPERS.items() if is_a(part, *kind)), None)
    return part if field is None else unwrapped(getattr(part, field))


def _prepared(accelerator: Any) -> dict[str, Any]:
    def numbered(kind: str, objects: list[Any]) -> Iterator[tuple[str, Any]]:
        return ((f"accelerator.{kind}" + f"_{at}" * bool(at), one) for at, one in enumerate(objects) if one is not None)

    kinds = {
        "model": accelerator._models,
        "optimizer": accelerator._optimizers,
        "scheduler": accelerator._schedulers,
        "scaler": [accelerator.scaler],
        "loader": accelerator._dataloaders,
        "registered": accelerator._custom_objects,
    }
    return {name: one for kind, objects in kinds.items() for name, one in numbered(kind, objects)}


class _Accumulation:
    """An accelerator counts the batches of a step."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._accelerator.step, "sync_gradients": self._accelerator.sync_gradients}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._accelerator.step, self._accelerator.sync_gradients = state["step"], state["sync_gradients"]


class _Loose:
    """Parameters that are in no module."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters = parameters

    def state_dict(self) -> dict[str, Any]:
        return {name: one.detach() for name, one in self._parameters.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() & self._parameters.keys():
            self._parameters[name].data.copy_(state[name])
