"""The words in which a fit tells the agent who it is, so that it gets no other fit's checkpoints."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

# The traits of a fit that the agent knows by name. The first two count only where both fits have them.
SITE = "the place of the call"
INHERITED = "what it took over from the fit before"
LOOP = "the loop around the call"
TASK = "the task"
SHAPES = "the model's shapes"
# A change that the agent and the client each may find, and that the log names once.
OTHER_DATA = "the data has changed"
# Begins the fingerprint of a checkpoint that a loop has written in its own way.
OWN = "own:"


def kind_of(name: str, traits: Mapping[str, str]) -> str:
    """The same for all fits that could be one: for the folds of a model, say."""
    return digest(name, sorted(item for item in traits.items() if item[0] not in (SITE, INHERITED, LOOP)))


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
