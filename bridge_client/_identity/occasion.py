"""What a call that comes before any fit is known by in a later launch. All are digests: any value may be a key."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from bridge_client._identity import command, hyperparameters
from bridge_client._identity.call_site import CallSite
from bridge_client._identity.values import spelled, steady
from bridge_client._protocol import environment
from bridge_client._protocol.fingerprints import digest
from bridge_client._startup import start

_MAX_DEPTH = 5


class Occasion(NamedTuple):
    # The command with its variables, the rank, the calling code, the loops around it, and the call's arguments.
    key: str
    # The script's plain values, some of which may merely tell that it is resuming.
    variables: dict[str, str]

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Occasion:
        call = CallSite()
        rank = environment.task(), os.environ.get("LOCAL_RANK", "0")
        words = {name: steady(value) for name, value in command.arguments().items()}
        given = dict(word.partition("=")[::2] for word in start.running().command()[len(start.running().words()) :])
        code = call.lines(), call.sources(), call.trial and call.trial.number
        key = digest(rank, words, code, *(_traits(one) for one in (given, call.loops, arguments)))
        return cls(key, {digest(name): digest(steady(spelled(one))) for name, one in call.variables.items()})

    def agrees_with(self, variables: Mapping[str, str]) -> bool:
        return all(variables.get(name, value) == value for name, value in self.variables.items())


def _traits(value: Any, depth: int = 0) -> Any:
    fields = value if isinstance(value, dict) else hyperparameters.fields_of(value)
    if fields is None or depth == _MAX_DEPTH:
        return steady(spelled(value))
    return sorted((str(name), digest(_traits(one, depth + 1))) for name, one in hyperparameters.items(fields).items())
