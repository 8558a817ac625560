"""The files that a program saves by itself, which are only ever read; and the agent's copies of them."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import stat
import time
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from bridge_client._protocol import archives, privacy
from bridge_client._protocol.fingerprints import digest
from host_agent.core.records import ALL_BYTES, Checkpoint, OwnSave, seconds
from host_agent.core.run import Run
from host_agent.core.wholeness import File, Files, Form
from host_agent.ledger import places

COPIES = "copies"
_PARTIAL = "partial-"
_END_BYTES = 1 << 16
# Of a folder, only its largest files are opened.
_MOST_OPENED = 16
_MOST_JSON_BYTES = 1 << 24
_PIECE_BYTES = 1 << 23
_SHARDS_INDEX = ".metadata"
# The file server's clock may be ahead of the ledger's.
_CLOCKS_DIFFER_SECONDS = 10.0


class Sight(NamedTuple):
    """One look at a file or a folder. `root` is its own record."""

    path: str
    root: os.stat_result
    files: Files
    changed_ns: int

    @property
    def modified_ns(self) -> int:
        return max(file.modified_ns for file in self.files.values())

    @property
    def was_moved(self) -> bool:
        """A write sets both times, and a rename or a link only one."""
        return self.root.st_ctime_ns > self.root.st_mtime_ns and self.root.st_ctime_ns >= self.modified_ns


def status_of(path: str) -> os.stat_result:
    """NFS answers `stat` from its cache, and asks the server only when a file is opened."""
    if not stat.S_ISREG((found := os.stat(path)).st_mode) and not stat.S_ISDIR(found.st_mode):
        return found
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def see(path: str, afresh: bool = True) -> Sight | None:
    """None where it is gone, or holds no file. A link gives what it leads to, since it may soon lead elsewhere."""
    with contextlib.suppress(OSError):
        path = os.path.realpath(path) if os.path.islink(path) else path
        root = status_of(path) if afresh else os.stat(path)
        found = dict(_walk(path, "")) if stat.S_ISDIR(root.st_mode) else {"": root}
        found = {name: one for name, one in found.items() if stat.S_ISREG(one.st_mode)}
        files = {name: File(one.st_ino, one.st_size, one.st_mtime_ns) for name, one in found.items()}
        return Sight(path, root, files, max(one.st_ctime_ns for one in (root, *found.values()))) if files else None
    return None


def _walk(folder: str, within: str) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path, f"{within}{entry.name}/")
            else:
                yield within + entry.name, entry.stat()


def version(files: Files) -> str:
    """A copy has the same."""
    return digest(sorted((name, file.size, file.modified_ns) for name, file in files.items()))


def largest(files: Files) -> list[str]:
    return sorted(files, key=lambda name: (-files[name].size, name))[:_MOST_OPENED]


def ends(path: str, name: str, size: int) -> str:
    """A digest of both ends of a file's first `size` bytes."""
    with open(_inside(path, name), "rb") as file:
        head = file.read(min(size, _END_BYTES))
        file.seek(start := max(len(head), size - _END_BYTES))
        return hashlib.sha256(head + file.read(size - start)).hexdigest()


def content(path: str, files: Files) -> str:
    is_all = len(files) <= _MOST_OPENED and all(file.size <= 2 * _END_BYTES for file in files.values())
    sizes = sorted((name, file.size) for name, file in files.items())
    return ALL_BYTES * is_all + digest(sizes, [ends(path, name, files[name].size) for name in largest(files)])


def form(path: str, files: Files, written: Files) -> Form:
    """From the formats whose end can be told without loading them: zip, JSON, and PyTorch's shards."""
    if "" in files:
        return _form_of_a_file(path, files[""].size)
    shards = {name for name in written if name.endswith(archives.SHARD)}
    for name in shards:
        # It is written last.
        if not (index := written.get(os.path.join(os.path.dirname(name), _SHARDS_INDEX))) or not index.size:
            return Form.TORN
    others = (name for name in largest(written) if name not in shards)
    if any(_form_of_a_file(_inside(path, name), files[name].size) is Form.TORN for name in others):
        return Form.TORN
    return Form.ENDED if shards else Form.UNKNOWN


def _form_of_a_file(path: str, size: int) -> Form:
    with open(path, "rb") as file:
        if (head := file.read(len(archives.MAGIC))) == archives.MAGIC:
            try:
                # The last end record may be that of an archive within.
                with zipfile.ZipFile(file) as archive:
                    is_own_end = any(not member.header_offset for member in archive.infolist())
            except (zipfile.BadZipFile, *archives.OTHER_DAMAGE):
                return Form.TORN
            return Form.ENDED if is_own_end else Form.UNKNOWN
        if path.endswith(".json") and head.lstrip()[:1] in (b"{", b"[") and size <= _MOST_JSON_BYTES:
            try:
                json.loads(head + file.read())
            except (ValueError, RecursionError) as error:
                return Form.UNKNOWN if getattr(error, "msg", "") == "Extra data" else Form.TORN
            return Form.PUBLISHED
    return Form.UNKNOWN


def _inside(path: str, name: str) -> str:
    return os.path.join(path, name) if name else path


