"""The files through which a run's agent and its owner, on a login node, reach each other.

They lie beside the ledger, in a folder that only the owner may enter, and count only while it is the owner's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import secrets
from pathlib import Path
from typing import Any, TypeVar

from bridge_client._protocol import privacy
from host_agent.core.events import SaveAnswer
from host_agent.core.status import RunStatus
from host_agent.ledger import places
from host_agent.ownership import is_own
from host_agent.scheduler.submission import Submission

T = TypeVar("T", RunStatus, SaveAnswer, Submission)
# An agent that is alive has written since, and a network file system has shown it.
FRESH_SECONDS = 90.0
# These names, and that of the folder, outlive an attempt, so they never change.
_STOP, _SAVE, _ANSWER, _STATUS, _SUBMISSION = "stop-", "save-", "answer-", "news.json", "submission.json"


class ControlFiles:
    def __init__(self, state_dir: Path, run_id: str) -> None:
        self.folder = places.run_folder(state_dir, run_id) / "desk"

    # The agent's side

    def publish(self, status: RunStatus) -> None:
        self._write(_STATUS, status)

    def keep(self, submission: Submission) -> None:
        self._write(_SUBMISSION, submission)

    def forget_submission(self) -> None:
        """It holds the job's variables, and those may be secrets."""
        self._remove(_SUBMISSION)

    def stopped_jobs(self) -> set[str]:
        return self._commands(_STOP)

    def save_commands(self) -> set[str]:
        return self._commands(_SAVE)

    def answer(self, answer: SaveAnswer) -> None:
        if (self.folder / (_SAVE + answer.name)).exists():
            self._write(_ANSWER + answer.name, answer)
            self._remove(_SAVE + answer.name)

    # The owner's side

    def status(self) -> RunStatus | None:
        return self._read(_STATUS, RunStatus)

    def submission(self) -> Submission | None:
        return self._read(_SUBMISSION, Submission)

    def send_stop(self, job: str) -> None:
        """Until it is withdrawn, it also holds for a later start of that job, and for its follow-up."""
        self._command(_STOP + job)

    def withdraw_stops(self) -> None:
        for job in self.stopped_jobs():
            self._remove(_STOP + job)

    def send_save(self) -> str:
        self._command(_SAVE + (name := secrets.token_hex(8)))
        return name

    def answer_to(self, name: str) -> SaveAnswer | None:
        return self._read(_ANSWER + name, SaveAnswer)

    def withdraw(self, name: str) -> None:
        self._remove(_SAVE + name)
        self._remove(_ANSWER + name)

    def _command(self, name: str) -> None:
        self._make()
        (self.folder / name).touch(0o600)

    def _commands(self, kind: str) -> set[str]:
        return {name.removeprefix(kind) for name in self._names() if name.startswith(kind) and self._is_trusted(name)}

    def _names(self) -> list[str]:
        with contextlib.suppress(OSError):
            return os.listdir(self.folder)
        return []

    def _is_trusted(self, name: str) -> bool:
        with contextlib.suppress(OSError):
            return (self.folder / name).lstat().st_uid == self.folder.lstat().st_uid and is_own(self.folder)
        return False

    def _make(self) -> None:
        self.folder.mkdir(privacy.PRIVATE, exist_ok=True)
        if not is_own(self.folder):
            raise PermissionError(f"{self.folder} belongs to another user")

    def _write(self, name: str, value: Any) -> None:
        self._make()
        partial = self.folder / f".{name}"
        with open(partial, "w", opener=privacy.opener) as file:
            json.dump(dataclasses.asdict(value), file)
        partial.replace(self.folder / name)

    def _read(self, name: str, kind: type[T]) -> T | None:
        # Listing the folder makes NFS forget that a name was absent from it.
        with contextlib.suppress(OSError, ValueError, TypeError):
            if name in self._names() and self._is_trusted(name):
                found = json.loads((self.folder / name).read_bytes())
                return kind(**{key: found[key] for key in kind.__dataclass_fields__ if key in found})
        return None

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()
