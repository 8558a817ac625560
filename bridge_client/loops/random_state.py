"""Each rank's random state, kept for each checkpoint of a plain loop.

The checkpoint is the loop's own, and may be a single file. So the states are in the run's folder: a zip file for each
checkpoint, with `rank-N.json` for each rank. Only rank 0 touches it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Callable

from bridge_client._protocol import checkpoints, environment
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._ranks.group import Group
from bridge_client._startup import start
from bridge_client._state import generators
from bridge_client._state.generators import Generator
from bridge_client._storage.folder import is_ours
from bridge_client._storage.places import default_place

# By generator. Under `_MADE` is how many unseeded generators NumPy has made, from which the next one gets its seed.
State = dict[str, Any]
_MADE = "new generators"
_ANEW = "so the loop draws new random numbers from here on, not those of an undisturbed run"


class RandomState:
    def __init__(self, stage: str, given: Sequence[Generator]) -> None:
        self._stage = stage
        self._given = {f"argument {number} ({one.kind})": one for number, one in enumerate(given, 1)}
        run_folder, name = os.path.split(default_place(stage))
        self._folder = Path(run_folder, "random", name)
        self._first: State | None = None

    def restore(self, group: Group, checkpoint: Checkpoint) -> None:
        """Where that cannot be done, seed anew: the script's own seed would bring its first batches again."""
        problem, apart, made = group.on(0, lambda: self._deal(group, checkpoint))

        def take() -> list[str] | None:
            state = group.peek(f"random/{group.rank}") if group.rank else self._first
            generators.bring_in(state or ())
            start.running().asked = dict((state or {}).get(_MADE, made))
            for name, generator in self._all().items():
                if state and name in state:
                    generator.write(state[name])
                elif not state or name in self._given:
                    # From its present state, so that ranks which the script seeds alike, as for a shuffle, stay alike.
                    when = environment.ATTEMPT, environment.LAUNCH
                    rank = group.rank if name in apart else 0
                    generator.seed(int(_digest(generator.read(), rank, *map(os.environ.get, when))[:15], 16))
            return [name for name in self._given if state and name not in state] or None

        missing = group.each(take, lambda ranks: next(filter(None, ranks), None))
        if missing:
            problem = f"has no random state for {' or '.join(missing)} of keep_random_state()"
        group.say(f"warning: {checkpoint.path} {problem}, {_ANEW}" if problem else "the random state is restored")

    @contextlib.contextmanager
    def saving(self, group: Group, write: Callable[[str], object]) -> Iterator[Callable[[str], object]]:
        """Gives a `write` that keeps the state too, so that no checkpoint gets its name without one."""
        state = self._read()
        states = group.bytes_to_first(json.dumps(state).encode())

        def write_both(path: str) -> object:
            self._write(group, _published_name(path), states)
            return write(path)

        try:
            yield write_both
        finally:
            # An undisturbed run makes no save, so whatever this one drew must not count.
            start.running().asked = state[_MADE]
            for name, generator in self._all().items():
                if name in state:
                    generator.write(state[name])

    def add(self, group: Group, checkpoint: Checkpoint, known: Iterable[Checkpoint]) -> None:
        """For one that the loop has written itself. If it is `known`, the loop may have trained on since."""
        if is_ours(checkpoint.path, self._stage):
            return
        states, name = group.bytes_to_first(json.dumps(self._read()).encode()), self._name(checkpoint)
        earlier = next((one for one in known if one.path == checkpoint.path), None) if states else None
        if earlier and _is_unchanged(earlier, checkpoint):
            with contextlib.suppress(OSError):
                states = self._load(self._name(earlier))
        self._write(group, name, states)

    def prune(self, group: Group, known: Iterable[Checkpoint]) -> None:
        """Leave the states of those that are `known` and still there."""
        # A file left over costs space; an error here would cost the requeue.
        with contextlib.suppress(OSError):
            if group.rank == 0:
                there = (one for one in known if checkpoints.is_url(one.path) or checkpoints.exists(one.path))
                for path in {*self._folder.iterdir()} - {self._path(self._name(one)) for one in there}:
                    path.unlink()

    def _all(self) -> dict[str, Generator]:
        return {**generators.of_the_process(), **self._given}

    def _read(self) -> State:
        return {**{name: one.read() for name, one in self._all().items()}, _MADE: dict(start.running().asked)}

    def _deal(self, group: Group, checkpoint: Checkpoint) -> tuple[str, list[str], dict[str, int]]:
        """Give each rank its state. Or say why not, with the generators in which the ranks differed, and `_MADE`."""
        try:
            states = list(map(json.loads, self._load(self._name(checkpoint))))
        except FileNotFoundError:
            return "was saved without a random state", [], start.running().asked
        except OSError as error:
            return f"has a random state that cannot be read ({error})", [], start.running().asked
        if len(states) != group.size:
            apart = [name for name in states[0] if any(state.get(name) != states[0][name] for state in states)]
            return f"has the random state of {len(states)} rank(s), not of {group.size}", apart, states[0][_MADE]
        self._first = states[0]
        for rank in range(1, group.size):
            group.post(f"random/{rank}", states[rank])
        return "", [], {}

    def _name(self, checkpoint: Checkpoint) -> str:
        if is_ours(checkpoint.path, self._stage):
            # All that is known of one that the ledger has missed.
            return _published_name(checkpoint.path)
        return _digest(checkpoint.path, checkpoint.fingerprint, checkpoint.step)[:32]

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.zip"

    def _load(self, name: str) -> list[bytes]:
        try:
            with zipfile.ZipFile(self._path(name)) as archive:
                return [archive.read(f"rank-{rank}.json") for rank in range(len(archive.namelist()) or 1)]
        except (zipfile.BadZipFile, zlib.error, KeyError, EOFError) as error:
            raise OSError(f"{self._path(name)} is damaged") from error

    def _write(self, group: Group, name: str, states: list[bytes]) -> None:
        """The checkpoint is worth more than its state, so a failure is only a warning."""
        if group.rank:
            return
        partial = self._folder / "partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with open(partial, "wb") as file:
                with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                    for rank, state in enumerate(states):
                        archive.writestr(f"rank-{rank}.json", state)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(self._path(name))
        except OSError as error:
            group.say(
                f"warning: the random state cannot be saved ({error}), so a resume from this checkpoint will draw "
                f"new random numbers; check the space and quota of {self._folder}"
            )


def _published_name(path: str) -> str:
    """Of one that `save_checkpoint` makes, which has a prefix until it is whole."""
    return path[path.rindex("attempt-") :].removesuffix(".ckpt")


def _is_unchanged(earlier: Checkpoint, checkpoint: Checkpoint) -> bool:
    if checkpoint.fingerprint != earlier.fingerprint:
        return False
    return bool(checkpoint.fingerprint) if checkpoint.step is None else checkpoint.step == earlier.step


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
