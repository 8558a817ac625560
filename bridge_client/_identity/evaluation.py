"""What an evaluation is known by. Its saved results are those of one model on one set of data, so nothing is excused.

The weights, the call and the first batch name its stage. Its settings may hold a time or an id of the attempt, so those
are compared one by one.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import linecache
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from bridge_client._identity import command, hyperparameters
from bridge_client._identity.call_site import CallSite
from bridge_client._identity.model import chosen_seed
from bridge_client._identity.values import PLAIN, bounded, spelled, steady
from bridge_client._protocol import environment
from bridge_client._protocol.fingerprints import FILE, OF_AN_EVALUATION, SEED, digest, exact, forms
from bridge_client._state import code, contents, digests, names
from bridge_client._state.attributes import is_a_source
from bridge_client._state.held import Items
from bridge_client._state.named import Named
from bridge_client._state.transient import is_transient

Traits = dict[str, str]
_COUNTS = (environment.ATTEMPT, environment.LAUNCH, "SLURM_RESTART_COUNT")
# Of a table with more entries than any configuration has, so many are compared.
_MOST_SETTINGS, _ROWS = 1000, 5000
# What may lie between such a count and a value that is worked out from it.
_OPERATIONS = (ast.Compare, ast.BoolOp, ast.UnaryOp, ast.BinOp, ast.IfExp, ast.Tuple)
_READERS = ("int", "str", "bool", "get", "getenv")


def of_the_call(ranks: int, named: Named) -> Traits:
    """Within the script's call."""
    call, traits = CallSite.current(), {name: steady(one) for name, one in command.arguments().items()}
    # Tasks that each evaluate by themselves run the same code.
    facts = {"the number of ranks": ranks, "the task": environment.task() if ranks == 1 else "", SEED: chosen_seed()}
    facts.update(call.loops, **(call.trial.params if call.trial else {}))
    programs = command.named_by_the_program()
    facts.update(
        (f"${name}", one)
        for name, one in command.environment().items()
        if name in named.names or (name in programs and not names.means_nothing(name, one))
    )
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
            found.update((f"{leaf} of {label}", one) for leaf, one in _leaves(name, value, is_read))
    return found


def of_the_layers(model: torch.nn.Module) -> dict[str, str]:
    layers = list(model.modules())
    return {
        "the layers' classes and modes": digest([(type(layer).__name__, layer.training) for layer in layers]),
        "the layers' switches": digest([list(_switches(layer)) for layer in layers]),
    }


def spell(values: Mapping[str, Any]) -> Traits:
    counts = {name: os.environ.get(name, "0") for name in _COUNTS}

    def trait(name: str, value: Any) -> str:
        if issubclass(type(value), (torch.Tensor, torch.nn.Module)):
            return digest(contents.checksums(value) if isinstance(value, torch.nn.Module) else contents.checksum(value))
        same = [count for count in counts if type(value) in (int, str) and str(value) == counts[count]]
        # The value alone excuses nothing: a flag or a fold's number may be what tells two evaluations apart.
        excuses = ["a-flag"] if type(value) is bool else same
        is_excused = excuses and _last_word(name.partition(" of ")[0]) in of_the_attempt
        return "\n".join([spelled(value), *(f"{one} a" for one in excuses if is_excused)])

    of_the_attempt = _names_of_the_attempt(tuple(code.paths()))
    return bounded({name: trait(name, value) for name, value in values.items()})


def differing(then: Traits, now: Traits) -> list[str]:
    def is_alike(one: str, other: str) -> bool:
        shared = (form for form, masks in forms(one).items() if masks != FILE and form in forms(other))
        return exact(one) == exact(other) or any(shared)

    return [name for name in {**then, **now} if not is_alike(then.get(name, ""), now.get(name, ""))]


