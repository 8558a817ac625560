"""What training changes outside any `state_dict`: attributes of the model, its layers and its callbacks.

Only what has changed since the first hook is kept, as the script builds the rest again.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Callable, NamedTuple

import torch

from bridge_client._state import held, reach
from bridge_client._state.attributes import (
    Attributes,
    Copies,
    closer_signature,
    copy_of,
    is_a_source,
    is_data,
    is_the_users,
)
from bridge_client._state.layers import Layers
from bridge_client._state.pickling import loads
from bridge_client._state.transient import is_a_signals_flag, is_transient

OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
# Of an attribute whose owner has a state of its own, in which the large ones mostly are.
_SMALL_BYTES = 4 << 20


class Owner(NamedTuple):
    """An object whose attributes are watched."""

    value: Any
    skipped: frozenset[str] = frozenset()
    # It has no bearing on training, so only its results are kept, as the fit ends.
    is_trusted: bool = False
    # The framework keeps its `state_dict`, of rank 0. So what is large in it is only checked.
    saves_itself: bool = False
    # It may come and go during training, as a call of a function does. All that it holds is then copied.
    is_passing: bool = False


class AllBut(frozenset[str]):
    """As `skipped`, this has only these names watched."""

    def __contains__(self, name: object) -> bool:
        return not super().__contains__(name)


def settings_of(value: object, names: Iterable[str]) -> Owner:
    """The numbers among a trainer's settings, which a hook may change."""
    kinds = (bool, int, float, type(None))
    return Owner(value, AllBut(name for name in names if type(vars(value).get(name, "")) in kinds))


def numbered(owners: Iterable[Owner]) -> dict[str, Owner]:
    """Labels for callbacks, which have no names."""
    counts, found = Counter[str](), {}
    for owner in owners:
        name = type(owner.value).__name__
        counts[name] += 1
        found[f"{name} {counts[name]}"] = owner
    return found


def layers(label: str, model: Any) -> dict[str, Owner]:
    return {f"{label}'s {name}": Owner(layer, OF_ANY_MODULE) for name, layer in model.named_modules() if name}


