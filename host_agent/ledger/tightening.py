"""Closes what is open to other users in a state folder: an earlier release has made it with the user's umask.

The modes say what is left to do, so a folder that is closed costs a few looks, however many runs it has.
"""

from __future__ import annotations

import contextlib
import os
import re
import threading
from pathlib import Path

from bridge_client._protocol import checkpoints, privacy
from host_agent.errors import AgentError
from host_agent.ledger import jsonl, places
from host_agent.ownership import is_own

# In `runs`, from when that is closed until each run is.
_UNFINISHED = ".tightening"
# The rest is done while the job runs.
_PATIENCE_SECONDS = 1.0
_MARKER = re.compile(r"\d{12}-\d{6}|continues")


def all_runs(state_dir: Path, new_file: Path) -> None:
    """If the `new_file` is open, the file system has no modes."""
    runs = state_dir / "runs"
    if privacy.is_open(new_file):
        return
    if privacy.is_open(runs) or privacy.is_open(state_dir / "jobs") or os.path.lexists(runs / _UNFINISHED):
        (thread := threading.Thread(target=_sweep, args=(state_dir,), daemon=True)).start()
        thread.join(_PATIENCE_SECONDS)


def one_run(state_dir: Path, run_id: str) -> None:
    """Its ledger's folder is closed last, and so shows that all is done."""
    ledger, own = places.run_folder(state_dir, run_id), places.checkpoint_folder(state_dir, run_id)
    with contextlib.suppress(OSError, AgentError):
        if not (privacy.is_open(ledger) and jsonl.attempt_files(ledger) and is_own(ledger)):
            return
        if own.is_dir():
            places.make(state_dir, own)
            for path in (path for pattern in privacy.WORKING_FILES for path in own.glob(pattern)):
                privacy.tighten(path)
        for path in ledger.glob("attempt-*"):
            privacy.tighten(path)
        run = jsonl.load(state_dir, run_id)
        for stage in run.stages.values():
            final = {Path(one.path) for one in stage.checkpoints.values() if one.final}
            for folder in places.stage_folders(run, stage):
                _close_stage(folder, final)
        places.make(state_dir, ledger)


def _close_stage(folder: Path, final: set[Path]) -> None:
    privacy.claim_for_stages(folder.parent)
    privacy.tighten(folder, privacy.READABLE)
    for path in places.beside_a_stage(folder):
        privacy.tighten(path)
    for path in set(folder.iterdir()) - final:
        name = checkpoints.NAME.fullmatch(path.name)
        if (name and not name[2]) or path.name.startswith(checkpoints.PARTIAL):
            privacy.tighten(path)


def _sweep(state_dir: Path) -> None:
    """With `--state-dir .`, the user may have folders of the same names. And another user's run may have begun here."""
    runs, jobs, saves = (state_dir / name for name in ("runs", "jobs", "checkpoints"))
    with contextlib.suppress(OSError):
        names = set(os.listdir(runs)) - {_UNFINISHED}
        ours = {name for name in names if _is_a_run(runs / name)}
        if names == ours and all(places.holds_only_ours(runs / name) for name in ours):
            (runs / _UNFINISHED).touch(0o600)
            privacy.tighten(runs)
        starts = [path for path in jobs.iterdir() if path != state_dir / places.RESUME_LOCK]
        marked = list(filter(_is_a_job, starts))
        if len(marked) == len(starts):
            privacy.tighten(jobs)
        if saves.is_dir() and all(path.name in ours and places.holds_only_ours(path) for path in saves.iterdir()):
            privacy.tighten(saves, privacy.READABLE)
        for folder in filter(privacy.is_open, marked):
            places.make(state_dir, folder)
        for name in ours:
            one_run(state_dir, name)
        (runs / _UNFINISHED).unlink(missing_ok=True)


def _is_a_run(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return bool(jsonl.attempt_files(folder)) and is_own(folder)
    return False


def _is_a_job(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(map(_MARKER.fullmatch, os.listdir(folder))) and is_own(folder)
    return False
