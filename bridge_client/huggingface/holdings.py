"""What the trainer, its callbacks and its model hold: plain attributes, and objects that have a state."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import pickle
import re
import types
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from transformers import EarlyStoppingCallback
from transformers.trainer import Trainer

from bridge_client._state import code, digests, names, randomness
from bridge_client._state.attributes import TIMING, Attributes, Copies, dumps, loads
from bridge_client.huggingface import files
from bridge_client.huggingface.tensors import put

# A flag of this name tells of the signal that ended the attempt before.
_OF_A_SIGNAL = re.compile(
    r"(?<!as)sig(?!moid)|preempt|interrupt|terminat|requeue|stop(?!_?grad)|exit|kill|requested|received|warned", re.I
)
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
_MAX_BYTES = 1 << 30
_SAMPLED = 4096


class Holdings:
    """Made before the first hook runs. Only what has changed since is kept."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._owners: dict[str, Attributes] = {}
        # The trainer saves these.
        optimizers = (trainer.optimizer, getattr(trainer.optimizer, "optimizer", None), trainer.lr_scheduler)
        model = (trainer.model_wrapped, *trainer.model.modules(), *trainer.model.parameters())
        self._known = {id(one) for one in (*optimizers, *model, trainer, trainer.args)}
        self._known.update(map(id, trainer.callback_handler.callbacks))
        self._skipped: dict[str, frozenset[str]] = {}
        self._seen = {*self._known}
        self._of_the_signal: set[tuple[str, str]] = set()
        self._add("the trainer", trainer, _trainers_names() - {"compute_loss_func"})
        for name, part in trainer.model.named_modules():
            self._add(f"the model's {name}" if name else "the model", part, _OF_ANY_MODULE)
        counts = Counter[str]()
        for one in trainer.callback_handler.callbacks:
            kind = type(one)
            if kind is EarlyStoppingCallback or not kind.__module__.startswith(("transformers.", "bridge_client.")):
                counts[kind.__name__] += 1
                self._add(f"{kind.__name__} {counts[kind.__name__]}", one, frozenset())
        self._first = {place: (id(one), _signature(one)) for place, one in self._objects().items()}

    def _add(self, label: str, owner: object, skipped: frozenset[str]) -> None:
        self._owners[label], self._skipped[label] = Attributes(owner, skipped), skipped
        for name, value in vars(owner).items():
            # Such as a running average, a meter or a loss with a schedule. A data set may cache all its samples.
            is_a_helper = _is_the_scripts(value) and not (
                hasattr(type(value), "__len__") or isinstance(value, Iterable)
            )
            if is_a_helper and name not in skipped and id(value) not in self._seen:
                self._seen.add(id(value))
                self._add(f"{name} of {label}", value, _OF_ANY_MODULE)

    def _objects(self) -> dict[tuple[str, str], Any]:
        return {
            (label, name): value
            for label, one in self._owners.items()
            for name, value in vars(one.owner).items()
            if name not in self._skipped[label] and _has_a_state(value)
            if not self._known.issuperset(map(id, _tensors(value) or [value]))
        }

    @contextlib.contextmanager
    def around_a_handler(self) -> Iterator[None]:
        """What the script's signal handler sets would end the next attempt too, whatever its name."""
        before = {label: dict(vars(one.owner)) for label, one in self._owners.items()}
        try:
            yield
        finally:
            for label, fields in before.items():
                now = vars(self._owners[label].owner)
                self._of_the_signal.update((label, name) for name in now if now[name] is not fields.get(name))

    def attributes(self) -> dict[str, Copies]:
        found = {}
        for label, owner in self._owners.items():
            copies = owner.copies(self._trainer.args.world_size).items()
            if kept := {name: copy for name, copy in copies if self._counts(label, name, copy is not None)}:
                found[label] = kept
        return found

    def _counts(self, label: str, name: str, has_a_copy: bool) -> bool:
        """A library's model has private attributes, and its layers have caches, which are that library's business."""
        owner = self._owners[label].owner
        if (label, name) in self._of_the_signal:
            return False
        if isinstance(owner, torch.nn.Module) and owner is not self._trainer.model and not _is_the_scripts(owner):
            return has_a_copy and not name.startswith("_")
        return not (hasattr(owner, "save_pretrained") and name.startswith("_"))

    def states(self) -> dict[tuple[str, str], bytes | None]:
        """None for one that cannot be copied."""
        found: dict[tuple[str, str], bytes | None] = {}
        for place, one in self._objects().items():
            # A list that is new, or has other items, is among the plain attributes.
            is_plain = _tensors(one) and place[1] in self._owners[place[0]].changed() and digests.is_plain(one)
            if is_plain or self._first.get(place) == (id(one), _signature(one)):
                continue
            # A sharded module's `state_dict()` is an exchange between ranks.
            if isinstance(one, torch.nn.Module) and files.is_sharded(self._trainer):
                found[place] = None
            else:
                # No hook makes a new one again for a train() that had finished.
                whole = None if place in self._first else _dumps((True, one))
                found[place] = whole or _dumps((False, _state_of(one)))
        return found

    def callbacks_that_lack(self, kept: dict[str, Any]) -> list[Any]:
        """Those that had made something of which no copy was kept, such as an open file."""
        lacking = (
            self._owners[label].owner
            for label, copies in kept["attributes"].items()
            if label in self._owners
            for name, copy in copies.items()
            if copy is None and not kept.get("states", {}).get((label, name))
            if vars(self._owners[label].owner).get(name) is None
        )
        ids = {*map(id, lacking)}
        return [one for one in self._trainer.callback_handler.callbacks if id(one) in ids]

    def restore(self, kept: dict[str, Any], goes_on: bool) -> list[str]:
        """Returns those that are not as they were. Where training `goes_on`, the hooks for its start have run."""
        states = kept.get("states", {})
        restored = {place for place, copy in states.items() if copy and self._put(*place, *loads(copy))}
        lost = [
            f"{name} of {label}" for label, name in states if label in self._owners and (label, name) not in restored
        ]
        for label, copies in kept["attributes"].items():
            if (owner := self._owners.get(label)) is None:
                continue
            # A file that was opened again is as good as it was.
            remade = owner.changed() if goes_on else {}
            missing = [name for name, copy in copies.items() if copy is None and (label, name) not in restored]
            lost += [f"{name} of {label}" for name in missing if name not in remade and (label, name) not in states]
            # A flag may say that the missing one has been made.
            is_whole = all(name in remade for name in missing)
            for name, copy in copies.items():
                if copy is None:
                    continue
                value = loads(copy[1])
                if goes_on and _is_of_the_attempt(name, value):
                    continue
                if is_whole or not isinstance(value, bool):
                    owner.put(name, value, in_place=copy[0])
        return lost

    def _put(self, label: str, name: str, is_whole: bool, copy: Any) -> bool:
        """`copy` is the whole object, or else its state."""
        if label not in self._owners:
            return False
        fields = vars(self._owners[label].owner)
        present: Any = fields.get(name)
        if not _has_a_state(present):
            fields.update({name: copy} if is_whole else {})
            return is_whole
        saved = _state_of(copy) if is_whole else copy
        if tensors := _tensors(present):
            for tensor, one in zip(tensors, saved):
                put(tensor, one)
            return len(tensors) == len(saved)
        if randomness.is_generator(present):
            randomness.write(present, saved)
        else:
            present.load_state_dict(saved)
        return True


