"""A run's files in the state folder: its records, which jobs belong to it, and reports on it."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any


def seconds(record: Mapping[str, Any]) -> float:
    """The time of a record, given its fields."""
    return datetime.fromisoformat(record["time"].replace("Z", "+00:00")).timestamp()
