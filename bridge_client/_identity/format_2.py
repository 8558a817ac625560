"""A fit's fingerprint as format 2 spelled it. The agent needs it to recognise the fits that older ledgers hold.

That format had mostly digests, of the settings that a list of patterns had let through. So nothing here may change.
"""

from __future__ import annotations

import linecache
import re
from typing import Any

import torch

from bridge_client._identity.call_site import CallSite
from bridge_client._protocol.fingerprints import INHERITED, LOOP, OF_THE_MODEL, SITE, TASK, digest
from bridge_client._startup import start
from bridge_client._state import digests, names
from bridge_client._state.spelling import text

_AMOUNTS = re.compile(r"(^|_)((num|n)_(train\w*|samples|examples|rows|items|obs)|(dataset|data|train)_(size|len\w*))$")
_NAMED, _NAME_LENGTH = 64, 80
_SPELLED_ALIKE = (OF_THE_MODEL, INHERITED, TASK)


class Format2:
    """An adapter fills in the attributes."""

    def __init__(self, call: CallSite) -> None:
        # Each with its name, its value, and the types that make it firm.
        self.settings: list[tuple[str, Any, tuple[type, ...]]] = []
        self.idle: dict[str, Any] = {}
        self.batch_sizes: list[Any] = []
        self.limits: list[Any] = []
        self.trial: Any = None
        call = CallSite() if call.is_handed_down else call
        self._site, self._places, self._loops = call.site, call.places, call.loops

    def fields(self, fit: dict[str, Any]) -> dict[str, Any]:
        """`fit` is the fingerprint of today's format."""
        marks = {name: value for name, value in fit["marks"].items() if name.startswith(_SPELLED_ALIKE)}
        marks.update({SITE: self._site} if self._site else {})
        data = {name: value for name, value in fit["data"].items() if re.fullmatch(r"the \w+ data", name)}
        idle = {name: text(value) for name, value in self.idle.items()}
        for name, value, firm in self.settings:
            if value is None or names.means_nothing(name, value):
                idle[name] = text(value)
            else:
                from_data = _AMOUNTS.search(name.rpartition(".")[2].lower()) or (
                    digests.is_array(value) and value.shape
                )
                (marks if isinstance(value, firm) and not from_data else data)[name] = text(value)
        marks.update({f"the trial's {name}": text(one) for name, one in getattr(self.trial, "params", {}).items()})
        short = {name: one for name, one in self._loops.items() if not isinstance(one, (list, tuple)) or len(one) < 8}
        if short:
            marks[LOOP] = text(", ".join(f"{name}={digests.Digester().of(one)}" for name, one in short.items()))
        words = list(map(start.masked, start.running().command()))
        arguments = [word for word in words[1:] if not names.means_nothing(start.name_of(word), word.split("=")[-1])]
        hints = {
            **{name: fit["hints"][name] for name in ("weights", "order", "trial") if name in fit["hints"]},
            "lines": digest([_line(*place) for place in self._places]),
            "arguments": digest(words[0], arguments),
            "command": digest(words),
            "seed": "" if start.running().given.get("torch") == torch.initial_seed() else str(torch.initial_seed()),
            "sizes": digest(self.batch_sizes, self.limits, idle),
            "limits": digest(self.limits),
        }
        return {"marks": _bounded(marks), "data": _bounded(data), "hints": hints, "samples": fit["samples"]}


def _line(path: str, number: int) -> str:
    return re.sub(r"\s|(max|min)_(epochs|steps|time)\s*=[^,)]*", "", linecache.getline(path, number).partition("#")[0])


def _bounded(traits: dict[str, str]) -> dict[str, str]:
    ordered = sorted(traits.items(), key=lambda item: (not item[0].startswith(("the ", "what ")), item[0]))
    named = {ascii(name)[1:-1][-_NAME_LENGTH:]: value for name, value in ordered[:_NAMED]}
    return named if len(named) == len(ordered) else {**named, "the digest of the other settings": digest(ordered)[:8]}
