"""Where a stage's checkpoints last, when the script has not said where they go."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from pathlib import Path
from urllib.parse import quote

from bridge_client._protocol import checkpoints, environment, privacy
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.privacy import USUAL
from bridge_client._storage import mounts

_OF_ONE_NODE = re.compile(r"ext\d|xfs|btrfs|zfs|f2fs|tmpfs|ramfs|overlay|fuse\.fuse-overlayfs")


def default_place(stage: str) -> str:
    return f"{os.environ[environment.RUN_FOLDER]}/" + (f"stage-{quote(stage, safe='')}" if stage else "main")


def private_folder(name: str) -> Path:
    """Makes one in the run's folder, which the script may have cleared."""
    privacy.make_run_folder(run_folder := Path(os.environ[environment.RUN_FOLDER]))
    privacy.make(run_folder / name)
    return run_folder / name


def make_stage_folder(folder: Path) -> None:
    is_in_the_state_folder = folder.parent == Path(os.environ[environment.RUN_FOLDER])
    (privacy.make_run_folder if is_in_the_state_folder else privacy.claim_for_stages)(folder.parent)
    privacy.make(folder, privacy.READABLE)
    privacy.tighten(folder, privacy.READABLE)


def roots(output: str | None, tail: str) -> list[str]:
    """The best first. `output` is the script's own folder, which it may clear, or keep on a node's own disk."""
    run_folder = os.environ[environment.RUN_FOLDER]
    of_the_run = os.path.dirname(run_folder)
    if not output:
        return [of_the_run]
    output = checkpoints.locate(output)
    usual = f"{output.rstrip('/')}/{USUAL}"
    in_use = not os.path.islink(usual + tail) and any(Path(usual + tail).glob("*.ckpt"))
    if checkpoints.is_url(output) or in_use or _holds(output, run_folder):
        return [usual, of_the_run]
    if _device(output) == _device(run_folder) or _OF_ONE_NODE.fullmatch(mounts.kind_of(output)):
        return [of_the_run, usual]
    # The script has chosen another shared file system, likely for its room.
    beside = os.path.dirname(output)
    return [*[f"{beside}/.{USUAL}"] * (_device(beside) == _device(output)), usual, of_the_run]


def lead_to(folder: str, output: str | None, tail: str) -> None:
    """Leave a link at the usual place, if the checkpoints are elsewhere."""
    link = Path(checkpoints.locate(output or ""), USUAL + tail)
    if not output or checkpoints.is_url(output) or os.path.realpath(link) == os.path.realpath(folder):
        return
    try:
        if not mounts.dies_with_container(str(link.parent)):
            privacy.claim_for_stages(link.parent)
            with contextlib.suppress(FileNotFoundError):
                link.unlink() if link.is_symlink() else link.rmdir()
            link.symlink_to(folder)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise BridgeError(f"cannot be linked to from {link}") from None


def _holds(output: str, run_folder: str) -> bool:
    """Such a folder lasts as long as the ledger. A container may see it under another path."""
    parts = Path(run_folder).parts
    for at in range(1, len(parts)):
        with contextlib.suppress(OSError):
            if Path(output, *parts[at:]).samefile(run_folder):
                return True
    # Without the hooks, nothing has made the run's folder yet.
    return Path(run_folder).is_relative_to(os.path.realpath(output))


def _device(path: str) -> int:
    return next(os.stat(place).st_dev for place in (Path(path), *Path(path).parents) if os.path.exists(place))
