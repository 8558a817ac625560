"""How a loop tells the agent who it is, so that it gets no other loop's checkpoints."""

from __future__ import annotations

import hashlib
import os
import secrets
import sys
from collections import Counter
from collections.abc import Mapping

from bridge_client import environment

# The marks of a fit() that the agent knows by name. The first two count only where both fits have them.
SITE = "the place of the call"
INHERITED = "what it took over from the fit before"
LOOP = "the loop around the call"
TASK = "the task"
SHAPES = "the model's shapes"
# A change that the agent and the client each may find, and that the log names once.
OTHER_DATA = "the data has changed"

_loops: Counter[tuple[str, str]] = Counter()


def make(stage: str, alone: bool) -> tuple[str, str]:
    """A claim, which differs between all loops of an attempt; and an identity, which is the same in every attempt.

    `alone` says that the loop has no other ranks, while other tasks may be running the same command.
    """
    key = os.environ.get(environment.TOKEN, ""), stage
    _loops[key] += 1
    identity = digest(sys.argv, _loops[key], task() if alone else ())
    # The ranks that torchrun starts again after a failure are the same loop.
    restartable = "TORCHELASTIC_RESTART_COUNT" in os.environ
    return digest(identity, os.getppid()) if restartable else secrets.token_hex(8), identity


def task() -> tuple[str, str]:
    """This process's number under srun, and under torchrun."""
    return os.environ.get("SLURM_PROCID", "0"), os.environ.get("RANK", "0")


def kind_of(name: str, marks: Mapping[str, str]) -> str:
    """The same for all fits that could be one: for the folds of a model, say."""
    return digest(name, sorted(item for item in marks.items() if item[0] not in (SITE, INHERITED, LOOP)))


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
