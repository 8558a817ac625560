"""Which runs a name or a job's id stands for, in given state folders."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Callable, NamedTuple

from host_agent.ledger import identity, places
from host_agent.ledger.jsonl import attempt_files


class Place(NamedTuple):
    state_dir: Path
    run_id: str


class Matches(NamedTuple):
    places: list[Place]
    # The id is an array's, and they are its tasks' runs.
    is_array: bool = False


def with_runs(state_dirs: Iterable[Path]) -> list[Path]:
    """Another user's are closed."""
    folders = dict.fromkeys(map(Path.resolve, state_dirs))
    return [folder for folder in folders if os.path.isdir(folder / "runs") and os.access(folder / "runs", os.R_OK)]


def every_run(folders: Iterable[Path]) -> list[Place]:
    return [Place(folder, name) for folder in folders for name in _names(folder)]


def named(folders: list[Path], wanted: str) -> list[Place]:
    is_name = wanted.strip(".") and "/" not in wanted
    return [Place(folder, wanted) for folder in folders if is_name and os.path.isdir(places.run_folder(folder, wanted))]


def of_job(folders: list[Path], wanted: str, thorough: bool) -> Matches:
    """The markers may have been deleted, and then only a `thorough` look at each attempt finds the job."""
    found = _starts(folders, wanted, lambda folder: identity.marked_runs(folder, {wanted}))
    if not (found := found or (_starts(folders, wanted, _names) if thorough else [])):
        return Matches([])
    # Slurm reuses its ids.
    _, job, place = max(found)
    return Matches([place]) if job == wanted else Matches(sorted({one[2] for one in found}), is_array=True)


def of_tasks(folders: list[Path], array: str) -> dict[str, tuple[str, Place]]:
    """By task, its newest run and when that last began. Of a ledger and its copy, that in the earlier folder."""
    found = _starts(folders, array, lambda folder: identity.marked_runs(folder, {array}))
    ordered = sorted(reversed(found), key=lambda one: one[0])
    return {job: (time, place) for time, job, place in ordered if job != array}


def _names(state_dir: Path) -> list[str]:
    return [entry.name for entry in os.scandir(state_dir / "runs") if entry.is_dir()]


def _starts(
    folders: list[Path], wanted: str, candidates: Callable[[Path], Iterable[str]]
) -> list[tuple[str, str, Place]]:
    """The time, job and run of each start of this job or of a task of this array, and of its submission by us."""
    found = []
    for folder in folders:
        for name in set(candidates(folder)):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                files = [path for _, path in attempt_files(places.run_folder(folder, name))]
                lines = list(map(_first_line, files))
                lines += re.findall(rb'^.*"follow_up": .*', b"".join(map(Path.read_bytes, files[-1:])), re.MULTILINE)
                for record in (json.loads(line) for line in lines if os.fsencode(wanted) in line):
                    if f"{(job := record.get('follow_up') or record['job'])}_".startswith(f"{wanted}_"):
                        found.append((record["time"], job, Place(folder, name)))
    return found


def _first_line(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.readline()
