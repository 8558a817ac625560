"""`Resumable`: a PyTorch loop of one's own that stops, saves and resumes by itself."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

from bridge_client._protocol import environment
from bridge_client._protocol.errors import BridgeError
from bridge_client.loops.resumable import given

if TYPE_CHECKING:
    from bridge_client.loops.resumable.run import Run

__all__ = ["Resumable"]

T = TypeVar("T")


class Resumable:
    """Use it in a `with` block, on every rank. With no agent around, its loops are `range` and `enumerate`.

    Args:
        stage: names this loop, where nothing else tells it from another. The default is `$REQUEUE_BRIDGE_STAGE`.
        parts: what training changes. Each has a `state_dict`, or is a random generator, an `Accelerator` or a `Fabric`.
            A list or a dictionary of those will do, and None is passed over.
    """

    def __init__(self, *, stage: str | None = None, **parts: object) -> None:
        # Also with no agent, so that a mistake shows before the job is submitted.
        self._parts: dict[str, Any] | None = given.by_name(parts)
        self._stage = environment.stage_name(stage)
        self._state: dict[Any, Any] = {}
        self._run: Run | None = None
        self._is_open = False

    @property
    def state(self) -> dict[Any, Any]:
        """For the script's own values. They are saved with the parts."""
        return self._state

    @state.setter
    def state(self, values: dict[Any, Any]) -> None:
        values = dict(values)
        self._state.clear()
        self._state.update(values)

    def __enter__(self) -> Resumable:
        # Not kept, so that a script which deletes its model frees it.
        parts, self._parts = self._parts, None
        if parts is None:
            raise BridgeError("this Resumable has been used already; give each `with` block one of its own")
        if environment.agent_present():
            given.require_torch()
            from bridge_client.loops.resumable.run import Run

            self._run = Run.begin(parts, self._stage, self._state)
        self._is_open = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        run, self._run, self._is_open = self._run, None, False
        if run is not None:
            run.end(error)

    def epochs(self, n: SupportsIndex, stop: SupportsIndex | None = None) -> Iterable[int]:
        """`range(n)` or `range(n, stop)`, from the epoch that the run had got to."""
        run, rounds = self._opened("epochs"), range(n) if stop is None else range(n, stop)
        return rounds if run is None else run.rounds.numbers("epochs", rounds)

    def steps(self, n: SupportsIndex, stop: SupportsIndex | None = None) -> Iterable[int]:
        """`range(n)` or `range(n, stop)`, from the step that the run had got to. For a loop with no loader."""
        run, rounds = self._opened("steps"), range(n) if stop is None else range(n, stop)
        return rounds if run is None else run.rounds.numbers("steps", rounds)

    def enumerate(self, loader: Iterable[T], start: int = 0) -> Iterable[tuple[int, T]]:
        """`enumerate(loader)`, from the batch that the run had got to, and with its true index."""
        run = self._opened("enumerate")
        return builtins.enumerate(loader, start) if run is None else run.rounds.batches(loader, operator.index(start))

    def _opened(self, method: str) -> Run | None:
        if not self._is_open:
            raise BridgeError(f"{method}() would not be saved here; call it within `with Resumable(...) as run:`")
        return self._run
