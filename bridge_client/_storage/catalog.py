"""One stage's checkpoints: which there are, which to resume from, and adding one."""

from __future__ import annotations

import dataclasses
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Callable, Union

from bridge_client._protocol import checkpoints, environment, privacy
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.fingerprints import OWN
from bridge_client._protocol.text import say
from bridge_client._ranks.group import Group
from bridge_client._storage import shares
from bridge_client._storage.folder import Folder, is_ours
from bridge_client._storage.places import default_place

PathLike = Union[str, "os.PathLike[str]"]
# As many as the agent offers.
_KNOWN = 64
# Between the looks at checkpoints that cannot be read, for all of them together.
_PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0)


class Catalog:
    """Saves go to `dirpath`; else where they last, with a link from under `default_root`."""

    def __init__(self, dirpath: PathLike | None = None, keep: int = 2, default_root: str | None = None) -> None:
        if keep < 1:
            raise ValueError(f"keep={keep} would leave nothing to resume from; make it 1 or more")
        # Newest first.
        self.known: list[Checkpoint] = []
        # The run has gone back from these.
        self._abandoned: list[Checkpoint] = []
        self._dirpath = None if dirpath is None else os.fspath(dirpath)
        self._keep = keep
        self._default_root = default_root
        self._stage = ""
        self._folder: Folder | None = None

    @property
    def newest_path(self) -> str:
        return self.known[0].path if self.known else ""

    def open(self, group: Group, stage: str, recorded: Iterable[Checkpoint], abandoned: Iterable[Checkpoint]) -> None:
        self._stage, self.known, self._abandoned = stage, list(recorded), list(abandoned)
        if self._dirpath is not None:
            self.folder(group)

    def refuse_urls(self, group: Group, why: str) -> None:
        """Before the folder is chosen. One that the script has only given for its output is passed over."""
        if self._dirpath is not None and checkpoints.is_url(checkpoints.locate(self._dirpath)):
            raise BridgeError(f"{why}, such as {self._dirpath}; give dirpath a folder on the shared file system")
        if self._dirpath is None and checkpoints.is_url(checkpoints.locate(self._default_root or "")):
            group.say(f"{why}, so checkpoints go to the run's folder and not to {self._default_root}")
            self._default_root = None

    def folder(self, group: Group) -> Folder:
        """Made at the first call, which raises where no checkpoint could be kept."""
        if self._folder is None:
            self._folder = Folder(group, self._stage, self._dirpath, self._default_root)
        return self._folder

    def newest_good(self, group: Group, may_be_gone: bool = False) -> Checkpoint | None:
        """None if there never was one. Raises if all are lost, unless they `may_be_gone`."""
        if self._folder is not None or group.on(0, lambda: os.path.isdir(default_place(self._stage))):
            recorded = [*self.known, *self._abandoned]
            # Names sort by attempt. What an earlier one has left past the newest step, the run has gone back from.
            last = max((os.path.basename(one.path) for one in recorded if is_ours(one.path, self._stage)), default="")
            found = self.folder(group).unrecorded(group, self.known)
            self.known = [one for one in found if os.path.basename(one.path) > last] + self.known
        pauses = iter(_PAUSES)
        for at, checkpoint in enumerate(self.known):
            if (problem := _check(group, checkpoint, pauses)) is None:
                del self.known[:at]
                return checkpoint
            group.say(f"warning: cannot resume from {checkpoint.path}: {problem}")
            # A failing disk can also look like damage.
            if problem != checkpoints.GONE and is_ours(checkpoint.path, self._stage):
                self.folder(group).spare(group, checkpoint.path)
                group.say(f"{checkpoint.path} will not be pruned; delete it once you no longer need it")
        if self.known and not may_be_gone:
            raise BridgeError(
                f"all {len(self.known)} recorded checkpoints of run {os.environ[environment.RUN]} are gone or damaged; "
                "restore one, or mount its folder at the same path; to start from zero, submit a new job"
            )
        if self.known:
            group.say(
                "warning: this fit has no checkpoint left, so it trains afresh; keep the script from deleting them"
            )
        self.known = []
        return None

    def save(self, group: Group, write: Callable[[str], object], step: int, final: bool) -> Checkpoint:
        """Have `write(path)` make a file or folder, and verify and publish it."""
        if self._folder is not None and not self._folder.is_there(group):
            self._folder = None
        folder, began = self.folder(group), time.monotonic()
        path, fingerprint = folder.publish(group, write, step, final)
        return Checkpoint(path, step, final, fingerprint, save_seconds=time.monotonic() - began)

    def describe(self, group: Group, path: PathLike, step: int | None, final: bool, since: float | None) -> Checkpoint:
        """One that the loop has written itself, in a save that began at the time `since`."""
        # The other ranks may still be writing.
        path = group.collect(None, lambda _: checkpoints.locate(path))
        if final and is_ours(path, self._stage):
            group.on(0, lambda: privacy.share(path))
        if self.newest_path == path and not (self.known[0].fingerprint or OWN).startswith(OWN):
            return dataclasses.replace(self.known[0], final=final or self.known[0].final)
        if not group.on(0, lambda: checkpoints.is_url(path) or os.path.exists(path)):
            raise BridgeError(f"the checkpoint {path} does not exist; write it before telling the agent")
        fingerprint = shares.own_fingerprint(group, path)
        seconds = None if since is None else time.monotonic() - since
        return Checkpoint(path, None if step is None else int(step), final, fingerprint, save_seconds=seconds)

    def copy(self, group: Group, theirs: Checkpoint) -> Checkpoint:
        """Of one that the script has saved, into a place of ours that is never pruned."""
        place = f"{self.folder(group).path}/sound-{theirs.step}"
        path = f"{place}/{os.path.basename(theirs.path)}"

        def copy() -> None:
            if checkpoints.is_url(place) or checkpoints.is_url(theirs.path):
                raise BridgeError("one of the two is at a URL")
            try:
                shutil.rmtree(place, ignore_errors=True)
                privacy.make(place)
                shutil.copytree(theirs.path, path) if os.path.isdir(theirs.path) else shutil.copy(theirs.path, path)
            except OSError as error:
                raise BridgeError(str(error)) from None

        group.on(0, copy)
        return dataclasses.replace(theirs, path=path, save_seconds=None)

    def add(self, checkpoint: Checkpoint) -> Checkpoint:
        older = (one for one in self.known if one.path != checkpoint.path)
        # However many have diverged since, the sound ones stay known.
        kept = [one for at, one in enumerate(older, 1) if at < self._keep or not one.diverged]
        self.known = [checkpoint, *kept[: max(_KNOWN - 1, self._keep)]]
        return checkpoint

    def prune(self, group: Group) -> None:
        """Only once the newest is in the ledger. The last one with finite weights stays, however old it is."""
        folder = self.folder(group)
        for one in self._abandoned:
            if not one.diverged and is_ours(one.path, self._stage):
                folder.spare(group, one.path)
        self._abandoned = []
        own = [one for one in self.known if is_ours(one.path, self._stage)]
        kept = dict.fromkeys(one.path for one in (*own[: self._keep], *[one for one in own if not one.diverged][:1]))
        folder.prune(group, list({**kept, **dict.fromkeys(one.path for one in own)}), max(len(kept), self._keep))
        self.known = [one for one in self.known if one not in own or one.path in kept]


def _check(group: Group, checkpoint: Checkpoint, pauses: Iterator[float]) -> str | None:
    return shares.read(
        group,
        checkpoint.path,
        lambda: checkpoints.files_to_check(checkpoint),
        lambda name: checkpoints.check_sums(name, checkpoint),
        lambda passed: _problem(checkpoint, pauses, passed),
    )


def _problem(checkpoint: Checkpoint, pauses: Iterator[float], passed: Mapping[str, str]) -> str | None:
    while True:
        try:
            # Twice, since `zipfile` takes a failed read for a broken file.
            return checkpoints.examine(checkpoint, True, passed) and checkpoints.examine(checkpoint, True, passed)
        except OSError as error:
            if (pause := next(pauses, None)) is None:
                return f"it cannot be read ({error})"
            say(f"cannot read {checkpoint.path} ({error.strerror}); trying again in {pause:g}s")
            time.sleep(pause)
