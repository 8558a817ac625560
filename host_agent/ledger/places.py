"""Where things lie in the state folder, and which folder that is where several users share a directory."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from host_agent import log
from host_agent.errors import AgentError
from host_agent.ownership import is_own

DEFAULT_STATE_DIR = ".requeue-bridge"


def run_folder(state_dir: Path, run_id: str) -> Path:
    return state_dir / "runs" / run_id


def checkpoint_folder(state_dir: Path, run_id: str) -> Path:
    return state_dir / "checkpoints" / run_id


def given(option: str | None, work_dir: str = "") -> Path:
    return Path(work_dir, os.path.expanduser(option or DEFAULT_STATE_DIR))


def stand_ins(state_dir: Path) -> list[Path]:
    """For a state folder that is another user's."""
    uid = os.getuid()
    beside, inside = state_dir.parent / f"{state_dir.name}-{uid}", state_dir / f"user-{uid}"
    # A folder that was named for its disk or its quota should hold what goes to it.
    return [beside, inside] if state_dir.name == DEFAULT_STATE_DIR else [inside, beside]


def register(state_dir: Path) -> None:
    """So that the commands on a login node find it from any directory. A node may not have the user's home."""
    with contextlib.suppress(OSError):
        _register().mkdir(0o700, parents=True, exist_ok=True)
        (_register() / hashlib.sha256(os.fsencode(state_dir)).hexdigest()[:16]).symlink_to(state_dir)


def registered() -> list[Path]:
    return sorted(link.resolve() for link in _register().glob("*") if link.is_symlink())


def _register() -> Path:
    # Not under XDG_STATE_HOME, which on a cluster often names a node's own disk.
    return Path(os.path.expanduser("~"), ".local/state/requeue-bridge")


def choose(state_dir: Path, traces: Iterable[str]) -> Path:
    """`traces` name what the run would have in `state_dir` if it had begun there. It then stays."""
    state_dir.mkdir(parents=True, exist_ok=True)
    if is_own(state_dir) or any(is_own(state_dir / trace) for trace in ("runs", *traces)):
        return state_dir.resolve()
    for folder in stand_ins(state_dir):
        with contextlib.suppress(OSError):
            folder.mkdir(exist_ok=True)
        if is_own(folder):
            log.say(f"{state_dir} belongs to another user, so this run's state is in {folder}")
            return folder.resolve()
    raise AgentError(
        f"cannot keep the run's state in {state_dir}, which belongs to another user, or beside it; "
        "give --state-dir a folder of your own that all nodes share"
    )
