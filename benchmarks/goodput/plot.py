"""Draws the goodput table of docs/benchmarks.md as docs/goodput.svg. Run it as `make plot`; it measures nothing."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
LEFT, FULL, TOP, ROW, WIDTH = 20, 500, 62, 52, 700
INK, GREY, BLUE, TRACK = "#1f2328", "#8c959f", "#0969da", "#eaeef2"


def rows(page):
    """The system, its goodput in percent, and the nights that ended with the undisturbed weights."""
    found = re.findall(r"^\| ([^|]+) \| (\d+) % \|.*\| (\d+ of \d+) \|$", page.partition("\n## Goodput\n")[2], re.M)
    if not found:
        raise ValueError("docs/benchmarks.md has no table under the heading Goodput")
    return [(name.replace("`", ""), int(percent), same) for name, percent, same in found]


def text(x, y, words, more=""):
    return f'<text x="{x:g}" y="{y}"{more}>{escape(words)}</text>'


def draw(page):
    systems, bold, right = rows(page), ' font-weight="bold"', ' text-anchor="end"'
    height = TOP + ROW * len(systems) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
        f' font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="14" fill="{INK}">',
        # A background of its own, so that it reads the same on a dark page.
        f'<rect width="{WIDTH}" height="{height}" rx="8" fill="#ffffff"/>',
        text(LEFT, 28, "Goodput, with a fault about every minute", bold),
        text(LEFT, 46, "Share of the time from submission to the end. Higher is better."),
        text(WIDTH - LEFT, 28, "Same weights as", bold + right),
        text(WIDTH - LEFT, 46, "an undisturbed run", bold + right),
    ]
    for number, (name, percent, same) in enumerate(systems):
        y, length = TOP + ROW * number, FULL * percent / 100
        colour = BLUE if name.startswith("requeue-bridge") else GREY
        parts += [
            text(LEFT, y + 16, name),
            f'<rect x="{LEFT}" y="{y + 22}" width="{FULL}" height="22" fill="{TRACK}"/>',
            f'<rect x="{LEFT}" y="{y + 22}" width="{length:g}" height="22" fill="{colour}"/>',
            text(LEFT + length + 8, y + 38, f"{percent} %", bold),
            text(WIDTH - LEFT, y + 38, f"{same} nights", right),
        ]
    return "\n".join([*parts, "</svg>", ""])


if __name__ == "__main__":
    (DOCS / "goodput.svg").write_text(draw((DOCS / "benchmarks.md").read_text()))
