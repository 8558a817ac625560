"""Where scripts/install-test-tools put things, and cached installs of the checkout."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
TOOLS = Path(os.environ.get("REQUEUE_TEST_TOOLS") or f"/var/tmp/requeue-bridge-tools-{os.getuid()}")
VENV = TOOLS / "venv"
EXTRAS = TOOLS / "extras"
FINE_TUNING = TOOLS / "fine-tuning/site-packages"
MODELS = TOOLS / "models"
LIBRARIES = TOOLS / "libraries"
TORCHVISION = TOOLS / "torchvision"
DEEPSPEED = TOOLS / "deepspeed"
OLDEST_LIGHTNING = TOOLS / "oldest-lightning"
OLDER_TRANSFORMERS = TOOLS / "older-transformers"
STUBS_VENV = TOOLS / "stubs-venv"
APPTAINER = TOOLS / "apptainer/bin/apptainer"
SINGULARITY = TOOLS / "singularity/bin/singularity"
PYTHON_39 = TOOLS / "python-3.9"
PYTHON_NEWEST = TOOLS / "python-newest"
IMAGE = TOOLS / "image"
IMAGE_SQUASHFS = TOOLS / "image.sqsh"
# Other versions than the system's.
SLURMS = {version: TOOLS / f"slurm-{version}" for version in ("24.11", "26.05")}
CACHE = TOOLS / "cache"

PYXIS = Path("/usr/local/lib/slurm/spank_pyxis.so")
ENROOT_SYSCONF = Path("/usr/local/etc/enroot")
HAVE_PYXIS = PYXIS.exists() and ENROOT_SYSCONF.exists()

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SOURCES = ("pyproject.toml", "README.md", "LICENSE", "bridge_client", "host_agent", "pyxis_hooks")
DAY = 86400


def need(condition: object, reason: str, *, optional: bool = False) -> None:
    """Skip the test unless `condition` holds. In CI, where a skip would go unseen, fail unless `optional`."""
    if condition:
        return
    pytest = sys.modules.get("pytest")
    if pytest is None:
        raise RuntimeError(reason)
    if os.environ.get("CI") and not optional:
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def installed(path: Path) -> Path:
    need(path.exists(), f"{path} is missing: run scripts/install-test-tools as root on Debian")
    return path


def call(*argv: object, **options) -> str:
    """Run a command that must succeed, and return its output."""
    done = subprocess.run([str(word) for word in argv], capture_output=True, text=True, umask=0o022, **options)
    if done.returncode:
        raise RuntimeError(f"{done.args} exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def cached(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """A world-readable folder that `build` fills once for each key, however many processes ask at once."""
    CACHE.mkdir(exist_ok=True)
    CACHE.chmod(0o755)
    folder = CACHE / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
    done = folder.with_suffix(".done")
    with open(CACHE / f"{kind}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            for unused in CACHE.glob(f"{kind}-{'?' * 12}.done"):
                if unused.stat().st_mtime < time.time() - DAY:
                    unused.unlink()
                    shutil.rmtree(unused.with_suffix(""), ignore_errors=True)
            # Built in place, because a venv cannot be moved.
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            folder.chmod(0o755)
            build(folder)
        done.touch()
    return folder


@functools.cache
def wheel() -> Path:
    """The checkout's wheel. The sources are read once, so that an edit does not change a test run half way."""
    python = installed(VENV) / "bin/python"
    paths = [path for name in SOURCES for path in (CHECKOUT / name, *sorted((CHECKOUT / name).rglob("*")))]
    files = [
        (str(path.relative_to(CHECKOUT)), path.stat().st_mode & 0o100, path.read_bytes())
        for path in paths
        if path.is_file() and "__pycache__" not in path.parts
    ]

    def build(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as copy:
            for name, executable, content in files:
                path = Path(copy, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                path.chmod(0o755 if executable else 0o644)
            call(python, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, cwd=copy)

    return next(cached("wheel", files, build).glob("*.whl"))


def install_wheel(*uv_options: object, prefix: tuple[object, ...] = ()) -> None:
    """Install the wheel alone, compiled, since the users who run it cannot write bytecode."""
    options = ("--no-config", "--no-cache", "--offline", "--no-deps", "--compile-bytecode")
    call(*prefix, VENV / "bin/uv", "pip", "install", *options, *uv_options, wheel())


@functools.cache
def host_venv(python: str | Path = "/usr/bin/python3", root: Path | None = None) -> Path:
    """A venv with the wheel and its dependencies but no torch. With `root`, it is for that system's /usr."""
    enter = ("unshare", "--mount", "sh", "-c", 'mount --bind "$0/usr" /usr && exec "$@"', root) if root else ()
    version = call(*enter, python, "-c", "import sys; print(*sys.version_info[:2], sep='.')").strip()

    def download(folder: Path) -> None:
        options = ("--target", folder, "--python-version", version, "--only-binary=:all:", "--no-compile")
        call(VENV / "bin/python", "-m", "pip", "install", *options, "grpcio", "protobuf", "click")
        call(*enter, python, "-m", "compileall", "-q", folder)

    def build(folder: Path) -> None:
        dependencies = cached("dependencies", version, download)
        call(*enter, python, "-m", "venv", "--without-pip", folder)
        call("cp", "-alT", dependencies, folder / f"lib/python{version}/site-packages")
        install_wheel("--python", folder / "bin/python", prefix=enter)

    return cached("host", (wheel(), str(python), version, root), build)
