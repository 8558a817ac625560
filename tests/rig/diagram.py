"""Draws the machine's phases into docs/contributing.md. Run it as `make diagram`."""

import re

from host_agent.core.state import MOVES, Phase

from .tools import CHECKOUT


def redrawn(page: str) -> str:
    lines = [f"{phase.name}: {phase.name}<br>{phase.value}" for phase in Phase]
    lines += [f"{phase.name} --> {target.name}: {why}" for phase in MOVES for target, why in MOVES[phase].items()]
    drawing = "\n    ".join(["stateDiagram-v2", f"[*] --> {Phase.PREPARING.name}", *lines])
    before, _, after = re.split(r"(?<=```mermaid\n)(.*?)(?=\n```)", page, flags=re.S)
    return before + drawing + after


if __name__ == "__main__":
    path = CHECKOUT / "docs/contributing.md"
    path.write_text(redrawn(path.read_text()))
