"""Finds the objects of a class that nobody has shown us."""

from __future__ import annotations

import gc
from typing import Any


def of(base: type) -> list[Any]:
    """An object refers to its class. This search runs in C, unlike one through all objects."""
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [one for one in gc.get_referrers(*kinds) if type(one) in kinds]
