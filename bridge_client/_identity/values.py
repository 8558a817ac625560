"""Spells a value as a trait. Any text could be a key, so only numbers are spelled out."""

from __future__ import annotations

import datetime
import enum
import functools
import os
import re
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from bridge_client._identity import masks
from bridge_client._protocol.fingerprints import FILE, HIDDEN, TIME, digest, encoded, exact, forms

# Not any `PathLike`: one for a cloud downloads its file when it is asked for its path.
PLAIN = (type(None), bool, int, float, complex, str, bytes, PurePath, enum.Enum, datetime.date, uuid.UUID)
_NUMBER = re.compile(r"-?(\d{1,9}|\d{0,9}\.\d{1,24}|inf)([eE][-+]?\d{1,3})?|nan")
_WORDS = re.compile(r"(?=.{1,24}$)[A-Z]*[a-z]*([A-Z][a-z]+){0,3}(\d{1,3}[a-zA-Z]{0,5})?")
_MAX_ITEMS = 48
# The log can name this many traits of each part. The rest share one digest, so that a request stays small.
_NAMED, _NAME_LENGTH = 400, 80


def spelled(value: Any) -> str:
    try:
        return _spelled(value)
    except Exception:
        # The script's own class may raise anything, and its loop must still run.
        return "unknown"


def _spelled(value: Any) -> str:
    if hasattr(type(value), "item") and getattr(value, "shape", None) == ():
        value = value.item()
    if value is None or isinstance(value, (bool, enum.Enum)):
        return ascii(getattr(value, "name", value))
    if isinstance(value, float) and value.is_integer():
        # 1 and 1.0 are one value.
        value = int(value)
    if isinstance(value, PLAIN):
        text = os.fsdecode(value) if isinstance(value, bytes) else str(value)
        found = masks.forms(text)
        if isinstance(value, float) and value > 1 and len(text) > 12 and masks.is_a_clocks_reading(value):
            found["clock"] = TIME
        return encoded(text if _NUMBER.fullmatch(text) else _hidden(text), found)
    if isinstance(value, (set, frozenset)) and all(isinstance(item, PLAIN) for item in value):
        return spelled(sorted(map(str, value)))
    if isinstance(value, Mapping):
        return spelled([part for item in value.items() for part in item])
    if isinstance(value, Sequence) and len(value) < _MAX_ITEMS:
        return _joined([spelled(item) for item in value if item is not value])
    if "torch" in sys.modules:
        from bridge_client._state import digests

        if isinstance(value, Sequence) or digests.is_array(value):
            return _hidden(digests.of(value))
        if isinstance(value, sys.modules["torch"].dtype):
            return str(value)
    return ascii(getattr(value, "__name__", f"a {type(value).__name__}"))[1:-1][:_NAME_LENGTH]


def steady(trait: str) -> str:
    """Without the parts that belong to the attempt."""
    return next((form for form, letters in forms(trait).items() if letters != FILE), exact(trait))


def bounded(traits: Mapping[str, str]) -> dict[str, str]:
    # Those that the agent knows by name come first, and then those at the top of a configuration.
    ordered = sorted(traits, key=lambda name: (not name.startswith(("the ", "what ")), name.count("."), name))
    named = {_harmless(name): traits[name] for name in ordered[:_NAMED]}
    if len(named) == len(ordered):
        return named
    rest = [name for name in ordered if name not in named]
    return {**named, "one of the other settings": _joined([*rest, *(traits[name] for name in rest)])}


@functools.lru_cache(maxsize=4096)
def _harmless(name: str) -> str:
    """A name may come from a mapping, and be a key too. Of its letters and digits, only what reads as words is kept."""
    kept = re.sub(r"[A-Za-z0-9]+", lambda run: run[0] if _WORDS.fullmatch(run[0]) else _hidden(run[0])[:7], name)
    return ascii(kept)[1:-1][-_NAME_LENGTH:]


def _hidden(text: object) -> str:
    return HIDDEN + digest(text)[:12]


def _joined(values: list[str]) -> str:
    """One value for several. Its one form has each of them in the form with the most masks."""
    masked = ([form for form in forms(value).items() if form[1] != FILE] for value in values)
    chosen = [next(iter(found), (exact(value), "")) for value, found in zip(values, masked)]
    letters = "".join(dict.fromkeys("".join(masks for _, masks in chosen)))
    return encoded(_hidden([*map(exact, values)]), {digest(chosen)[:12]: letters} if letters else {})
