from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    ours: str
    beside: str
    target: str
    met: bool
