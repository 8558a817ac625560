"""How the agent and the client make their folders and files: closed to other users, and out of git's sight.

The mode is given at creation. There neither a umask nor a default ACL can widen it, and the umask stays the script's.
"""

from __future__ import annotations

import contextlib
import fnmatch
import os
import stat
from collections.abc import Sequence
from pathlib import Path

# For the owner alone; and on the way to a final model, which others may read as far as the umask lets them.
PRIVATE, READABLE = 0o700, 0o755
IGNORE_FILE = ".gitignore"
EVERYTHING = ("*",)
# Under Lightning's `default_root_dir`, or hidden beside it.
USUAL = "requeue-checkpoints"
# What a folder that is named after a run holds, wherever its checkpoints are.
STAGES = ("main", "main.run", "main.sums", "stage-*")
# And what the one in the state folder holds besides.
WORKING_FILES = ("starts", "random", "compare", "copies", "inventories", "logs", "reports-*", "mail-*")
_HEADING = "# Made by requeue-bridge.\n"


def opener(path: str, flags: int) -> int:
    """For `open`."""
    return os.open(path, flags, PRIVATE & 0o666)


def make(folder: str | Path, mode: int = PRIVATE) -> None:
    """One that is there stays as it is. The folders above it are the user's."""
    os.makedirs(folder, mode, exist_ok=True)


def make_in_home(folder: Path) -> None:
    """XDG wants the folders above it private too, where they have to be made."""
    for missing in reversed([one for one in (folder, *folder.parents) if not one.exists()]):
        make(missing)
    tighten(folder)


def claim(folder: str | Path, mode: int = PRIVATE, names: Sequence[str] = EVERYTHING) -> None:
    """Make a folder, or tighten the one that is there, and have git ignore what we put in it.

    `names` are patterns of that. A folder that holds anything else is also the user's, and keeps its mode.
    """
    make(folder, mode)
    with contextlib.suppress(OSError):
        if is_open(folder, mode) and holds_only(folder, names):
            tighten(folder, mode)
    with contextlib.suppress(OSError):
        _ignore(Path(folder), mode, names)


def claim_for_stages(folder: Path) -> None:
    """The folder of a run, and the one above it if that is ours too. A `dirpath` is the user's."""
    if folder.parent.name in (USUAL, f".{USUAL}"):
        claim(folder.parent, READABLE)
    claim(folder, READABLE, STAGES)


def make_run_folder(folder: Path) -> None:
    """The one for its checkpoints, two levels down in the state folder. The script may have cleared all three."""
    for above in (folder.parents[1], folder.parent):
        make(above, READABLE)
    claim(folder, READABLE, (*STAGES, *WORKING_FILES))


def is_open(path: str | Path, mode: int = PRIVATE) -> bool:
    """Whether others may do more with it than `mode` allows. Where it has an ACL, the group's bits limit that."""
    with contextlib.suppress(OSError):
        found = os.lstat(path).st_mode
        return not stat.S_ISLNK(found) and bool(found & 0o077 & ~mode)
    return False


def tighten(path: str | Path, mode: int = PRIVATE) -> None:
    """Not through a link, and not another user's. Some file systems have no modes."""
    with contextlib.suppress(OSError):
        if is_open(path, mode) and _may_change(path):
            os.chmod(path, stat.S_IMODE(os.lstat(path).st_mode) & ~(0o077 & ~mode))


def share(path: str) -> None:
    """Give it the mode that it would have as a new file or folder of the user's. Only a new one shows what that is."""
    with contextlib.suppress(OSError):
        os.mkdir(probe := f"{os.path.dirname(path)}/.probe-{os.urandom(4).hex()}")
        usual = os.stat(probe).st_mode & (0o077 if os.path.isdir(path) else 0o066)
        os.rmdir(probe)
        os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) | usual)


def remove_if_empty(folder: Path) -> None:
    """Undoes `claim`."""
    with contextlib.suppress(OSError):
        if os.listdir(folder) == [IGNORE_FILE] and (folder / IGNORE_FILE).read_bytes().startswith(_HEADING.encode()):
            (folder / IGNORE_FILE).unlink()
        folder.rmdir()


def _may_change(path: str | Path) -> bool:
    """The kernel refuses all but root. Some file systems show another number for this user."""
    return os.geteuid() != 0 or os.lstat(path).st_uid == 0


def holds_only(folder: str | Path, names: Sequence[str]) -> bool:
    if names == EVERYTHING:
        return True
    return all(any(fnmatch.fnmatchcase(found, name) for name in (IGNORE_FILE, *names)) for found in os.listdir(folder))


def _ignore(folder: Path, mode: int, names: Sequence[str]) -> None:
    """A link leads to a folder of the user's choice, and a file that is there already may be the user's."""
    path = folder / IGNORE_FILE
    if os.path.islink(folder) or (os.path.lexists(path) and os.lstat(path).st_size):
        return
    for above in list(folder.parents)[:3]:
        with contextlib.suppress(OSError):
            if (above / IGNORE_FILE).read_bytes() == _rules(EVERYTHING):
                return
    # Not emptied: other ranks may be writing the same.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode & 0o666), "wb") as file:
        file.write(_rules(names))


def _rules(names: Sequence[str]) -> bytes:
    return (_HEADING + "".join(f"/{name}\n" for name in (IGNORE_FILE, *names))).encode()
