"""Figures and tables for a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from bridge_client._protocol.text import printable
from host_agent.core import records
from host_agent.settings import format_duration

Row = dict[str, Any]


def table(columns: Sequence[str], rows: list[Row]) -> str:
    cells = [[name.removesuffix("_seconds").replace("_", " ").upper() for name in columns]]
    cells += [[_cell(name, row[name]) for name in columns] for row in rows]
    widths = [max(len(line[at]) for line in cells) for at in range(len(columns))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def format_bytes(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.{int(power > 0)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _cell(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if name in ("started", "ended", "failed"):
        return datetime.fromtimestamp(records.seconds(value)).strftime("%Y-%m-%d %H:%M:%S")
    return format_duration(value) if name.endswith("_seconds") else printable(value)
