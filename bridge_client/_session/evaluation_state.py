"""What an evaluation has changed on one rank since its first batch: attributes, variables, weights and files.

It is kept whole or not at all. A part that was lost would silently leave out the batches before a stop.
"""

from __future__ import annotations

import contextlib
import io
import os
from multiprocessing.connection import Connection
from multiprocessing.managers import BaseProxy
from multiprocessing.queues import Queue, SimpleQueue
from multiprocessing.shared_memory import SharedMemory
from multiprocessing.sharedctypes import SynchronizedBase
from subprocess import Popen
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset, Sampler

from bridge_client._identity import evaluation as identity
from bridge_client._protocol.errors import BridgeError
from bridge_client._session.adapter import EvaluationAdapter
from bridge_client._state import code, contents, digests, generators, held, names
from bridge_client._state.architecture import saved_tensors
from bridge_client._state.attribute_state import OF_ANY_MODULE, AttributeState, Owner
from bridge_client._state.attributes import Attributes, is_a_source, put_tensor
from bridge_client._state.named import Named
from bridge_client._state.written import Written

# Of one attribute.
MAX_BYTES = 1 << 30
# Python's ways to hand data to another process.
_CHANNELS = (Popen, Connection, Queue, SimpleQueue, BaseProxy, SharedMemory, SynchronizedBase)


class Unfit(Exception):
    """Why the evaluation cannot be saved."""


class EvaluationState:
    """Made after the hooks for the start, which a resume runs again."""

    def __init__(self, adapter: EvaluationAdapter, written: Written) -> None:
        self._adapter, self._written, model = adapter, written, adapter.model
        # No checkpoint of the framework's has any of them.
        owners = {label: Owner(*one[:2]) for label, one in adapter.owners().items() if not one.is_trusted}
        named = self.named = Named(
            [*(one.value for one in owners.values()), *adapter.functions()], adapter.idle_hooks()
        )
        saved = adapter.saved_objects()
        self._attributes = AttributeState(
            model, lambda: {**owners, "the script": Owner(named.variables())}, saved, MAX_BYTES, adapter.is_sharded()
        )
        fields = {
            label: (one, Attributes(one, owners[label].skipped if label in owners else OF_ANY_MODULE, id).fields())
            for label, one in self._attributes.watched().items()
        }
        known = {*map(id, (*saved, *model.modules()))}
        values = {**identity.settings(fields, named, known), **adapter.settings(), "the working directory": os.getcwd()}
        self._texts = {name: os.fspath(one) for name, one in values.items() if isinstance(one, (str, os.PathLike))}
        self._texts.update(adapter.log_folders())
        self.settings = identity.spell({**values, **identity.of_the_layers(model)})
        self.weights = contents.checksums(model)
        every = {f"{name} of {label}": one for label, (_, own) in fields.items() for name, one in own.items()}
        known.update(id(one) for one, _ in fields.values())
        self._foreign = {name: one for name, one in every.items() if id(one) not in known and _is_foreign(one)}
        self._foreign_at_first = {name: digests.of(one) for name, one in self._foreign.items()}
        self._known, self._shared = known, list[str]()
        # Of a large value, the attributes' own check looks at some parts. Results may be filled in anywhere.
        self._named_values = {
            (label, name): (one, self._content(label, name, one))
            for label, (owner, own) in fields.items()
            for name, one in own.items()
            if type(one) not in digests.SCALARS and (type(owner) is held.Items or name.lstrip("_") in named.names)
        }
        written.batches_begin([*every.values(), *(one for name, one in self._texts.items() if " of " in name)])

    def capture(self, paths: set[str]) -> dict[str, Any]:
        """`paths` are those that it has written to."""
        changed: dict[str, list[str]] = {}
        for (label, name), (value, content) in self._named_values.items():
            changed.setdefault(label, []).extend([name] * (self._content(label, name, value) != content))
        self._attributes.will_be_put_back({"attributes": changed})
        attributes, model = self._attributes.capture(final=False), self._adapter.model
        foreign = {name: one for name, one in self._foreign.items() if digests.of(one) != self._foreign_at_first[name]}
        states = attributes["states"]
        plain = ((label, *item) for label, copies in attributes["attributes"].items() for item in copies.items())
        lost = [f"{name} of {label}" for label, name, copy in plain if not (copy or states.get((label, name)))]
        lost += [f"{name} of {label}" for (label, name), copy in states.items() if not copy]
        lost += [name for name, one in foreign.items() if not digests.is_plain(vars(one))]
        lost += self._shared
        lost += ["the hooks on the model's layers"] * bool(attributes["hooks"])
        if lost:
            raise Unfit(
                f"it changes {', '.join(dict.fromkeys(lost))}, which cannot be copied; gather results in lists, "
                f"tensors or TorchMetrics of up to {MAX_BYTES >> 30} GiB, and open files before the first batch"
            )
        # A forward pass may leave a sharded model with other parts than it found.
        now = self.weights if self._adapter.is_sharded() else contents.checksums(model)
        spelled = "\0".join(paths)
        return {
            "settings": self.settings,
            "places": {name: text for name, text in self._texts.items() if text and os.path.normpath(text) in spelled},
            "attributes": attributes,
            "foreign": {name: vars(one) for name, one in foreign.items()},
            "tensors": {
                name: one.detach()
                for name, one in saved_tensors(model).items()
                if now.get(name) != self.weights.get(name)
            },
            "framework": self._adapter.capture(),
            "random": generators.take(),
        }

    def objection(self, saved: dict[str, Any], files: list[Any]) -> str:
        """Why that capture is of no use to this evaluation, if so."""
        if changed := identity.differing(saved["settings"], self.settings):
            return f"it differs in {', '.join(changed[:6])}"
        if moved := [name for name, text in saved["places"].items() if self._texts.get(name) != text]:
            return f"its files would lie in two places, as {moved[0]} has changed; $REQUEUE_BRIDGE_RUN can name one"
        if path := self._written.spoiled(files):
            return f"{path} no longer has what it wrote there; keep the script from emptying that as it starts"
        return ""

    def restore(self, saved: dict[str, Any]) -> None:
        tensors = saved_tensors(self._adapter.model)
        with _InPlace():
            for name, one in saved["tensors"].items():
                put_tensor(tensors[name], one)
            lost = self._attributes.restore(saved["attributes"], goes_on=True)
        if lost:
            raise BridgeError(f"{', '.join(lost)} could not be restored")
        self.named.write_back()
        for name, fields in saved["foreign"].items():
            vars(self._foreign[name]).update(fields)
        self._adapter.restore(saved["framework"])
        generators.put(saved["random"])

    def _content(self, label: str, name: str, value: Any) -> object:
        def is_apart(one: Any) -> bool:
            if issubclass(type(one), _CHANNELS):
                # Nothing here shows what the other process has gathered.
                self._shared.append(f"{name} of {label}")
                return True
            return id(one) in self._known or _is_watched_otherwise(one)

        return contents.in_this_process(value, is_apart)


