"""How a loop tells the agent who it is, so that it gets no other loop's checkpoints."""

from __future__ import annotations

import hashlib
import os
import secrets
import sys
from collections import Counter

from bridge_client import environment

_loops: Counter[tuple[str, str]] = Counter()


def make(stage: str, alone: bool) -> tuple[str, str]:
    """A claim, which differs between all loops of an attempt; and an identity, which is the same in every attempt.

    `alone` says that the loop has no other ranks, while other tasks may be running the same command.
    """
    key = os.environ.get(environment.TOKEN, ""), stage
    _loops[key] += 1
    task = (os.environ.get("SLURM_PROCID", "0"), os.environ.get("RANK", "0")) if alone else ()
    identity = _digest(sys.argv, _loops[key], task)
    # The ranks that torchrun starts again after a failure are the same loop.
    restartable = "TORCHELASTIC_RESTART_COUNT" in os.environ
    return _digest(identity, os.getppid()) if restartable else secrets.token_hex(8), identity


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
