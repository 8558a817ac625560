"""Settings as the short texts that checkpoints hold."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import torch

from bridge_client._protocol.fingerprints import digest
from bridge_client._startup import start
from bridge_client._state import digests, names

_MAX_TEXT = 48


def text(value: Any) -> str:
    if digests.is_array(value) and not value.shape:
        value = value.item()
    if isinstance(value, str):
        spelled = ascii(start.masked(value))
    elif isinstance(value, (*digests.SCALARS, enum.Enum, torch.dtype)):
        # 1 and 1.0 are one value.
        spelled = ascii(int(value) if isinstance(value, float) and value.is_integer() else value)
    elif isinstance(value, Sequence) and len(value) < _MAX_TEXT:
        spelled = f"[{', '.join('a path' if names.is_path(item) else text(item) for item in value)}]"
    elif isinstance(value, Sequence) or digests.is_array(value):
        spelled = digests.of(value)
    else:
        spelled = str(getattr(value, "__name__", f"a {type(value).__name__}"))
    return shortened(spelled)


def shortened(spelled: str) -> str:
    return spelled if len(spelled) <= _MAX_TEXT else f"{spelled[: _MAX_TEXT - 12]}... {digest(spelled)[:8]}"
