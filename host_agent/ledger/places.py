"""Where things lie in the state folder, and which folder that is where several users share a directory."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from bridge_client._protocol import checkpoints, privacy
from host_agent import log
from host_agent.core.records import OWN_STAGE
from host_agent.core.run import Run, Stage
from host_agent.errors import AgentError
from host_agent.ownership import is_own

DEFAULT_STATE_DIR = ".requeue-bridge"
# One for all runs, since an array has many. Earlier releases had a `resume.lock` in each.
RESUME_LOCK = "jobs/.resume.lock"
# A state folder of such a name is ours as a whole. Any other may also be the user's: `--state-dir .` is allowed.
_ALL_OURS = re.compile(rf"{re.escape(DEFAULT_STATE_DIR)}(-\d+)?")
# For each folder in the state folder: its mode, which those in it have too, and what we put into those.
_LAYOUT = {
    "runs": (privacy.PRIVATE, ("attempt-*", "desk", "resume.lock")),
    "jobs": (privacy.PRIVATE, ("[0-9]*-[0-9]*", "continues")),
    "checkpoints": (privacy.READABLE, (*privacy.STAGES, *privacy.WORKING_FILES)),
}


def run_folder(state_dir: Path, run_id: str) -> Path:
    return state_dir / "runs" / run_id


def checkpoint_folder(state_dir: Path, run_id: str) -> Path:
    return state_dir / "checkpoints" / run_id


def stage_folders(run: Run, stage: Stage) -> list[Path]:
    """Those that the client has made, and signed for this run: `--run-id` can give two ledgers the same name."""
    paths = (
        Path(path)
        for path in stage.checkpoints
        if not checkpoints.is_url(path) and stage is not run.stages.get(OWN_STAGE)
    )
    found = {
        path.parent for path in paths if checkpoints.NAME.fullmatch(path.name) and path.parent.parent.name == run.id
    }
    return sorted(folder for folder in found if os.path.isdir(folder) and _signature(folder) in ("", run.began))


def beside_a_stage(folder: Path) -> tuple[Path, Path]:
    """The client's signature, and its checksums."""
    return Path(f"{folder}.run"), Path(f"{folder}.sums")


def _signature(folder: Path) -> str:
    with contextlib.suppress(OSError):
        return beside_a_stage(folder)[0].read_text()
    return ""


def make(state_dir: Path, folder: Path) -> None:
    """A run's or a job's folder, or one within that, and all that lead to it."""
    _make_state_dir(state_dir)
    top, name, *deeper = folder.relative_to(state_dir).parts
    privacy.make(state_dir / top, mode := _LAYOUT[top][0])
    privacy.claim(folder := state_dir / top / name, mode, _our_names(folder))
    for name in deeper:
        privacy.make(folder := folder / name)


def holds_only_ours(folder: Path) -> bool:
    """Of a run's or a job's folder."""
    return privacy.holds_only(folder, _our_names(folder))


def _our_names(folder: Path) -> tuple[str, ...]:
    return privacy.EVERYTHING if _ALL_OURS.fullmatch(folder.parents[1].name) else _LAYOUT[folder.parent.name][1]


def _make_state_dir(folder: Path) -> None:
    if _ALL_OURS.fullmatch(folder.name):
        privacy.claim(folder, privacy.READABLE)
    else:
        # The umask may let others have stand-ins in it. The sticky bit keeps them from replacing what is ours.
        privacy.make(folder, 0o1777)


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
        privacy.make_in_home(_register())
        (_register() / hashlib.sha256(os.fsencode(state_dir)).hexdigest()[:16]).symlink_to(state_dir)


def registered() -> list[Path]:
    return sorted(link.resolve() for link in _register().glob("*") if link.is_symlink())


def _register() -> Path:
    # Not under XDG_STATE_HOME, which on a cluster often names a node's own disk.
    return Path(os.path.expanduser("~"), ".local/state/requeue-bridge")


def choose(state_dir: Path, traces: Iterable[str]) -> Path:
    """`traces` name what the run would have in `state_dir` if it had begun there. It then stays."""
    _make_state_dir(state_dir)
    if is_own(state_dir) or any(is_own(state_dir / trace) for trace in ("runs", *traces)):
        return state_dir.resolve()
    for folder in stand_ins(state_dir):
        with contextlib.suppress(OSError):
            privacy.claim(folder, privacy.READABLE)
        if is_own(folder):
            log.say(f"{state_dir} belongs to another user, so this run's state is in {folder}")
            return folder.resolve()
    raise AgentError(
        f"cannot keep the run's state in {state_dir}, which belongs to another user, or beside it; "
        "give --state-dir a folder of your own that all nodes share"
    )
