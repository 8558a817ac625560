"""The script's variables. What a trainer's module keeps in attributes, a loop of one's own keeps in these.

Each scope is shown as an object, so that the rules for plain attributes hold for it: what has changed since the first
loop began is restored, or named.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, Callable, NamedTuple

import torch

from bridge_client._state import digests
from bridge_client._state.attribute_state import AttributeState, Owner, layers
from bridge_client._state.attributes import is_a_source
from bridge_client.loops.resumable import frames, liveness
from bridge_client.loops.resumable.frames import Frames

PART = "the script's variables"
_BY_NAME = "the object that requeue-bridge knows as"


class Shown:
    """Has a scope's variables as its attributes, for as long as they are looked at."""


class Scope(NamedTuple):
    values: dict[str, Any]
    write: Callable[[dict[str, Any]], object]
    # None for the globals of a module that is not running itself.
    frame: FrameType | None


def scopes(of: Frames) -> dict[str, Scope]:
    """By label, the outermost first."""
    found, running = dict[str, Scope](), of.now()
    for frame in running:
        name, module = frame.f_globals.get("__name__"), frame.f_globals
        label = "the script" if name in ("__main__", "__mp_main__") else f"the module {name}"
        if label not in found or not frames.is_a_call(frame):
            own = {name: one for name, one in list(module.items()) if not name.startswith("__")}
            found[label] = Scope(own, module.update, None if frames.is_a_call(frame) else frame)
        if frames.is_a_call(frame):
            label = f"{frame.f_code.co_name}()"
            label += "'" * sum(other.rstrip("'") == label for other in found)
            found[label] = Scope(frames.read(frame), functools.partial(frames.write, frame), frame)
    return found


class Variables:
    """Made as the first loop begins. `saved` are the objects that are kept in another way, by name."""

    def __init__(self, of: Frames, model: Any, saved: Mapping[str, Any], is_sharded: bool) -> None:
        self._frames, first = of, scopes(of)
        # A variable that the script points at one of these, as at another loss, is kept by that one's name.
        self._named = {
            f"{name} of {label}": one
            for label, scope in first.items()
            for name, one in scope.values.items()
            if callable(one) and _is_state(one)
        }
        self._named.update(saved)
        self._names = {id(one): name for name, one in self._named.items()}
        self._shown: dict[str, Shown] = {}
        # Those that were there at first. Of any later one, all is kept that the others do not hold.
        self._first = {*first}
        self._state: AttributeState | None = None
        with self._showing(only_live=False):
            # Not a method, which would make a cycle that keeps the model alive.
            owners = functools.partial(_owners, self._shown, _members_of_metrics(self._shown))
            self._state = self._attributes = AttributeState(model, owners, saved.values(), 0, is_sharded)

    def loop_begins(self) -> None:
        """What the script has made by now, it makes again in a resume, and others may hold it too."""
        with self._showing(only_live=False):
            self._attributes.watched()
            self._attributes.hooks_have_run()

    def take(self, most: int) -> dict[str, Any]:
        """With up to `most` bytes of each."""
        self._attributes.most = most
        with self._showing(only_live=True):
            kept = self._attributes.capture(final=False)
        # The model's modes and hooks are a part of their own.
        return {name: one for name, one in kept.items() if name not in ("hooks", "eval")}

    def put(self, kept: dict[str, Any]) -> list[str]:
        """Returns those that are not as they were."""
        with self._showing(only_live=True) as shown:
            lost = self._attributes.restore(kept, goes_on=True)
            for label, (scope, before) in shown.items():
                now = vars(self._shown[label])
                new = {name: one for name, one in now.items() if before.get(name, self) is not one}
                scope.write({name: self._named[one[1]] if _is_a_name(one) else one for name, one in new.items()})
        return lost

    def name_of(self, value: object) -> str:
        holders = (
            name for scope in scopes(self._frames).values() for name, one in scope.values.items() if one is value
        )
        return next(holders, "")

    @contextlib.contextmanager
    def undoing_flags(self) -> Iterator[None]:
        """Takes back the numbers that the block sets, in variables and in the script's own objects."""
        helpers = [vars(one) for one in self._attributes.watched().values() if not isinstance(one, Shown)]

        def look() -> list[Scope]:
            return [*scopes(self._frames).values(), *(Scope(dict(one), one.update, None) for one in helpers)]

        before = look()
        try:
            yield
        finally:
            for then, now in zip(before, look()):
                flags = {name: one for name, one in then.values.items() if isinstance(now.values.get(name), int)}
                if undone := {name: one for name, one in flags.items() if now.values[name] is not one}:
                    now.write(undone)

    @contextlib.contextmanager
    def _showing(self, only_live: bool) -> Iterator[dict[str, tuple[Scope, dict[str, Any]]]]:
        found, held = {}, set[int]()
        for label, scope in scopes(self._frames).items():
            names = liveness.live(scope.frame) if only_live and scope.frame else scope.values
            values = {name: one for name, one in scope.values.items() if name in names and _is_state(one)}
            if label not in self._first:
                values = {name: one for name, one in values.items() if not self._is_given(scope, name, held)}
            held.update(id(one) for one in values.values() if type(one) not in digests.SCALARS)
            for name, one in values.items():
                if self._names.get(id(one), own := f"{name} of {label}") != own:
                    values[name] = _BY_NAME, self._names[id(one)]
            vars(self._shown.setdefault(label, Shown())).update(values)
            found[label] = scope, values
        try:
            yield found
        finally:
            for shown in self._shown.values():
                vars(shown).clear()

    def _is_given(self, scope: Scope, name: str, held: set[int]) -> bool:
        """Whether the caller gives it again, maybe as the user has since edited it; or another scope has it."""
        value, code = scope.values[name], scope.frame and scope.frame.f_code
        is_an_argument = code is not None and name not in (*liveness.assigned(code), *code.co_freevars)
        if type(value) in digests.SCALARS or id(value) in self._names:
            return is_an_argument
        return id(value) in held or is_a_source(value) or (self._state is not None and self._state.has_seen(value))


def _owners(shown: dict[str, Shown], others: dict[str, Owner]) -> dict[str, Owner]:
    return {**{label: Owner(one, is_passing=True) for label, one in shown.items()}, **others}


def _members_of_metrics(shown: dict[str, Shown]) -> dict[str, Owner]:
    """They have the sums of a collection."""
    found = ((f"{name} of {label}", one) for label, scope in shown.items() for name, one in vars(scope).items())
    members = (layers(label, one) for label, one in found if digests.is_from("torchmetrics", one))
    return {label: member for some in members for label, member in some.items()}


def _is_a_name(value: object) -> bool:
    return type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] == _BY_NAME


def _is_state(value: object) -> bool:
    is_ours = str(type(value).__module__).startswith("bridge_client.")
    return not (is_ours or inspect.ismodule(value) or isinstance(value, (type, torch.device)))
