"""The script's variables. What a trainer's module keeps in attributes, a loop of one's own keeps in these.

Each scope is shown as an object, so that the rules for plain attributes hold for it: what has changed since the first
loop began is restored, or named.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch

from bridge_client._state import digests, reach
from bridge_client._state.attribute_state import AttributeState, Owner, layers
from bridge_client._state.attributes import is_a_source
from bridge_client._state.pickling import loads
from bridge_client.loops.resumable import liveness, scopes
from bridge_client.loops.resumable.foreign import Foreign
from bridge_client.loops.resumable.frames import Frames
from bridge_client.loops.resumable.scopes import Scope

PART = "the script's variables"
# Among the saved objects.
STATE = "run.state"
_NUMBERS = (bool, int, float)
_BY_NAME = "the object that requeue-bridge knows as"


class Shown:
    """Has a scope's variables as its attributes, for as long as they are looked at."""


class Variables:
    """Made as the first loop begins. `saved` are the objects that are kept in another way, by name."""

    def __init__(self, of: Frames, model: Any, saved: Mapping[str, Any], is_sharded: bool) -> None:
        self._frames, first = of, scopes.running(of)
        self._of_the_state = saved[STATE].values()
        self._further = scopes.Further(first)
        # A variable that the script points at one of these, as at another loss, is kept by that one's name.
        named = {f"{name} of {label}": one for label, scope in first.items() for name, one in scope.values.items()}
        named = {**{name: one for name, one in named.items() if callable(one) and _is_state(one)}, **saved}
        self._named = {name: _reference(one) for name, one in named.items()}
        self._names = {id(one): name for name, one in named.items()}
        self._shown: dict[str, Shown] = {}
        # Those that were there at first. Of any later one, all is kept that the others do not hold.
        self._first = {*first, *self._further.now()}
        with self._showing(only_live=False):
            # Not a method, which would make a cycle that keeps the model alive.
            owners = functools.partial(_owners, self._shown, _members_of_metrics(self._shown))
            self._attributes = AttributeState(model, owners, saved.values(), 0, is_sharded)
            self._foreign = Foreign(model, {*map(id, saved.values())}, self._objects())

    def loop_begins(self) -> None:
        """What the script has made by now, it makes again in a resume, and others may hold it too."""
        with self._showing(only_live=False):
            self._attributes.watched()
            self._attributes.hooks_have_run()

    def take(self, most: int, is_a_mark: bool = False) -> dict[str, Any]:
        """With up to `most` bytes of each."""
        self._attributes.most = most
        with self._showing(only_live=True):
            kept = self._attributes.capture(final=False)
            self._attributes.will_be_put_back(kept)
            changed = {} if is_a_mark else self._foreign.changes(self._objects(), most)
            spare = {
                (label, name): (self._attributes.is_made_again(label, name), self._foreign.copy(one, most))
                for label, shown in self._shown.items()
                for name, one in vars(shown).items()
                if kept["attributes"].get(label, {}).get(name, True) is None
            }
        # The model's modes and hooks are a part of their own.
        return {
            **{name: one for name, one in kept.items() if name not in ("hooks", "eval")},
            "foreign": changed,
            "spare": spare,
        }

    def put(self, kept: dict[str, Any]) -> list[str]:
        """Returns those that are not as they were."""
        with self._showing(only_live=True) as shown:
            lost = self._attributes.restore(kept, goes_on=True)
            self._attributes.will_be_put_back(kept)
            # A library's object that the loop had made, and that the way back has not made again.
            for (label, name), (is_made_again, copy) in kept["spare"].items():
                if copy is not None and label in shown and (f"{name} of {label}" in lost or not is_made_again):
                    vars(self._shown[label])[name] = loads(copy)
                    lost = [one for one in lost if one != f"{name} of {label}"]
            lost += [name for name in self._foreign.put(self._objects(), kept["foreign"]) if name not in lost]
            for label, (scope, before) in shown.items():
                new = {name: one for name, one in vars(self._shown[label]).items() if before.get(name, self) is not one}
                scope.write({name: self._named[one[1]]() if _is_a_name(one) else one for name, one in new.items()})
        return lost

    def numbers(self) -> dict[str, dict[str, Any]]:
        """The least of `take`, at a fraction of its cost: those that the running code sets."""
        return {
            label: {name: one for name in liveness.assigned(frame.f_code) if type(one := values.get(name)) in _NUMBERS}
            for label, (values, _, frame) in scopes.running(self._frames).items()
            if frame is not None
        }

    def put_numbers(self, numbers: dict[str, dict[str, Any]], kept: dict[str, Any]) -> None:
        """Only those that had changed by the time of what was `kept`: the user may have edited another."""
        for label, scope in scopes.running(self._frames).items():
            changed = kept["attributes"].get(label, {})
            scope.write({name: one for name, one in numbers.get(label, {}).items() if name in changed})

    def iterators(self) -> list[str]:
        """Those whose place no resume could restore."""
        with self._showing(only_live=True):
            return [
                name for one in self._shown.values() for name, value in vars(one).items() if reach.is_running(value)
            ]

    def name_of(self, value: object) -> str:
        holders = (
            name
            for scope in scopes.running(self._frames).values()
            for name, one in scope.values.items()
            if one is value
        )
        return next(holders, "")

    @contextlib.contextmanager
    def undoing_flags(self) -> Iterator[None]:
        """Takes back the numbers that the block sets, in variables and in the script's own objects."""
        helpers = [vars(one) for one in self._attributes.watched().values() if not isinstance(one, Shown)]

        def look() -> list[Scope]:
            return [*scopes.running(self._frames).values(), *(Scope(dict(one), one.update) for one in helpers)]

        before = look()
        try:
            yield
        finally:
            for then, now in zip(before, look()):
                flags = {name: one for name, one in then.values.items() if isinstance(now.values.get(name), int)}
                if undone := {name: one for name, one in flags.items() if now.values[name] is not one}:
                    now.write(undone)

    def _objects(self) -> dict[str, Any]:
        """All that the scopes and their helpers hold, and `run.state` does not."""
        owners, kept = self._attributes.watched().items(), {*map(id, self._of_the_state)}
        values = ((f"{name} of {label}", one) for label, owner in owners for name, one in vars(owner).items())
        return {name: one for name, one in values if id(one) not in kept}

    def _name(self, value: object) -> str | None:
        name = self._names.get(id(value))
        return name if name is not None and self._named[name]() is value else None

    @contextlib.contextmanager
    def _showing(self, only_live: bool) -> Iterator[dict[str, tuple[Scope, dict[str, Any]]]]:
        found, held = {}, set[int]()
        for label, scope in {**self._further.now(), **scopes.running(self._frames)}.items():
            names = liveness.live(scope.frame) if only_live and scope.frame else scope.values
            values = {name: one for name, one in scope.values.items() if name in names and _is_state(one)}
            if label not in self._first:
                values = {name: one for name, one in values.items() if not self._is_given(scope, name, held)}
            held.update(id(one) for one in values.values() if type(one) not in digests.SCALARS)
            for name, one in values.items():
                if (known_as := self._name(one)) not in (None, f"{name} of {label}"):
                    values[name] = _BY_NAME, known_as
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
        if type(value) in digests.SCALARS or self._name(value):
            return is_an_argument
        return id(value) in held or is_a_source(value) or self._attributes.has_seen(value)


def _owners(shown: dict[str, Shown], others: dict[str, Owner]) -> dict[str, Owner]:
    return {**{label: Owner(one, is_passing=True) for label, one in shown.items()}, **others}


def _members_of_metrics(shown: dict[str, Shown]) -> dict[str, Owner]:
    """They have the sums of a collection."""
    found = ((f"{name} of {label}", one) for label, scope in shown.items() for name, one in vars(scope).items())
    members = (layers(label, one) for label, one in found if digests.is_from("torchmetrics", one))
    return {label: member for some in members for label, member in some.items()}


def _reference(value: object) -> Callable[[], Any]:
    """A weak one where it can be, since the script may delete a second model to make room."""
    with contextlib.suppress(TypeError):
        return weakref.ref(value)
    return lambda: value


def _is_a_name(value: object) -> bool:
    return type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] == _BY_NAME


def _is_state(value: object) -> bool:
    is_ours = str(type(value).__module__).startswith("bridge_client.")
    return not (is_ours or inspect.ismodule(value) or isinstance(value, (type, torch.device)))
