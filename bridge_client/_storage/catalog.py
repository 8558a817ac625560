"""One stage's checkpoints: which there are, which to resume from, and adding one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Union

from bridge_client._protocol import checkpoints, environment, privacy
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.fingerprints import OWN
from bridge_client._protocol.text import say
from bridge_client._ranks.group import Group
from bridge_client._storage import shares
from bridge_client._storage.folder import Draft, Folder, is_ours
from bridge_client._storage.places import default_place

PathLike = Union[str, "os.PathLike[str]"]
# As many as the agent offers.
_KNOWN = 64
_OLDER_SECONDS = 86400
# Between the looks at checkpoints that cannot be read, for all of them together.
_PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0)


class Catalog:
    """Saves go to `dirpath`; else where they last, with a link from under `default_root`.

    Unless it is told how many to `keep`, those are the newest two, and until the stage's end one much older.
    """

    def __init__(
        self, dirpath: PathLike | None = None, keep: int | None = None, default_root: str | None = None
    ) -> None:
        if keep is not None and keep < 1:
            raise ValueError(f"keep={keep} would leave nothing to resume from; make it 1 or more")
        # Newest first.
        self.known: list[Checkpoint] = []
        # The run has gone back from these.
        self._abandoned: list[Checkpoint] = []
        self._dirpath = None if dirpath is None else os.fspath(dirpath)
        self._keep, self._keeps_an_older = keep or 2, keep is None
        self._older: Checkpoint | None = None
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

    def draft(self, group: Group, step: int, final: bool) -> Draft:
        if self._folder is not None and not self._folder.is_there(group):
            self._folder = None
        return self.folder(group).draft(group, step, final)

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

    def add(self, group: Group, checkpoint: Checkpoint) -> Checkpoint:
        """Returns it as the agent is to hear of it."""
        earlier = (one for one in self.known if one.path != checkpoint.path)
        # However many have diverged since, the sound ones stay known.
        kept = [one for at, one in enumerate(earlier, 1) if at < self._keep or not one.diverged]
        own = [one for one in (checkpoint, *kept) if is_ours(one.path, self._stage)]
        sound = [one for one in own[self._keep :] if self._keeps_an_older and not (one.diverged or checkpoint.final)]
        at = group.on(0, lambda: _much_older(sound)) if sound else None
        self._older, most = None if at is None else sound[at], max(_KNOWN - 1, self._keep)
        self.known = [checkpoint, *kept[:most], *(one for one in kept[most:] if one is self._older)]
        return dataclasses.replace(checkpoint, older_step=self._older.step if self._older else None)

    def prune(self, group: Group) -> None:
        """Only once the newest is in the ledger. The last one with finite weights stays, however old it is."""
        folder = self.folder(group)
        for one in self._abandoned:
            if not one.diverged and is_ours(one.path, self._stage):
                folder.spare(group, one.path)
        self._abandoned = []
        own = [one for one in self.known if is_ours(one.path, self._stage)]
        sound, older = [one for one in own if not one.diverged][:1], [self._older] if self._older else []
        kept = dict.fromkeys(one.path for one in (*own[: self._keep], *sound, *older))
        folder.prune(group, list({**kept, **dict.fromkeys(one.path for one in own)}), max(len(kept), self._keep))
        self.known = [one for one in self.known if one not in own or one.path in kept]


def _much_older(known: list[Checkpoint]) -> int | None:
    """Its place. It stays for a day, in which a user may notice a bad turn. Then the newest takes over."""
    ages = {at: age for at, one in enumerate(known) if (age := _age(one.path)) is not None}
    return max((at for at in ages if ages[at] < _OLDER_SECONDS), default=min(ages, default=None))


def _age(path: str) -> float | None:
    """None for one that is gone. Not every store tells a time."""
    with contextlib.suppress(OSError):
        if not checkpoints.is_url(path):
            return time.time() - os.stat(path).st_mtime
        return 0.0 if checkpoints.exists(path) else None
    return None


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