@functools.lru_cache(maxsize=1)
def _names_of_the_attempt(paths: tuple[str, ...]) -> set[str]:
    """Those to which the user's code gives a value that it works out from the attempt's number."""
    found, given = {"attempt", *map(_last_word, _COUNTS)}, []
    for text in ("".join(linecache.getlines(path)) for path in paths):
        if re.search("|".join(found), text, re.IGNORECASE):
            with contextlib.suppress(SyntaxError, RecursionError):
                given += [one for node in ast.walk(ast.parse(text)) for one in _assignments(node)]
    while more := {name for name, sources in given if sources & found} - found:
        found |= more
    return found


def _assignments(node: ast.AST) -> Iterator[tuple[str, set[str]]]:
    if isinstance(node, ast.keyword):
        yield _last_word(node.arg or ""), _words(node.value)
    elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            pairs = zip(getattr(target, "elts", [target]), getattr(node.value, "elts", [node.value]))
            yield from ((name, _words(value)) for place, value in pairs for name in _words(place))


def _words(node: ast.AST) -> set[str]:
    """The variables, attributes and keys that a simple expression reads."""
    if isinstance(node, ast.Call):
        return {word for one in node.args for word in _words(one)} if _words(node.func) & {*_READERS} else set()
    if isinstance(node, _OPERATIONS):
        return {word for one in ast.iter_child_nodes(node) for word in _words(one)}
    if isinstance(node, ast.Subscript):
        return _words(node.slice)
    word = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
    return {_last_word(word)} if isinstance(word, str) and word.isidentifier() else set()


def _last_word(name: str) -> str:
    return re.split("[. ]", name)[-1].strip("_'").lower()


def _switches(layer: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Flags and names choose what a library's layer computes, such as which of its adapters it uses.

    The private ones of a framework's layers, and of metrics, only tell what has been set up so far.
    """
    has_private_ones = code.is_a_librarys(type(layer)) and not digests.is_from("torchmetrics", layer)
    for name, value in () if code.is_own(type(layer)) else sorted(vars(layer).items()):
        kinds = {*map(type, value)} if type(value) in (list, tuple) else {type(value)}
        is_a_switch = kinds in ({bool}, {str}) and (has_private_ones or name[0] != "_")
        if is_a_switch and not ("cache" in name or names.means_nothing(name, value)):
            yield name, value


def _is_seen_through(kind: type) -> bool:
    """Whether it reads no setting that the user's code does not name."""
    is_empty = kind in (object, torch.nn.Module, Items) or kind.__module__ in ("abc", "typing")
    return is_empty or code.is_own(kind) or names.is_lightnings(kind.__module__)


def _leaves(name: str, value: Any, is_read: bool) -> Iterator[tuple[str, Any]]:
    """A library changes its texts and caches as it trains or saves, so of its objects only the numbers count."""
    if type(value) in (dict, list, tuple) and len(value) > _MOST_SETTINGS and digests.is_plain(value):
        # It is data, which would take long to spell.
        rows = itertools.islice(value.items() if type(value) is dict else value, 0, None, len(value) // _ROWS + 1)
        yield from [(name, digest(len(value), contents.of_batch(list(rows))))] if is_read else []
        return
    for leaf, one in () if is_a_source(value) else hyperparameters.leaves({name: value}):
        is_a_number = type(one) in (bool, int, float)
        is_a_cache = "cache" in leaf and not (is_read and is_a_number)
        if one is None or is_a_cache or not (is_read or (is_a_number and not names.means_nothing(leaf, one))):
            continue
        # Nobody has typed so many digits.
        is_measured = type(one) is float and float(f"{one:.8g}") != one
        if not (is_measured and is_transient(leaf, one, None, (0, float("inf")))):
            yield leaf, one if isinstance(one, PLAIN) or not is_a_source(one) else None
        yield from _fitted(leaf, one)


def _fitted(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The arrays in a library's object, such as a scaler. The user's objects and models are looked into anyway."""
    is_skipped = isinstance(value, (torch.nn.Module, type)) or digests.is_plain(value) or code.is_own(type(value))
    for field, one in () if is_skipped else getattr(value, "__dict__", {}).items():
        if field[0] != "_" and digests.is_array(one):
            yield f"{name}.{field}", one
