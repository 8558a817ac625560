"""Keeps the client on `PYTHONPATH` whatever the batch script does with it, and keeps us out of that script's way."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from bridge_client._protocol import environment, privacy
from bridge_client._protocol.fingerprints import digest
from host_agent import log
from host_agent.core.job import PathGuard
from host_agent.delivery import bundle


def client_path(folder: Path, environ: Mapping[str, str]) -> str:
    """What goes at the end of `PYTHONPATH`: the bundle on bare metal, and in a container."""
    return os.pathsep.join([str(_without_colon(folder, environ) / "python"), f"{environment.MOUNT}/kit/python"])


def first_node(folder: Path, private: Path, environ: Mapping[str, str], guard: PathGuard) -> dict[str, str]:
    """The variables for the batch script itself. Its files lie in `private`, where nobody deletes them."""
    found = {}
    if shutil.which("srun", path=environ.get("PATH")):
        shutil.copytree(folder / "host", private / "host", dirs_exist_ok=True)
        # /dev/shm may be mounted noexec.
        usable = (place / "host" for place in (private, _without_colon(folder, environ)))
        if host := next((place for place in usable if os.access(place / "srun", os.X_OK)), None):
            found["PATH"] = os.pathsep.join([str(host), environ.get("PATH", os.defpath)])
    if guard is not PathGuard.NONE:
        found["REQUEUE_BRIDGE_PATH_GUARD"] = guard.value
        found["BASH_ENV"] = str(shutil.copyfile(bundle.HOOKS / "bash_env.sh", private / "bash_env.sh"))
        found["REQUEUE_BRIDGE_BASH_ENV"] = environ.get("BASH_ENV", "")
    return found


def _without_colon(folder: Path, environ: Mapping[str, str]) -> Path:
    """A search path cannot hold one."""
    if os.pathsep not in str(folder):
        return folder
    data_home = environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    link = Path(data_home, "requeue-bridge", "kits", digest(str(folder)))
    try:
        for above in (link.parents[1], link.parent):
            privacy.make_in_home(above)
        # An earlier release may have let others put one there.
        if link.is_symlink() and link.readlink() != folder:
            link.unlink()
        link.symlink_to(folder)
    except FileExistsError:
        pass
    except OSError as error:
        log.say(
            f"warning: the colon in {folder} hides the client outside containers, and no link to it can be made in "
            f"{link.parent} ({error.strerror}); choose a --state-dir without a colon"
        )
    return link
