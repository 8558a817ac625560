"""Training images without Slurm: a small root, with packages mounted because torch is too big to unpack."""

from __future__ import annotations

import functools
import importlib.metadata
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from . import tools
from .tools import HAVE_PYXIS as HAVE_PYXIS

RUNTIMES = ("apptainer", "pyxis")
VARIANTS = ("client", "plain", "bare")
DIST_PACKAGES = "/usr/local/lib/python3.11/dist-packages"
NOT_IN_BARE = {"grpcio", "protobuf", "tensorboard", "tensorboard-data-server", "click"}
TORCHRUN = "#!/usr/bin/python3\nfrom torch.distributed.run import main\nmain()\n"


@functools.cache
def packages(variant: str) -> Path:
    """The image's dist-packages. "client" has our wheel, "plain" lacks it, and "bare" lacks its dependencies too."""
    if variant not in VARIANTS:
        raise ValueError(f"{variant!r} is not one of {VARIANTS}")
    source = tools.installed(tools.VENV / "lib/python3.11/site-packages")

    def ours(path: Path) -> bool:
        return "requeue_bridge" in path.name

    def build(folder: Path) -> None:
        tools.call("cp", "-al", *(path for path in source.iterdir() if not ours(path)), folder)
        (folder / "bin").mkdir(mode=0o755)
        (folder / "bin/torchrun").write_text(TORCHRUN)
        (folder / "bin/torchrun").chmod(0o755)
        if variant == "client":
            tools.install_wheel("--python", "/usr/bin/python3", "--target", folder)
        if variant == "bare":
            _uninstall(folder, NOT_IN_BARE)

    versions = sorted(path.name for path in source.glob("*.dist-info") if not ours(path))
    return tools.cached(variant, (versions, variant == "client" and tools.wheel()), build)


def _uninstall(folder: Path, names: set[str]) -> None:
    for package in list(importlib.metadata.distributions(path=[str(folder)])):
        if re.sub("[_.]", "-", package.metadata["Name"].lower()) in names:
            # Whole folders, since an empty one would still import as a namespace package.
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                path = folder / top
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def mounts(variant: str) -> dict[Path, str]:
    """What to mount read-only, and where, to make the small root into this variant."""
    folder = packages(variant)
    return {folder: DIST_PACKAGES, **{path: f"/usr/local/bin/{path.name}" for path in (folder / "bin").iterdir()}}


def container(runtime: str, variant: str, options: Sequence[str], shared: Path, mount_shared: bool) -> str:
    binds = [f"{source}:{target}:ro" for source, target in mounts(variant).items()]
    if mount_shared:
        binds.append(f"{shared}:{shared}")
    else:
        binds += [f"{path}:{path}:ro" for path in (shared / "examples", shared / "workloads") if path.exists()]
    workdir = '"$PWD"' if mount_shared else "/tmp"
    if runtime == "pyxis":
        return _pyxis(binds, workdir, options)
    return _apptainer(tools.SINGULARITY if runtime == "singularity" else tools.APPTAINER, binds, workdir, options)


def _apptainer(program: Path, binds: list[str], workdir: str, options: Sequence[str]) -> str:
    # By default it would mount /var/tmp, and with that the whole cluster and the host's own copy of the product.
    contained = {"--contain", "--containall", "-c", "-C"} & set(options)
    hidden = ["--no-mount=home,cwd"] if contained else ["--no-mount=home,cwd,tmp", "--bind=/tmp"]
    words = [str(tools.installed(program)), "--quiet", "exec", *hidden, f"--bind={','.join(binds)}"]
    return " ".join([shlex.join(words), f"--pwd={workdir}", *options, shlex.quote(str(tools.installed(tools.IMAGE)))])


def _pyxis(binds: list[str], workdir: str, options: Sequence[str]) -> str:
    # A second --container-mounts would replace ours, so the caller's are merged in.
    flag = "--container-mounts="
    more = "".join(f",{option.removeprefix(flag)}" for option in options if option.startswith(flag))
    words = [f"--container-image={tools.installed(tools.IMAGE_SQUASHFS)}", flag + ",".join(binds)]
    others = [option for option in options if not option.startswith(flag)]
    return " ".join([shlex.join(words) + more, f"--container-workdir={workdir}", *others])
