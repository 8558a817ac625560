"""The control of `rehearse --compare`: one more attempt, which is then taken out of the run again.

Only an attempt of the same run gets the same random start, and the fits that have finished. But the attempt that
follows must find the run as it was, whatever has become of the control.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from bridge_client._protocol import privacy, traces
from host_agent import log
from host_agent.core.records import Outcome
from host_agent.ledger import identity, jsonl, places
from host_agent.rehearsal import notes
from host_agent.rehearsal.scheduler import Rehearsal
from host_agent.runtime.attempt import run_attempt
from host_agent.settings import Settings

_BY_THE_USER = (Outcome.TERMINATED, Outcome.CANCELLED, Outcome.STOPPED)


def run(
    settings: Settings, scheduler: Rehearsal, command: Sequence[str], request: traces.Request
) -> tuple[notes.Notes, int | None]:
    """Returns what the clients have noted; and the agent's status, if the user has ended the control."""
    assert settings.state_dir and settings.run_id
    state_dir, run_id = Path(settings.state_dir), settings.run_id
    log.say("the two runs differ, so a control now trains the same steps from the start, with no save and no resume")
    # Nothing of the control's is worth an alert, another launch, or giving up.
    settings = dataclasses.replace(
        settings,
        compare=str(request),
        alert="",
        recover=False,
        max_requeues=settings.max_requeues + 1,
        max_stalled_attempts=settings.max_stalled_attempts + 1,
    )
    with _undone(state_dir, run_id) as number:
        status = run_attempt(settings, copy.copy(scheduler), command)
        was_ended = jsonl.load(state_dir, run_id).attempts[-1].outcome in _BY_THE_USER
        noted = notes.take(notes.folder_of(state_dir, run_id) / str(number))
    return noted, status if was_ended else None


@contextlib.contextmanager
def _undone(state_dir: Path, run_id: str) -> Iterator[int]:
    """Gives the number of the next attempt, and afterwards deletes that from the ledger and from the random starts."""
    before, starts = jsonl.load(state_dir, run_id), places.checkpoint_folder(state_dir, run_id) / "starts"
    markers = {*identity.markers_of(state_dir, before)}
    kept = {path: path.read_bytes() for path in starts.rglob("*") if path.is_file()}
    try:
        yield before.next_number
    finally:
        for marker in {*identity.markers_of(state_dir, before)} - markers:
            marker.unlink()
        jsonl.attempt_file(places.run_folder(state_dir, run_id), before.next_number).unlink(missing_ok=True)
        for reports in starts.parent.glob(f"reports-{before.next_number}-*"):
            shutil.rmtree(reports, ignore_errors=True)
        for path in [path for path in starts.rglob("*") if path.is_file() and path not in kept]:
            path.unlink()
        for path, content in kept.items():
            privacy.make(path.parent)
            with open(path, "wb", opener=privacy.opener) as file:
                file.write(content)