class Copies:
    """Each lies in a folder that is named after its version, and has the name of its original."""

    def __init__(self, state_dir: Path, run: Run) -> None:
        self._state_dir, self.folder = state_dir, places.checkpoint_folder(state_dir, run.id) / COPIES
        starts = [seconds(one.start.time) if one.start else time.time() for one in run.attempts[1:]] + [time.time()]
        # The times at which the program was not running.
        self._breaks = [
            (seconds(one.end.time) + _CLOCKS_DIFFER_SECONDS, until)
            for one, until in zip(run.attempts, starts)
            if one.end
        ]

    def path(self, original: str, its_version: str) -> Path:
        return self.folder / its_version / os.path.basename(original)

    def make(self, path: str, files: Files) -> None:
        """Nothing comes of it if the original changes meanwhile."""
        places.make(self._state_dir, self.folder)
        if 2 * sum(file.size for file in files.values()) > shutil.disk_usage(self.folder).free:
            raise OSError("it would take more than half of the room that is left")
        partial, target = self.folder / f"{_PARTIAL}{secrets.token_hex(4)}", self.path(path, version(files))
        try:
            privacy.make(partial)
            for name, file in files.items():
                if not _copy(_inside(path, name), Path(_inside(str(partial / target.name), name)), file):
                    return
            # A framework may look for a folder that holds nothing.
            for folder, _, _ in os.walk(path):
                privacy.make(partial / target.name / os.path.relpath(folder, path))
            now, copy = see(path), see(str(partial / target.name))
            if now and copy and now.files == files and copy.files.keys() == files.keys() and not target.exists():
                privacy.make(target.parent)
                if version(copy.files) != version(files):
                    privacy.make(_alias(target.parent, copy.files))
                (partial / target.name).rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def all_but(self, versions: Collection[str]) -> list[Path]:
        """Those that may be deleted. A program may save where it has loaded from, and that is no copy."""
        with contextlib.suppress(OSError):
            others = (path for path in self.folder.iterdir() if path.name not in versions)
            return sorted(path for path in others if path.name.startswith(_PARTIAL) or is_as_copied(path))
        return []

    def remove(self) -> None:
        for folder in self.all_but(()):
            shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def locate(self, save: OwnSave, others: Collection[Sight] = ()) -> str | None:
        """Where it lies whole. The program may have renamed it to one of the `others`."""
        original = see(save.path)
        aliases = (one for one in others if _is_intact(one, save))
        for sight in (original, next(aliases, None), see(str(self.path(save.path, save.fingerprint)))):
            if sight and _is_intact(sight, save):
                return sight.path
        return original.path if original and self._still_holds(original, save) else None

    def _still_holds(self, sight: Sight, save: OwnSave) -> bool:
        """It has gained files, unless a launch's first save merely went on; or it was touched, to outlive a purge."""
        older = {name: file for name, file in sight.files.items() if file.modified_ns <= save.modified_ns}
        times = (file.modified_ns / 1e9 for name, file in sight.files.items() if name not in older)
        is_not_the_programs = all(any(since < at < until for since, until in self._breaks) for at in times)
        with contextlib.suppress(OSError):
            if save.interval is not None and content(sight.path, older) == save.content:
                return True
            # A write in place may leave both ends as they were. The end of an archive has checksums of the rest.
            is_archive = "" in sight.files and form(sight.path, sight.files, sight.files) is Form.ENDED
            ends_tell = is_not_the_programs or is_archive or save.content.startswith(ALL_BYTES)
            return ends_tell and content(sight.path, sight.files) == save.content
        return False


def is_as_copied(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        sights = filter(None, (see(str(path)) for path in folder.iterdir()))
        return all(version(one.files) == folder.name or _alias(folder, one.files).exists() for one in sights)
    return False


def _alias(folder: Path, files: Files) -> Path:
    """Notes the version of a copy whose file system has lost the fine digits of its times."""
    return folder / f".{version(files)}"


def _is_intact(sight: Sight, save: OwnSave) -> bool:
    folder = Path(sight.path).parent
    with contextlib.suppress(OSError):
        is_copy = folder.name == save.fingerprint and _alias(folder, sight.files).exists()
        is_unchanged = is_copy or version(sight.files) == save.fingerprint
        return is_unchanged and content(sight.path, sight.files) == save.content
    return False


def _copy(source: str, target: Path, expected: File) -> bool:
    privacy.make(target.parent)
    try:
        original = open(source, "rb")  # noqa: SIM115
    except FileNotFoundError:
        return False
    with original, open(target, "wb", opener=privacy.opener) as copy:
        while piece := original.read(_PIECE_BYTES):
            if os.fstat(original.fileno()).st_mtime_ns != expected.modified_ns:
                return False
            copy.write(piece)
        copy.flush()
        os.fsync(copy.fileno())
    os.utime(target, ns=(expected.modified_ns,) * 2)
    return True


def shown(state_dir: Path, run: Run, checkpoint: Checkpoint) -> str:
    """The path to give a user. A program's own may hold a torn save by now."""
    return (isinstance(checkpoint, OwnSave) and Copies(state_dir, run).locate(checkpoint)) or checkpoint.path
