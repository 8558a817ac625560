"""The folder of one run and stage: choosing it, publishing into it, and pruning it."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Callable, NamedTuple

from bridge_client._protocol import checkpoints, checksums, environment, privacy
from bridge_client._protocol.checkpoints import NAME, PARTIAL, Checkpoint
from bridge_client._protocol.errors import BridgeError
from bridge_client._ranks.group import Group, RankFailed
from bridge_client._storage import mounts, places, shares

# For a network file system to show one node what another has made.
_VISIBLE_SECONDS = 5.0


def is_ours(path: str, stage: str) -> bool:
    """Also under another root, as when each attempt has a new output folder."""
    folder, name = os.path.split(path)
    return folder.endswith(_tail(stage)) and bool(NAME.fullmatch(name))


def _tail(stage: str) -> str:
    return f"/{os.environ[environment.RUN]}/{os.path.basename(places.default_place(stage))}"


class Draft(NamedTuple):
    """A checkpoint that is written at `partial`, and gets its `path` once it is whole. Any failure removes it."""

    path: str
    partial: str
    seal: Callable[[Mapping[str, str]], str]

    def write(self, group: Group, work: Callable[[], object]) -> str:
        """Have each rank do its part. Returns the first text that any of them has returned."""
        with self._removed_if_it_fails(group):
            return str(group.each(lambda: _guarded(work) or None, lambda texts: next(filter(None, texts), "")))

    def publish(self, group: Group) -> str:
        """Returns its fingerprint."""
        with self._removed_if_it_fails(group):
            return shares.read(
                group,
                self.partial,
                lambda: checkpoints.files_of(self.partial),
                lambda name: _synced_part(self.partial, name),
                lambda parts: _guarded(lambda: self.seal(parts)),
            )

    @contextlib.contextmanager
    def _removed_if_it_fails(self, group: Group) -> Iterator[None]:
        try:
            yield
        except RankFailed:
            raise
        except BridgeError as error:
            if group.rank == 0:
                _remove(self.path if self.partial == self.path else os.path.dirname(self.partial))
            raise _not_saved(self.path, error) from None


class Folder:
    """Rank 0 touches the disk."""

    def __init__(self, group: Group, stage: str, dirpath: str | None, default_root: str | None) -> None:
        self._tail = _tail(stage)
        self._spared: set[str] = set()
        self._owner = -1
        self._output, problems = default_root if dirpath is None else None, []
        # A root with a timestamp in it may differ between ranks.
        roots = group.on(
            0, lambda: places.roots(default_root, self._tail) if dirpath is None else [checkpoints.locate(dirpath)]
        )
        for root in roots:
            self.path: str = root.rstrip("/") + self._tail
            try:
                group.on(0, self._create)
                group.each(lambda: self._await_sight(group.rank))
                return
            except RankFailed:
                raise
            except BridgeError as error:
                problems.append(f"{root} {error}")
        place = checkpoints.locate(roots[0])
        raise BridgeError(
            f"checkpoints cannot be kept: {'; '.join(problems)}. Choose a writable folder on the shared file system "
            f"with dirpath=, and mount it: `srun --container-mounts={place}:{place}` or `apptainer --bind {place}`"
        )

    def draft(self, group: Group, step: int, final: bool) -> Draft:
        path, partial = group.on(0, lambda: self._begin(step, final))
        return Draft(path, partial, lambda parts: self._seal(partial, path, parts, final))

    def is_there(self, group: Group) -> bool:
        """Also puts back the link to it. The script may have cleared either."""

        def look() -> bool:
            there = checkpoints.is_url(self.path) or os.path.isdir(self.path)
            with contextlib.suppress(BridgeError):
                places.lead_to(self.path, self._output if there else None, self._tail)
            return there

        return group.on(0, look)

    def unrecorded(self, group: Group, recorded: list[Checkpoint]) -> list[Checkpoint]:
        """Published past the ledger's newest step while the agent was dead or its disk was full; newest first."""
        newest = (recorded[0].step or 0) if recorded else -1
        known = {checkpoint.path for checkpoint in recorded}
        found = [
            (int(match[1]), bool(match[2]), path)
            for path in group.on(0, self._published)
            if (match := NAME.fullmatch(os.path.basename(path))) and path not in known and int(match[1]) > newest
        ]
        noted = group.on(0, lambda: self._noted([path for _, _, path in found])) if found else {}
        return [Checkpoint(path, step, final, noted.get(path, "")) for step, final, path in sorted(found, reverse=True)]

    def spare(self, group: Group, path: str) -> None:
        """From now on `prune` passes it over."""
        self._spared.add(path)

        def mark() -> None:
            with contextlib.suppress(OSError):
                Path(_spare_mark(path)).touch(0o600)

        group.on(0, mark)

    def prune(self, group: Group, known: list[str], keep: int) -> None:
        """`known` are the newest, in order. The ledger does not offer all that there are."""

        def remove() -> None:
            paths = dict.fromkeys([*known, *sorted(self._published(), reverse=True)])
            spared = self._spared | {path for path in paths if os.path.lexists(_spare_mark(path))}
            for path in [path for path in paths if path not in spared][keep:]:
                _remove(path)

        group.on(0, remove)

    def _published(self) -> list[str]:
        """In a folder that others may write to, only this user's."""
        with contextlib.suppress(OSError):
            named = (path for path in self._listing() if NAME.fullmatch(os.path.basename(path)))
            return [path for path in named if os.lstat(path).st_uid == self._owner]
        return []

    def _listing(self) -> list[str]:
        # An object store has no atomic rename, so there only the ledger says what is whole.
        return [f"{self.path}/{name}" for name in os.listdir(self.path)] if os.path.isdir(self.path) else []

    def _begin(self, step: int, final: bool) -> tuple[str, str]:
        """Its path, and where to write it: in a private folder, since the writer gives it the script's umask."""
        stem = f"attempt-{int(os.environ[environment.ATTEMPT]):04}-step-{step:08}" + ("-final" if final else "")
        name, copy = f"{stem}.ckpt", 1
        while checkpoints.exists(f"{self.path}/{name}"):
            copy += 1
            name = f"{stem}-{copy}.ckpt"
        if checkpoints.is_url(path := f"{self.path}/{name}"):
            return path, path
        try:
            _remove(scratch := f"{self.path}/{PARTIAL}{name}")
            os.mkdir(scratch, privacy.PRIVATE)
        except OSError as error:
            raise _not_saved(path, error) from None
        return path, f"{scratch}/{PARTIAL}{name}"

    def _seal(self, partial: str, path: str, known: Mapping[str, str], final: bool) -> str:
        names = checkpoints.files_of(partial)
        found = checkpoints.fingerprint(partial, {one: known.get(one) or _synced_part(partial, one) for one in names})
        if partial != path:
            # A hard link has the mode of the script's own file.
            if not final and (os.path.isdir(partial) or os.stat(partial).st_nlink == 1):
                privacy.tighten(partial)
            if os.path.isdir(partial):
                _sync(partial)
            self._note(path, found)
            os.rename(partial, path)
            _remove(os.path.dirname(partial))
            # Some network file systems cannot sync a folder.
            with contextlib.suppress(OSError):
                _sync(self.path)
        return found

    def _note(self, path: str, fingerprint: str) -> None:
        """For when the ledger misses it. The checkpoint is worth more than this line."""
        with contextlib.suppress(OSError), open(f"{self.path}.sums", "a", opener=privacy.opener) as file:
            print(f"\n{os.path.basename(path)} {fingerprint} .", end="", file=file, flush=True)
            os.fsync(file.fileno())

    def _noted(self, paths: list[str]) -> dict[str, str]:
        """Their fingerprints. A line without its full stop is torn."""
        with contextlib.suppress(OSError):
            lines = re.findall(r"^(\S+) (\S+) \.$", Path(f"{self.path}.sums").read_text(errors="replace"), re.MULTILINE)
            return {path: fingerprint for name, fingerprint in lines if (path := f"{self.path}/{name}") in paths}
        return {}

    def _create(self) -> None:
        if mounts.dies_with_container(self.path):
            raise BridgeError("dies with the container")
        try:
            if checkpoints.is_url(self.path):
                system, inner = checkpoints.remote(self.path)
                system.makedirs(inner, exist_ok=True)
                system.pipe(f"{inner}/{PARTIAL}probe", b"probe")
                system.rm(f"{inner}/{PARTIAL}probe")
                return
            places.make_stage_folder(Path(self.path))
            self._probe()
            self._sign()
        except (OSError, ImportError, ValueError) as error:
            raise BridgeError(f"cannot be written ({error})") from None
        for path in self._listing():
            if os.path.basename(path).startswith(PARTIAL):
                _remove(path)
        places.lead_to(self.path, self._output, self._tail)

    def _probe(self) -> None:
        (probe := Path(f"{self.path}/{PARTIAL}{secrets.token_hex(4)}")).touch(0o600)
        try:
            # In a container, and on some file systems, this user's files have another number than the process.
            self._owner = probe.stat().st_uid
            probe = probe.rename(f"{probe}-renamed")
        except OSError as error:
            raise BridgeError(f"cannot rename ({error.strerror}), so a save there could be torn") from None
        finally:
            _remove(str(probe))
        if os.stat(self.path).st_uid != self._owner:
            raise BridgeError("has a folder for this run that belongs to another user")

    def _sign(self) -> None:
        """`--run-id` can give two ledgers the same name, and neither may load or prune the other's checkpoints."""
        sign, began = Path(f"{self.path}.run"), os.environ.get(environment.RUN_BEGAN, "")
        signed = sign.read_text() if sign.exists() else ""
        if signed and signed != began and self._listing():
            raise BridgeError(f"holds another run of this name, begun at {signed} (delete {sign} to take it over)")
        if signed != began:
            with open(sign, "w", opener=privacy.opener) as file:
                file.write(began)

    def _await_sight(self, rank: int) -> None:
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while not (checkpoints.is_url(self.path) or os.path.isdir(self.path)):
            if time.monotonic() > deadline:
                raise BridgeError(f"is not shared: rank {rank} cannot see it")
            # Listing a folder makes NFS forget that a name was absent from it.
            for depth in (3, 2, 1):
                with contextlib.suppress(OSError):
                    os.listdir(self.path.rsplit("/", depth)[0])
            time.sleep(0.1)


def _spare_mark(path: str) -> str:
    return f"{os.path.dirname(path)}/.keep-{os.path.basename(path).removesuffix('.ckpt')}"


def _guarded(work: Callable[[], object]) -> str:
    """PyTorch reports a full disk as a RuntimeError."""
    try:
        with shares.plain_errors():
            result = work()
    except BridgeError:
        raise
    except Exception as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise BridgeError(f"{type(cause).__name__}: {cause}") from error
    return result if isinstance(result, str) else ""


def _not_saved(path: str, error: Exception) -> BridgeError:
    return BridgeError(
        f"could not save {path}: {error}. Earlier checkpoints are untouched; check the space and quota there"
    )


def _synced_part(path: str, name: str) -> str:
    """The file is read from the page cache while the storage takes it."""
    found: list[str] = []
    syncs = [] if checkpoints.is_url(name) else [lambda: _sync(name)]
    checksums.at_once([lambda: found.append(checkpoints.part(path, name)), *syncs])
    return found[0]


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: str) -> None:
    # A file left over costs space; an error here would cost the requeue.
    with contextlib.suppress(OSError):
        if checkpoints.is_url(path):
            system, inner = checkpoints.remote(path)
            system.rm(inner, recursive=True)
        elif os.path.isdir(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)
