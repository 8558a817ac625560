"""The client bundle: a folder on the shared disk with all that the hooks bring into a container.

It holds no secret and nothing of one job. Its name is a hash of its sources, so jobs share it, and a job that
inherits the variables which point at it still finds it later.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import pyxis_hooks
from bridge_client._protocol import environment, privacy
from bridge_client._protocol.version import VERSION
from host_agent.errors import AgentError
from host_agent.ownership import is_own, require_own

HOOKS = Path(pyxis_hooks.__file__).parent
ENROOT_HOOK = "90-requeue-bridge.sh"
_CLIENT = Path(environment.__file__).parents[1]
_SCRATCH = ".partial-"
_NAMES = ("[0-9a-f]" * 16, "[0-9a-f]" * 16 + "-*", f"{_SCRATCH}*")
_ENTRY_POINTS = "".join(
    f"[{package}.callbacks_factory]\nrequeue_bridge = bridge_client.automatic:callbacks\n"
    for package in ("lightning.pytorch", "pytorch_lightning")
)


def build(state_dir: Path, environ: Mapping[str, str]) -> Path:
    links = _users_enroot_files(environ)
    sources = sorted(path for top in (_CLIENT, HOOKS) for path in top.rglob("*") if "__pycache__" not in path.parts)
    stamps = [(path, path.stat().st_mtime_ns) for path in sources if path.is_file()]
    name = hashlib.sha256(ascii((os.getuid(), stamps, links)).encode()).hexdigest()[:16]
    kits = state_dir / "kits"
    if kits.exists() and not is_own(kits):
        require_own(kits := state_dir / f"kits-{os.getuid()}")
    privacy.claim(kits, names=_NAMES)
    # One that is not trusted is left where it is, since a job may be running from it.
    choices = (kits / (f"{name}-{number}" if number else name) for number in itertools.count())
    folder = next(place for place in choices if not os.path.lexists(place) or _only_ours(place))
    if folder.exists():
        return folder
    with tempfile.TemporaryDirectory(dir=kits, prefix=_SCRATCH) as scratch:
        # Where the file system has no modes, no other would look any better.
        if privacy.is_open(scratch, privacy.READABLE) and is_own(kits / name):
            return kits / name
        _fill(Path(scratch, "bundle"), links)
        try:
            Path(scratch, "bundle").rename(folder)
        except OSError as error:
            # Another task of the array was quicker.
            if not folder.exists():
                raise AgentError(
                    f"{state_dir} cannot rename ({error.strerror}), so nothing could be saved there safely; "
                    "give --state-dir a folder on an ordinary shared file system"
                ) from None
    return folder


def _fill(folder: Path, links: Mapping[str, Path]) -> None:
    shutil.copytree(_CLIENT, folder / "python" / "bridge_client")
    # Lightning finds the callback through these entry points.
    metadata = folder / "python" / f"requeue_bridge-{VERSION}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: requeue-bridge\nVersion: {VERSION}\n")
    (metadata / "entry_points.txt").write_text(_ENTRY_POINTS)
    # Under a name of its own, so that no Python has to import the client as it starts.
    shutil.copyfile(_CLIENT / "_startup/start.py", folder / "python" / "requeue_bridge_start.py")
    for name in ("sitecustomize.py", "requeue_bridge_boot.py"):
        shutil.copyfile(HOOKS / name, folder / "python" / name)
    (folder / "requeue-bridge.pth").write_text(
        f"{environment.MOUNT}/kit/python\n"
        "import sys; sys.version_info >= (3, 9) and __import__('requeue_bridge_boot')\n"
    )
    # A wheel does not always keep the run bit, and enroot skips a hook without it.
    for source, target in (
        (ENROOT_HOOK, f"enroot/hooks.d/{ENROOT_HOOK}"),
        ("apptainer.sh", "apptainer.sh"),
        ("command.sh", "bin/bridge-requeue"),
        ("command.sh", "bin/scontrol"),
        ("srun.sh", "host/srun"),
        ("srun.sh", "host/sbatch"),
    ):
        (folder / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(HOOKS / source, folder / target)
        (folder / target).chmod(0o755)
    for name, destination in links.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(destination)
    # Python would make these with the script's umask. What it writes into them gets the mode of the source.
    for source_file in list(folder.rglob("*.py")):
        privacy.make(source_file.with_name("__pycache__"), privacy.READABLE)
    # A container sees the bundle without the private folder above it, and may read it under another user's id.
    for path in _contents(folder):
        privacy.tighten(path, privacy.READABLE)


def _contents(folder: Path) -> Iterator[str]:
    yield str(folder)
    yield from (os.path.join(above, name) for above, folders, files in os.walk(folder) for name in (*folders, *files))


def _only_ours(folder: Path) -> bool:
    """Whether no other user can have written any of it."""
    owner = folder.parent.stat().st_uid
    for path in _contents(folder):
        # Another job's Python may be writing its caches.
        with contextlib.suppress(FileNotFoundError):
            if os.lstat(path).st_uid != owner or privacy.is_open(path, privacy.READABLE):
                return False
    return not folder.is_symlink()


def _users_enroot_files(environ: Mapping[str, str]) -> dict[str, Path]:
    """Our ENROOT_CONFIG_PATH would hide the user's hooks, mounts, environment and credentials."""
    own = Path(environ.get("ENROOT_CONFIG_PATH") or _enroot_config_path(environ)).absolute()
    found = [*own.glob("*"), *own.glob("hooks.d/*")]
    return {
        f"enroot/{path.relative_to(own)}": path for path in sorted(found) if path.name not in ("hooks.d", ENROOT_HOOK)
    }


def _enroot_config_path(environ: Mapping[str, str]) -> str:
    """The site's setting, else enroot's default."""
    for site in dict.fromkeys(
        filter(None, [environ.get("ENROOT_SYSCONF_PATH"), "/etc/enroot", "/usr/local/etc/enroot"])
    ):
        for path in [Path(site, "enroot.conf"), *sorted(Path(site).glob("enroot.conf.d/*.conf"))]:
            with contextlib.suppress(OSError):
                if setting := re.search(
                    r"^\s*ENROOT_CONFIG_PATH[ \t=]+(.+)$", os.fsdecode(path.read_bytes()), re.MULTILINE
                ):
                    # The administrator's value is shell text, and enroot evaluates it the same way.
                    echo = subprocess.run(["bash", "-c", f"echo {setting[1]}"], env=environ, capture_output=True)
                    return os.fsdecode(echo.stdout).strip()
    return os.path.join(environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "enroot")
