"""The adapter under `Bridge`. The loop writes and loads its own checkpoints, and its one part is the random state."""

from __future__ import annotations

import base64
import os
from collections.abc import Iterable, Mapping
from typing import Any, Callable

from bridge_client._protocol import environment
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.fingerprints import digest
from bridge_client._session.adapter import Adapter
from bridge_client._session.session import Session
from bridge_client._startup import start
from bridge_client._state import cudnn, generators
from bridge_client._state.divergence import Optimizers
from bridge_client._state.generators import MADE, Snapshot
from bridge_client._state.parts import RANDOM, RankState
from bridge_client._state.pickling import loads
from bridge_client._storage.catalog import Catalog, PathLike
from bridge_client.loops.sidecar import Sidecar

_ANEW = "so the loop draws new random numbers from here on, not those of an undisturbed run"


class PlainLoop(Adapter):
    def __init__(self, stage: str | None, signal: str | int | None, catalog: Catalog, uses_torch: bool) -> None:
        self.session = Session(self, stage, [signal], catalog, has_workers=uses_torch)
        # Of the save under way.
        self._step = 0
        self._write: Callable[[str], object] = str
        self._given: dict[str, Any] = {}
        # None unless the loop keeps its random state.
        self._sidecar: Sidecar | None = None
        self._optimizers: Optimizers | None = None

    @property
    def step(self) -> int:
        return self._step

    def own_generators(self) -> Mapping[str, Any] | None:
        return self._given if self._sidecar else None

    def parameters(self) -> Iterable[tuple[object, Any]]:
        self._optimizers = self._optimizers or Optimizers()
        return self._optimizers.parameters()

    def save(self, path: str, state: bytes | None, final: bool) -> None:
        if self._sidecar:
            self._sidecar.write_before(path, state)
        self._write(path)

    def pruned(self) -> None:
        if self._sidecar:
            self._sidecar.prune(self.session.known)

    def save_with(
        self, write: Callable[[str], object], step: int, final: bool, is_periodic: bool, is_awaited: bool
    ) -> Checkpoint | None:
        self._step, self._write = step, write
        try:
            if is_periodic:
                return self.session.save_and_go_on(self._capture, in_background=not is_awaited)
            return self.session.save(self._capture, final)
        finally:
            # It may hold a model.
            self._write = str

    def describe(self, path: PathLike, step: int | None, final: bool) -> Checkpoint:
        """One that the loop has written itself, which gets the random state of this moment."""
        described = self.session.describe(path, step, final)
        if self._sidecar:
            self.session.keep_the_random_start()
            self._sidecar.write_after(described, self._capture(), self.session.known)
        return described

    def keep_random_state(self, given: tuple[object, ...], resumed: Checkpoint | None) -> None:
        self._given = {f"argument {number} ({generators.kind_of(one)})": one for number, one in enumerate(given, 1)}
        self._sidecar = Sidecar(self.session.stage, self.session.group)
        if resumed is not None:
            self._restore(self._sidecar, resumed)
        self._sidecar.prune([*self.session.known, *self.session.offered])

    def has_resumed(self) -> None:
        if self._sidecar is None and start.running().given:
            self.session.group.say(
                "this loop does not call keep_random_state(), so a script with no seed has drawn new random numbers, "
                "also for any split of its data"
            )

    def _capture(self) -> bytes | None:
        if self._sidecar is None:
            return None
        return RankState.of(self.session.group.size, {RANDOM: generators.take(given=self._given)}).packed()

    def _restore(self, sidecar: Sidecar, checkpoint: Checkpoint) -> None:
        """Where that cannot be done, seed anew: the script's own seed would bring its first batches again."""
        group, mine = self.session.group, list[bytes]()

        def deal() -> tuple[str, list[str], dict[str, int] | None]:
            """Give each rank its state. Or say why not, with the generators in which the ranks differed."""
            try:
                states = sidecar.read(checkpoint)
            except FileNotFoundError:
                return "was saved without a random state", [], None
            except OSError as error:
                return f"has a random state that cannot be read ({error})", [], None
            if len(states) != group.size:
                first, *others = map(_snapshot, states)
                apart = {name for other in others for name in generators.differences(first, other)}
                return f"has the random state of {len(states)} rank(s), not of {group.size}", [*apart], first[MADE]
            mine.append(states[0])
            for rank in range(1, group.size):
                group.post(f"random/{rank}", base64.b64encode(states[rank]).decode())
            return "", [], None

        def take() -> list[str] | None:
            if problem:
                generators.put({MADE: made} if made else {})
                anew = {**generators.of_the_process(), **self._given}
            else:
                snapshot = _snapshot(mine[0] if mine else base64.b64decode(group.peek(f"random/{group.rank}")))
                generators.put(snapshot, given=self._given)
                anew = {name: one for name, one in self._given.items() if name not in snapshot}
            when = os.environ.get(environment.ATTEMPT), os.environ.get(environment.LAUNCH)
            for name, one in anew.items():
                # From its present state, so that ranks which the script seeds alike, as for a shuffle, stay alike.
                present = generators.listed(generators.read(one))
                generators.seed(one, int(digest(present, group.rank if name in apart else 0, when)[:15], 16))
            return None if problem else list(anew) or None

        problem, apart, made = group.on(0, deal)
        if missing := group.each(take, lambda ranks: next(filter(None, ranks), None)):
            problem = f"has no random state for {' or '.join(missing)} of keep_random_state()"
        group.say(f"warning: {checkpoint.path} {problem}, {_ANEW}" if problem else "the random state is restored")
        for reason in cudnn.lost_dropout():
            group.say(f"warning: the resume is approximate: {reason}")


def _snapshot(packed: bytes) -> Snapshot:
    snapshot: Snapshot = loads(RankState.unpacked(packed).parts[RANDOM])
    return snapshot
