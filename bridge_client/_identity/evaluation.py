"""What an evaluation is known by. Its saved results are those of one model on one set of data, so nothing is excused.

The weights, the call and the first batch name its stage. Its settings may hold a time or an id of the attempt, so those
are compared one by one.
"""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from bridge_client._identity import command, hyperparameters
from bridge_client._identity.call_site import CallSite
from bridge_client._identity.model import chosen_seed
from bridge_client._identity.values import PLAIN, bounded, spelled, steady
from bridge_client._protocol import environment
from bridge_client._protocol.fingerprints import FILE, OF_AN_EVALUATION, SEED, digest, exact, forms
from bridge_client._state import code, contents, names
from bridge_client._state.attributes import is_a_source
from bridge_client._state.held import Items
from bridge_client._state.named import Named
from bridge_client._state.transient import is_transient

Traits = dict[str, str]
_COUNTS = (environment.ATTEMPT, environment.LAUNCH, "SLURM_RESTART_COUNT")
_SCRIPT = "the script"


def of_the_call(ranks: int) -> Traits:
    """Within the script's call."""
    call, traits = CallSite.current(), {name: steady(one) for name, one in command.arguments().items()}
    # Tasks that each evaluate by themselves run the same code.
    facts = {"the number of ranks": ranks, "the task": environment.task() if ranks == 1 else "", SEED: chosen_seed()}
    facts.update(call.loops, **(call.trial.params if call.trial else {}))
    return {
        **traits,
        **{name: steady(spelled(one)) for name, one in facts.items()},
        "the calling line": digest(call.lines()),
    }


def stage_of(kind: str, ranks: list[Traits]) -> str:
    return f"{kind}{OF_AN_EVALUATION}{digest([sorted(one.items()) for one in ranks])[:12]}"


def settings(owners: Mapping[str, tuple[object, dict[str, Any]]], named: Named, known: set[int]) -> dict[str, Any]:
    """Of the fields of these objects, the values that the evaluation may read. `known` are the model's layers."""
    found: dict[str, Any] = {f"the code of {name}": one for name, one in named.code.items()}
    sections: set[int] = set()
    for label, (owner, fields) in owners.items():
        is_a_librarys = not all(_is_seen_through(base) for base in type(owner).__mro__)
        for name, value in fields.items():
            is_read = type(owner) is Items or name.lstrip("_") in named.names
            if id(value) in known or id(value) in sections or not (is_read or (is_a_librarys and name[0] != "_")):
                continue
            sections.update([id(value)] * (hyperparameters.fields_of(value) is not None))
            if type(value) is bool and label == _SCRIPT and named.files.get(name):
                # It often says whether this is a resume. If it is a choice, the file or the command makes that.
                value = digest(linecache.getlines(named.files[name]))
            found.update((f"{leaf} of {label}", one) for leaf, one in _leaves(name, value, is_read))
    return found


def spell(values: Mapping[str, Any]) -> Traits:
    counts = {name: os.environ.get(name, "0") for name in _COUNTS}

    def trait(value: Any) -> str:
        if issubclass(type(value), (torch.Tensor, torch.nn.Module)):
            return digest(contents.checksums(value) if isinstance(value, torch.nn.Module) else contents.checksum(value))
        same = (name for name in counts if type(value) in (int, str) and str(value) == counts[name])
        return "\n".join([spelled(value), *(f"{name} a" for name in same)])

    return bounded({name: trait(value) for name, value in values.items()})


def differing(then: Traits, now: Traits) -> list[str]:
    def is_alike(one: str, other: str) -> bool:
        shared = (form for form, masks in forms(one).items() if masks != FILE and form in forms(other))
        return exact(one) == exact(other) or any(shared)

    return [name for name in {**then, **now} if not is_alike(then.get(name, ""), now.get(name, ""))]


def _is_seen_through(kind: type) -> bool:
    """Whether it reads no setting that the user's code does not name."""
    is_empty = kind in (object, torch.nn.Module, Items) or kind.__module__ in ("abc", "typing")
    return is_empty or code.is_own(kind) or names.is_lightnings(kind.__module__)


def _leaves(name: str, value: Any, is_read: bool) -> Iterator[tuple[str, Any]]:
    """A library changes its texts and caches as it trains or saves, so of its objects only the numbers count."""
    for leaf, one in () if is_a_source(value) else hyperparameters.leaves({name: value}):
        is_a_number = type(one) in (bool, int, float)
        if one is None or "cache" in leaf or not (is_read or (is_a_number and not names.means_nothing(leaf, one))):
            continue
        # Nobody has typed so many digits.
        is_measured = type(one) is float and float(f"{one:.8g}") != one
        if not (is_measured and is_transient(leaf, one, None, (0, float("inf")))):
            yield leaf, one if isinstance(one, PLAIN) or not is_a_source(one) else None