class _InPlace(TorchFunctionMode):
    """A tensor that a hook has made in inference mode can be filled only in that mode."""

    def __torch_function__(self, function: Any, kinds: Any, arguments: Any = (), keywords: Any = None) -> Any:
        fills = function in (torch.Tensor.__setitem__, torch.Tensor.copy_) and arguments[0].is_inference()
        with torch.inference_mode() if fills else contextlib.nullcontext():
            return function(*arguments, **(keywords or {}))


def _is_watched_otherwise(value: Any) -> bool:
    """Or not at all, since it belongs to the process, as a logger or a pool of threads does."""
    kind = type(value)
    home = str(kind.__module__).partition(".")[0]
    if home != "queue" and (home in (*digests.LIVE, "bridge_client", "weakref") or names.extends_lightning(kind)):
        return not issubclass(kind, dict)
    if issubclass(kind, io.IOBase):
        return not issubclass(kind, (io.StringIO, io.BytesIO))
    if digests.is_plain(value) or issubclass(kind, (dict, list, tuple)):
        return False
    is_data = isinstance(value, (Dataset, DataLoader, Sampler))
    return (
        is_data
        or home in ("torch", "transformers", "accelerate")
        or code.is_a_librarys(kind)
        or held.has_a_state(value)
    )


def _is_foreign(value: Any) -> bool:
    """An object of a library's, such as a meter. Those of Python and of the frameworks hold settings and caches."""
    if not (hasattr(value, "__dict__") and code.is_a_librarys(type(value))):
        return False
    return not (held.has_a_state(value) or is_a_source(value) or digests.is_plain(value))
