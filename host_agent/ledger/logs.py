"""Keeps each attempt's log, which Slurm truncates when it starts the job again."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from bridge_client._protocol import privacy, text
from host_agent import log
from host_agent.core.run import Attempt, Run

_TAIL_BYTES = 1 << 20
_COPY_BYTES = 8 << 20


class Logs:
    """The files that standard output and standard error go to."""

    def __init__(self, run_folder: Path, attempt: int) -> None:
        self._folder, self._attempt = run_folder, attempt
        links = (f"/proc/self/fd/{descriptor}" for descriptor in (1, 2))
        # Through the link, a file is found wherever it has been moved.
        found = {os.path.realpath(link): link for link in links if os.path.isfile(link)}
        self._links = {path: link for path, link in found.items() if os.path.isfile(path)}
        self._began = {link: os.path.getsize(link) for link in found.values()}
        # From each log to where it is kept.
        self.names = {path: self._free_name(path) for path in self._links}

    def keep(self) -> None:
        """A rename takes no time or space at any size, and late lines follow the file."""
        log.in_turn(lambda: _move(self.names))

    def restore(self) -> None:
        log.in_turn(lambda: _move({kept: path for path, kept in self.names.items()}))

    def leave_pointers(self) -> None:
        def point() -> None:
            for path, kept in self.names.items():
                with contextlib.suppress(OSError), open(path, "x") as file:
                    print(f"bridge-agent: the last attempt's output is in {text.printable(kept)}", file=file)

        log.in_turn(point)

    def copy(self) -> None:
        """For a log that stays where its user looks for it. `bring_back` is the other half."""

        def copy() -> None:
            for index, link in enumerate(self._links.values()):
                with open(_copy_of(self._folder, self._attempt, index), "wb", opener=privacy.opener) as file:
                    file.write(_end_of(link, 0, _COPY_BYTES))

        log.in_turn(copy)

    def mark(self) -> None:
        """`tail` begins here."""
        self._began = log.in_turn(lambda: {link: os.path.getsize(link) for link in self._began}) or self._began

    def tail(self) -> str:
        """The end of what this launch has written, with standard error last."""
        ends = log.in_turn(lambda: [_end_of(link, began, _TAIL_BYTES) for link, began in self._began.items()])
        return os.fsdecode(b"\n".join(ends or []))

    def written_at(self) -> float:
        return log.in_turn(lambda: max(map(os.path.getmtime, self._began))) or 0.0

    def _free_name(self, path: str) -> str:
        # Under a name such as `%x.log`, an earlier run has had the same log.
        usual = f"{path}.attempt-{self._attempt}"
        return f"{usual}.{self._folder.name}" if os.path.lexists(usual) else usual


def where(attempt: Attempt) -> str | None:
    """Its standard output, which may have been moved aside."""
    path, kept = next(iter(attempt.start.logs.items() if attempt.start else []), (None, None))
    return kept if kept and os.path.exists(kept) else path


def move_aside(attempt: Attempt) -> None:
    """Before its job, which has ended, is started again."""
    _move(attempt.start.logs if attempt.start else {})


def bring_back(run: Run, run_folder: Path) -> None:
    """If the last attempt's log has been truncated since, its copy becomes the one that is kept."""
    for attempt in run.attempts[-1:]:
        for index, (path, kept) in enumerate(attempt.start.logs.items() if attempt.start else ()):
            with contextlib.suppress(OSError):
                copy = _copy_of(run_folder, attempt.number, index)
                if os.path.getsize(path) < os.path.getsize(copy) and not os.path.lexists(kept):
                    shutil.move(copy, kept)
                    # It has the group of the state folder, which may not be the log's.
                    os.chown(kept, -1, os.stat(path).st_gid)
                    shutil.copymode(path, kept)


def _copy_of(run_folder: Path, attempt: int, index: int) -> Path:
    return run_folder / f"attempt-{attempt:04}.{('out', 'err')[index > 0]}"


def _end_of(path: str, since: int, most: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(max(since, os.path.getsize(path) - most))
        return file.read(most)


def _move(moves: Mapping[str, str]) -> None:
    for source, target in moves.items():
        with contextlib.suppress(OSError):
            if not os.path.lexists(target):
                os.rename(source, target)