class AttributeState:
    """Made before the first hook runs. `saved` are objects that the framework saves. A copy has `most` bytes."""

    def __init__(
        self, model: Any, owners: Callable[[], Mapping[str, Owner]], saved: Iterable[Any], most: int, is_sharded: bool
    ) -> None:
        self._model, self._listed, self.most, self._is_sharded = model, owners, most, is_sharded
        self.layers = Layers(model)
        self._clock = time.monotonic()
        self._owners: dict[str, Attributes] = {}
        self._kinds: dict[str, Owner] = {}
        # Objects that a library keeps for itself.
        self._of_libraries: set[str] = set()
        self._saved = list(saved)
        self._known: set[int] = set()
        self._seen: set[int] = set()
        self._of_the_signal: set[tuple[str, str]] = set()
        # By label, the attributes as the script's signal handler first found them.
        self._before_the_signal: dict[str, dict[str, Any]] = {}
        self._meet(is_new=False)
        objects = self._objects()
        self._first = {place: (id(one), held.signature(one)) for place, one in objects.items()}
        self._first_kinds = {place: type(one) for place, one in objects.items()}

    def capture(self, final: bool) -> dict[str, Any]:
        self._meet()
        labels = [label for label, kind in self._kinds.items() if final or not kind.is_trusted]
        # A finished fit's values are only read, so there a copy of an alias is as good.
        live = set() if final else self._live_memory()
        changed, states = {label: self._owners[label].changed() for label in labels}, self._states(set(labels), final)
        copies = {label: self._copies(label, changed[label], live, final) for label in labels}
        uncopied = [(label, name) for label, kept in copies.items() for name, copy in kept.items() if not copy]
        return {
            "attributes": {label: kept for label, kept in copies.items() if kept},
            "passed_over": {label: names for label in labels if (names := [*changed[label].keys() - copies[label]])},
            "gone": {label: names for label in labels if (names := self._owners[label].gone())},
            "states": states,
            "digests": {one: self._digest(*one) for one in (*uncopied, *states) if self._kinds[one[0]].saves_itself},
            "clock": self._clock,
            "saved_at": time.monotonic(),
            "hooks": self.layers.added_hooks(),
            "eval": self.layers.in_eval_mode(),
        }

    def restore(self, kept: dict[str, Any], goes_on: bool) -> list[str]:
        """Returns those that are not as they were. Where training `goes_on`, the hooks for its start have run."""
        self._meet()
        states, checked = kept.get("states", {}), kept.get("digests", {})
        restored = {place for place, copy in states.items() if copy and self._put(*place, *loads(copy))}
        restored -= checked.keys()
        restored |= {one for one, digest in checked.items() if one[0] in self._owners and self._digest(*one) == digest}
        lost = [
            f"{name} of {label}" for label, name in states if label in self._owners and (label, name) not in restored
        ]
        if lacks_hooks := goes_on and kept.get("hooks", 0) > self.layers.added_hooks():
            lost.append("the hooks that training had added to the model")
        elif goes_on and kept.get("hooks", math.inf) < self.layers.added_hooks():
            lost.append("the removal of hooks from the model")
        self.layers.put_modes(kept.get("eval") if goes_on else None)
        self.hooks_have_run()
        live = self._live_memory()
        for label, owner in self._owners.items():
            copies, remade = kept["attributes"].get(label, {}), owner.changed() if goes_on else {}
            # A file that was opened again is as good as it was, and so is a new alias of the weights.
            as_good = {
                name
                for name, one in remade.items()
                if held.aliases(one, live) or not (is_data(one) or is_the_users(one) or reach.is_running(one))
            }
            missing = [name for name in copies.keys() - as_good if not copies[name] and (label, name) not in restored]
            lost += [f"{name} of {label}" for name in sorted(missing) if (label, name) not in states]
            # A flag may say that what is missing has been made.
            self._put_copies(label, kept, remade, bool(missing or lacks_hooks), goes_on)
        return lost

    def hooks_have_run(self) -> None:
        """Those for the start of an epoch. A resume runs them again, and so makes the same objects."""
        for label, owner in self._owners.items():
            if label not in self._of_libraries:
                owner.hooks_have_run()

    def watched(self) -> dict[str, Any]:
        """By label, the owners and their helpers."""
        self._meet()
        return {label: one.owner for label, one in self._owners.items()}

    def will_be_put_back(self, kept: dict[str, Any]) -> None:
        """A resume restores this capture before a later one, which must then undo all of it."""
        for label in kept["attributes"].keys() & self._owners.keys():
            self._owners[label].stay_changed(kept["attributes"][label])

    def is_made_again(self, label: str, name: str) -> bool:
        return self._owners[label].is_of_the_hooks(name)

    def has_seen(self, value: object) -> bool:
        """Whether it has been watched from the start: as an owner, a helper, or an attribute of one."""
        return id(value) in self._seen or any(one.has_held(value) for one in self._owners.values())

    def capture_one(self, value: object) -> dict[str, Any]:
        """Only the plain attributes of this owner, and of its helpers."""
        own = next((label for label, one in self._owners.items() if one.owner is value), None)
        labels = [label for label in self._owners if label == own or label.endswith(f" of {own}")]
        live = self._live_memory()
        copies = {label: self._copies(label, self._owners[label].changed(), live, False) for label in labels}
        return {"attributes": copies, "clock": self._clock, "saved_at": time.monotonic()}

    def restore_one(self, kept: dict[str, Any]) -> None:
        for label in kept["attributes"].keys() & self._owners.keys():
            is_missing = not all(kept["attributes"][label].values())
            self._put_copies(label, kept, self._owners[label].changed(), is_missing, goes_on=True)

    def largest(self, kept: dict[str, Any]) -> str:
        """The attribute that takes most room in a capture."""
        plain = {
            (label, name): one and one[1]
            for label, copies in kept["attributes"].items()
            for name, one in copies.items()
        }
        sizes = {place: len(copy or b"") for place, copy in (*plain.items(), *kept["states"].items())}
        label, name = max(sizes, key=sizes.__getitem__, default=("the model", "the layers"))
        return f"{name} of {label}"

    def lacking(self, kept: dict[str, Any]) -> list[Any]:
        """The owners that had made something of which no copy was kept, such as an open file."""
        return [
            self._owners[label].owner
            for label, copies in kept["attributes"].items()
            if label in self._owners
            for name, copy in copies.items()
            if copy is None and not kept.get("states", {}).get((label, name))
            if vars(self._owners[label].owner).get(name) is None
        ]

    @contextlib.contextmanager
    def around_a_handler(self) -> Iterator[None]:
        """What the script's signal handler sets would end the next attempt too, whatever its name."""
        before = {label: dict(vars(one.owner)) for label, one in self._owners.items()}
        self._before_the_signal = self._before_the_signal or before
        try:
            yield
        finally:
            for label, fields in before.items():
                now = vars(self._owners[label].owner)
                self._of_the_signal.update((label, name) for name in now if now[name] is not fields.get(name))

    def _meet(self, is_new: bool = True) -> None:
        """Training may have added layers since the last time."""
        owners, model = self._listed(), self._model
        self._known = {*map(id, (*self._saved, *model.modules(), *model.parameters()))}
        self._known.update(id(one.value) for one in owners.values())
        # FSDP1 lists in an attribute the one tensor of which its layers' parameters are views.
        self._known.update(id(one._flat_param) for one in model.modules() if hasattr(type(one), "_flat_param"))
        self._seen |= self._known
        for label, owner in owners.items():
            is_a_layer = isinstance(owner.value, torch.nn.Module) and owner.value is not model
            is_known = label in self._owners and self._owners[label].owner is owner.value
            if not is_known and (not is_new or owner.is_passing or (is_a_layer and not self._is_sharded)):
                self._add(label, owner, is_new, is_a_layer and not held.keeps_no_caches(owner.value))

    def _add(self, label: str, owner: Owner, is_new: bool, is_a_librarys: bool) -> None:
        attributes = self._owners[label] = Attributes(owner.value, owner.skipped, closer_signature, is_new)
        self._kinds[label] = owner
        self._of_libraries = self._of_libraries | {label} if is_a_librarys else self._of_libraries - {label}
        # Those of a new owner are copied whole.
        for name, value in () if owner.is_trusted or is_new else attributes.fields().items():
            if id(value) not in self._seen and (helper := held.helper(value, owner.value)) is not None:
                self._seen.add(id(value))
                inner = Owner(helper, OF_ANY_MODULE, saves_itself=owner.saves_itself)
                self._add(
                    f"{name} of {label}",
                    inner,
                    False,
                    is_a_librarys if helper is not value else not held.keeps_no_caches(value),
                )

    def _objects(self) -> dict[tuple[str, str], Any]:
        return {
            (label, name): value
            for label, one in self._owners.items()
            for name, value in one.fields().items()
            if held.has_a_state(value) and (not self._kinds[label].is_trusted or held.tensors(value))
            if not self._known.issuperset(map(id, held.tensors(value) or [value]))
        }

    def _live_memory(self) -> set[int]:
        """That of the model, and of the other models that are watched."""
        modules = (self._model, *(one for one in self._objects().values() if isinstance(one, torch.nn.Module)))
        return {address for one in modules for address in held.memory_of(one)}

    def _room(self, label: str, final: bool) -> int:
        return min(self.most, _SMALL_BYTES) if self._kinds[label].saves_itself and not final else self.most

    def _digest(self, label: str, name: str) -> str:
        return held.digest_of(self._owners[label].fields().get(name))

    def _copies(self, label: str, changed: dict[str, Any], live: set[int], final: bool) -> Copies:
        attributes, before = self._owners[label], self._before_the_signal.get(label)
        now = vars(attributes.owner)

        def is_copied(value: Any) -> bool:
            if reach.is_running(value) or inspect.isfunction(value) or inspect.isbuiltin(value):
                # A method of a list or a generator would come back as one of a copy.
                return inspect.ismodule(getattr(value, "__self__", inspect) or inspect)
            return not is_a_source(value) and is_data(value) and not held.aliases(value, live)

        copies = attributes.copies(changed, self._room(label, final), is_copied)
        for name in list(copies):
            follows_the_signal = (
                before is not None and is_a_signals_flag(name, now.get(name)) and before.get(name) is not now[name]
            )
            # A model of the Hub has private attributes, which are that library's business.
            if (
                (label, name) in self._of_the_signal
                or follows_the_signal
                or (hasattr(attributes.owner, "save_pretrained") and name.startswith("_"))
            ):
                del copies[name]
        is_a_cache = label in self._of_libraries and any(name.startswith("_") or not copies[name] for name in copies)
        # All of it or none: a length must not come back without the table that it measures.
        return {} if is_a_cache else copies

    def _put_copies(
        self, label: str, kept: dict[str, Any], remade: dict[str, Any], holds_flags_back: bool, goes_on: bool
    ) -> None:
        owner, copies = self._owners[label], kept["attributes"].get(label, {})
        values = {name: (loads(copy[1]), copy[0]) for name, copy in copies.items() if copy}
        kind, clock = self._kinds[label], (kept.get("clock", 0), kept.get("saved_at", math.inf))
        if "gone" in kept and not (kind.is_trusted or kind.saves_itself or label in self._of_libraries):
            # The hooks have set these, and training had since put them back to what they were at first.
            back = remade.keys() - copies.keys() - {*kept["passed_over"].get(label, ())}
            values.update((name, (owner.first_scalars[name], False)) for name in back & owner.first_scalars.keys())
            for name in (
                *kept["gone"].get(label, ()),
                *(one for one in back if owner.is_new(one) and is_data(remade[one])),
            ):
                vars(owner.owner).pop(name, None)
        for name, (value, in_place) in values.items():
            # Format 2 did not know when a signal had come.
            is_held_back = (isinstance(value, bool) and holds_flags_back) or (
                "clock" not in kept and is_a_signals_flag(name, value)
            )
            if not (goes_on and (is_held_back or is_transient(name, value, vars(owner.owner).get(name), clock))):
                owner.put(name, value, in_place)

    def _states(self, labels: set[str], final: bool) -> dict[tuple[str, str], bytes | None]:
        """Of the objects that have changed in place. None for one that cannot be copied."""
        found: dict[tuple[str, str], bytes | None] = {}
        for (label, name), one in self._objects().items():
            room = self._room(label, final)
            # A list that is new, or has other items, is among the plain attributes.
            is_plain = held.tensors(one) and name in self._owners[label].changed() and is_data(one)
            is_plain = is_plain and not (self._kinds[label].saves_itself and held.size(one) > room)
            is_the_same = self._first.get((label, name)) == (id(one), held.signature(one))
            if label not in labels or is_plain or is_the_same:
                continue
            # A sharded module's `state_dict()` is an exchange between ranks.
            is_gathered = isinstance(one, torch.nn.Module) and self._is_sharded
            # The state of one optimizer would wreck another.
            if is_gathered or self._first_kinds.get((label, name), type(one)) is not type(one):
                found[label, name] = None
            elif self._kinds[label].saves_itself and held.size(one) > room:
                # What differs between the ranks, as BatchNorm's statistics do, is mostly the smallest.
                found[label, name] = copy_of((False, held.smallest(one, room // 2)), room)
            else:
                # No hook makes a new one again for a fit that had finished.
                whole = None if (label, name) in self._first else copy_of((True, one), room)
                found[label, name] = whole or copy_of((False, held.state_of(one)), room)
        return found

    def _put(self, label: str, name: str, is_whole: bool, copy: Any) -> bool:
        """`copy` is the whole object, or else its state."""
        if label not in self._owners:
            return False
        fields = vars(self._owners[label].owner)
        if held.has_a_state(present := fields.get(name)):
            return held.put(present, held.state_of(copy) if is_whole else copy)
        fields.update({name: copy} if is_whole else {})
        return is_whole
