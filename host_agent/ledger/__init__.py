"""A run's files in the state folder: its records, its logs, its control files, and which jobs belong to it."""

from collections.abc import Mapping
from typing import Any

from host_agent.core import records


def seconds(record: Mapping[str, Any]) -> float:
    """The time of a record, given its fields."""
    return records.seconds(record["time"])
