"""The notes that the clients leave for `rehearse --compare`, and where those of two runs differ."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from bridge_client._protocol import traces
from host_agent.ledger import places

Note = dict[str, Any]
# In place of a part, where the two runs are not at the same step.
PLACE = "place"
_MARKS = (traces.ARRAY, traces.OF_THE_ATTEMPT, traces.OPAQUE, traces.UNREADABLE)


class Notes(NamedTuple):
    """One run's, by rank. `steps` begin with the point of the save."""

    beginning: dict[int, Note]
    steps: dict[int, list[Note]]

    @property
    def of_first_rank(self) -> list[Note]:
        return self.steps[min(self.steps)] if self.steps else []


class Difference(NamedTuple):
    """`at` counts the steps since the save. `expected` is the undisturbed run's text."""

    at: int
    step: int
    rank: int
    part: str
    name: str
    expected: str = ""
    found: str = ""

    @property
    def is_of_an_array(self) -> bool:
        return self.expected.startswith(traces.ARRAY) or self.found.startswith(traces.ARRAY)

    @property
    def is_of_the_attempt(self) -> bool:
        return self.expected.startswith(traces.OF_THE_ATTEMPT) and self.found.startswith(traces.OF_THE_ATTEMPT)

    def __str__(self) -> str:
        if self.part == PLACE:
            return self.name
        if self.expected.startswith(_MARKS) or self.found.startswith(_MARKS):
            return f"{self.name} {'differs' if self.found else 'is empty or missing'}"
        return f"{self.name} is {self.found or 'not set'} instead of {self.expected or 'not set'}"


def folder_of(state_dir: Path, run_id: str) -> Path:
    """It has one for each attempt, under that attempt's number."""
    return places.checkpoint_folder(state_dir, run_id) / traces.FOLDER


def take(folder: Path) -> Notes:
    """Read an attempt's, and delete them."""
    notes = Notes({}, {})
    for path in folder.glob("*.jsonl"):
        # A kill may have torn the last line.
        if lines := list(map(json.loads, path.read_text().split("\n")[:-1])):
            notes.beginning[int(path.stem)], *notes.steps[int(path.stem)] = lines
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()
    return notes


def differences(expected: dict[int, list[Note]], found: dict[int, list[Note]]) -> list[Difference]:
    """The earliest first; within a step, causes before their effects."""
    listed = []
    for rank in sorted({*expected, *found}):
        for at, (one, other) in enumerate(zip_longest(expected.get(rank, []), found.get(rank, []))):
            step = (one or other)["step"]
            if place := _other_place(one, other):
                listed.append(Difference(at, step, rank, PLACE, place))
                break
            listed += [Difference(at, step, rank, *values) for values in _values(one, other)]
    return sorted(listed, key=lambda one: (one.at, (PLACE, *traces.PARTS).index(one.part)))


def unreadable(*runs: Notes) -> list[str]:
    parts = (
        note.get(part, {}) for run in runs for notes in run.steps.values() for note in notes for part in traces.PARTS
    )
    texts = ((name, text) for part in parts for name, text in part.items())
    return list(dict.fromkeys(f"{name} ({text[1:]})" for name, text in texts if text.startswith(traces.UNREADABLE)))


def _other_place(one: Note | None, other: Note | None) -> str:
    if one is None or other is None:
        return "the undisturbed run did not get there" if one is None else "only the undisturbed run got there"
    if (one["stage"], one["step"]) == (other["stage"], other["step"]):
        return ""
    return f"it is at step {other['step']}" + (" of another fit" if one["stage"] != other["stage"] else "")


def _values(one: Note, other: Note) -> Iterator[tuple[str, str, str, str]]:
    for part in traces.PARTS:
        mine, theirs = one.get(part, {}), other.get(part, {})
        for name in {**mine, **theirs}:
            if mine.get(name) != theirs.get(name):
                yield part, name, mine.get(name, ""), theirs.get(name, "")
