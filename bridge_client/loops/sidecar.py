"""Each rank's state, kept beside each checkpoint of a plain loop.

The checkpoint is the loop's own, and may be a single file. So the states are in the run's folder: a zip file for each
checkpoint, with a member for each rank. Only rank 0 touches it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bridge_client._protocol import archives, checkpoints, privacy
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._ranks.group import Group
from bridge_client._state.parts import RANDOM, RankState
from bridge_client._storage.folder import is_ours
from bridge_client._storage.places import default_place, private_folder

_STATES = "random"


class Sidecar:
    def __init__(self, stage: str, group: Group) -> None:
        self._stage, self._group = stage, group
        run_folder, name = os.path.split(default_place(stage))
        self._folder = Path(run_folder, _STATES, name)

    def read(self, checkpoint: Checkpoint) -> list[bytes]:
        """On rank 0: the packed states of all ranks. Raises `OSError`."""
        path = self._path(checkpoint)
        try:
            with zipfile.ZipFile(path) as archive:
                ranks = len(names := archive.namelist()) or 1
                if "rank-0.json" in names:
                    return [_of_format_2(archive.read(f"rank-{rank}.json"), ranks) for rank in range(ranks)]
                return [archive.read(f"rank-{rank}") for rank in range(ranks)]
        except (zipfile.BadZipFile, KeyError, *archives.OTHER_DAMAGE) as error:
            raise OSError(f"{path} is damaged") from error

    def write_before(self, path: str, state: bytes | None) -> None:
        """On every rank, for one of ours that is about to be written: none must get its name without a state."""
        self._write(self._folder / f"{_published_name(path)}.zip", self._group.bytes_to_first(state))

    def write_after(self, checkpoint: Checkpoint, state: bytes | None, known: Iterable[Checkpoint]) -> None:
        """On every rank, for one that the loop has written itself. If it is `known`, the loop may have trained on."""
        if is_ours(checkpoint.path, self._stage):
            return
        states = self._group.bytes_to_first(state)
        earlier = next((one for one in known if one.path == checkpoint.path), None) if states else None
        if earlier and _is_unchanged(earlier, checkpoint):
            with contextlib.suppress(OSError):
                states = self.read(earlier)
        self._write(self._path(checkpoint), states)

    def prune(self, known: Iterable[Checkpoint]) -> None:
        """Leave the states of those that are `known` and still there."""
        # A file left over costs space; an error here would cost the requeue.
        with contextlib.suppress(OSError):
            if self._group.rank == 0:
                there = (one for one in known if checkpoints.is_url(one.path) or checkpoints.exists(one.path))
                for path in {*self._folder.iterdir()} - {*map(self._path, there)}:
                    path.unlink()

    def _path(self, checkpoint: Checkpoint) -> Path:
        if is_ours(checkpoint.path, self._stage):
            # Its name is all that is known of one that the ledger has missed.
            return self._folder / f"{_published_name(checkpoint.path)}.zip"
        key = json.dumps([checkpoint.path, checkpoint.fingerprint, checkpoint.step])
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.zip"

    def _write(self, path: Path, states: list[bytes]) -> None:
        """The checkpoint is worth more than its state, so a failure is only a warning."""
        if not states:
            return
        partial = self._folder / "partial"
        try:
            privacy.make(private_folder(_STATES) / self._folder.name)
            with open(partial, "wb", opener=privacy.opener) as file:
                with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                    for rank, state in enumerate(states):
                        archive.writestr(f"rank-{rank}", state)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(path)
        except OSError as error:
            self._group.say(
                f"warning: the random state cannot be saved ({error}), so a resume from this checkpoint will draw "
                f"new random numbers; check the space and quota of {self._folder}"
            )


def _published_name(path: str) -> str:
    """Of one that `save_checkpoint` makes, which has a prefix until it is whole."""
    return path[path.rindex("attempt-") :].removesuffix(".ckpt")


def _is_unchanged(earlier: Checkpoint, checkpoint: Checkpoint) -> bool:
    if not checkpoints.are_alike(earlier.fingerprint, checkpoint.fingerprint):
        return False
    return bool(checkpoint.fingerprint) if checkpoint.step is None else checkpoint.step == earlier.step


def _of_format_2(text: bytes, ranks: int) -> bytes:
    """That was JSON, with Python's states as lists and PyTorch's in hexadecimal."""

    def native(state: Any) -> Any:
        if isinstance(state, str):
            import torch

            return torch.tensor(list(bytes.fromhex(state)), dtype=torch.uint8, device="cpu")
        return (state[0], tuple(state[1]), state[2]) if isinstance(state, list) else state

    snapshot = {"cuda" if name == "cuda 0" else name: native(state) for name, state in json.loads(text).items()}
    return RankState.of(ranks, {RANDOM: snapshot}).packed()