def _is_of_the_attempt(name: str, value: Any) -> bool:
    """A signal's flag or a clock's reading, which would end the next attempt too."""
    if isinstance(value, bool):
        return bool(_OF_A_SIGNAL.search(name))
    is_named_so = TIMING.search(re.sub("sentiment|timestep", "", name))
    return bool(is_named_so) and (isinstance(value, float) or names.is_time(value))


def _is_the_scripts(value: object) -> bool:
    is_a_librarys = type(value).__module__.startswith(("transformers.", "accelerate.", "bridge_client."))
    return hasattr(value, "__dict__") and not is_a_librarys and code.is_own(type(value))


def _tensors(value: object) -> list[Any]:
    """A parameter, or the items of a list or dict of tensors. Training changes those in place."""
    if type(value) in (list, dict, OrderedDict):
        items: Any = value.values() if isinstance(value, dict) else value
        return list(items) if all(isinstance(one, torch.Tensor) for one in items) else []
    return [value] if issubclass(type(value), torch.nn.Parameter) else []


def _has_a_state(value: object) -> bool:
    kinds = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
    return issubclass(type(value), kinds) or randomness.is_generator(value) or bool(_tensors(value))


def _state_of(one: Any) -> Any:
    if tensors := _tensors(one):
        return [tensor.detach() for tensor in tensors]
    return randomness.read(one) if randomness.is_generator(one) else one.state_dict()


def _signature(one: Any) -> Any:
    """A teacher is large and stays as it is. A generator or an optimizer always counts as changed."""
    tensors = [*one.parameters(), *one.buffers()] if isinstance(one, torch.nn.Module) else _tensors(one) or None
    if tensors is None:
        return object()
    ready = [tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
    return [digests.sample(tensor) for tensor in ready[:: len(ready) // _SAMPLED + 1]]


def _dumps(value: object) -> bytes | None:
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return dumps(value, _MAX_BYTES)
    return None


@functools.cache
def _trainers_names() -> frozenset[str]:
    """Every attribute that the `Trainer` itself sets. A subclass's `self.epoch` is not its `self.state.epoch`."""
    found = {*dir(Trainer), "objective"}
    methods = (inspect.unwrap(one) for kind in Trainer.__mro__ for one in vars(kind).values() if callable(one))
    for method in methods:
        steps = list(dis.get_instructions(method)) if isinstance(method, types.FunctionType) else []
        for before, step in zip(steps, steps[1:]):
            # From Python 3.13, one instruction may load two names.
            loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
            if step.opname == "STORE_ATTR" and loaded == ("self",):
                found.add(step.argval)
    return frozenset(found)
