"""What a run keeps on disk, and which of that is no longer needed once it has ended. The script's own files are not."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from bridge_client._protocol import checkpoints
from bridge_client._protocol.checkpoints import Checkpoint
from host_agent.core.run import Run
from host_agent.ledger import identity, own_files, places

# What a launch that was killed leaves in the run's folder.
_LEFTOVERS = ("reports-[0-9]*-[0-9]*", "mail-[0-9]*-[0-9]*")


def size(path: Path) -> int:
    """As far as it can be read. Links are not followed."""
    inside = () if path.is_symlink() else os.walk(path)
    total = 0
    for name in (str(path), *(os.path.join(folder, name) for folder, _, names in inside for name in names)):
        with contextlib.suppress(OSError):
            total += 0 if os.path.isdir(name) else os.lstat(name).st_size
    return total


def folders(state_dir: Path, run: Run) -> list[Path]:
    """All that is the run's, with its ledger last."""
    return [
        *checkpoint_folders(state_dir, run),
        *identity.markers_of(state_dir, run),
        places.run_folder(state_dir, run.id),
    ]


def checkpoint_folders(state_dir: Path, run: Run) -> list[Path]:
    own = places.checkpoint_folder(state_dir, run.id)
    stages = {folder for stage in run.stages.values() for folder in places.stage_folders(run, stage)}
    elsewhere = sorted(folder for folder in stages if not folder.resolve().is_relative_to(own.resolve()))
    beside = (path for folder in elsewhere for path in places.beside_a_stage(folder))
    return [path for path in (*elsewhere, *beside, own) if os.path.exists(path)]


def superseded(state_dir: Path, run: Run) -> Iterator[Path]:
    """Each stage keeps its final model, its best checkpoint, and the newest that a resume could use."""
    for pattern in _LEFTOVERS:
        yield from places.checkpoint_folder(state_dir, run.id).glob(pattern)
    copies = own_files.Copies(state_dir, run)
    newest = next(filter(None, map(copies.locate, reversed(run.own_saves))), "")
    yield from copies.all_but({Path(newest).parent.name})
    for stage in run.stages.values():
        stored = [path for folder in places.stage_folders(run, stage) for path in sorted(folder.iterdir())]
        yield from (path for path in stored if path.name.startswith(checkpoints.PARTIAL))
        if len(ours := [path for path in stored if checkpoints.NAME.fullmatch(path.name)]) < 2:
            continue
        recorded = [one for one in reversed([*stage.checkpoints.values()]) if Path(one.path) in ours]
        # It is read whole, as a resume would: there will be nothing to fall back on.
        sound = (one for one in recorded if not checkpoints.damage(Checkpoint(one.path, fingerprint=one.fingerprint)))
        good = next(sound, None)
        if good is not None:
            final = next((one for one in recorded if one.final), good)
            # One that is newer than that was saved while the agent was away, or is damaged and may be mended.
            earlier = {Path(one.path) for one in recorded[recorded.index(good) + 1 :]}
            # Where the final one has the best weights, a longer run goes on from the other of its step.
            needed = {Path(one.path) for one in recorded if one is final or (stage.best and one.step == good.step)}
            needed |= {Path(stage.sound.path)} if stage.sound and good.diverged else set()
            older = earlier.union(path for path in ours if path.name < Path(good.path).name) - needed
            yield from (path for path in sorted(older) if not Path(stage.best).is_relative_to(path))
