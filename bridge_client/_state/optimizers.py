"""Lets an edit of an optimizer's or a scheduler's settings take effect, which a trainer's restore would undo."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

from bridge_client._state import digests, names
from bridge_client._state.spelling import shortened, text

PART = "the optimizer's settings"
# These follow from the others, or are where training has got to.
_DERIVED = ("params", "param_names", "initial_lr", "last_epoch", "_last_lr", "_step_count")


class Settings:
    """As the script has just made them, before anything is restored."""

    def __init__(self, optimizers: list[Any], schedulers: list[Any]) -> None:
        self._made = {
            f"{place}: {name}": copy.deepcopy(fields.get("initial_lr", value) if name == "lr" else value)
            for place, fields in _places(optimizers, schedulers)
            for name, value in fields.items()
            if name not in _DERIVED and not names.is_time(value) and digests.is_plain(value)
        }

    def stored(self) -> dict[str, Any]:
        return {key: value if type(value) is float else _spelled(value) for key, value in self._made.items()}

    def apply_changes(self, before: dict[str, Any], optimizers: list[Any], schedulers: list[Any]) -> list[str]:
        """After the restore. `before` is what `stored` gave in the attempt that saved."""
        now, places, changes = self.stored(), dict(_places(optimizers, schedulers)), []
        for key in (key for key in now if before.get(key, now[key]) != now[key]):
            (place, _, name), new = key.rpartition(": "), self._made[key]
            fields = places[place]
            if name == "lr" and "initial_lr" in fields and isinstance(before[key], float) and before[key]:
                # The schedule goes on from where it is.
                fields["lr"], fields["initial_lr"] = fields["lr"] * new / before[key], new
            else:
                fields[name] = new
            # A text could be a key.
            has_text = re.search("['\"]", f"{before[key]}{now[key]}")
            how = "has changed" if has_text else f"was {before[key]} and is now {now[key]}"
            changes.append(f"{name} of {place.rstrip(' 0123456789.')} {how}")
        return list(dict.fromkeys(changes))


def parameters_of(optimizer: Any) -> list[Any]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def learning_rates(optimizers: list[Any]) -> list[float]:
    return [float(group.get("lr") or 0) for optimizer in optimizers for group in optimizer.param_groups]


@contextlib.contextmanager
def with_the_same_groups(optimizers: list[Any]) -> Iterator[None]:
    """A load replaces an optimizer's groups, which a hook may have kept in order to change the rate."""
    before = [(one, one.param_groups) for one in optimizers]
    yield
    for optimizer, groups in before:
        if optimizer.param_groups is not groups and len(optimizer.param_groups) == len(groups):
            for old, new in zip(groups, map(dict, optimizer.param_groups)):
                old.clear()
                old.update(new)
            optimizer.param_groups = groups


def _places(optimizers: list[Any], schedulers: list[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    schedulers = list(schedulers)
    for number, optimizer in enumerate(optimizers):
        for at, group in enumerate(optimizer.param_groups):
            yield f"the optimizer {number}.{at}", group
    for number, scheduler in enumerate(schedulers):
        schedulers += getattr(scheduler, "_schedulers", [])
        yield f"{type(scheduler).__name__} {number}", vars(scheduler)


def _spelled(value: object) -> str:
    # `text` would call each dict "a dict", and a scheduler keeps its milestones and phases in some.
    return text(value) if isinstance(value, digests.SCALARS) else shortened(repr(value))
