"""Brings a resumed model and its optimizers into the shape that training had given them, so that they can be loaded.

The script's hooks for the start of training and of the epoch run again, and do their part of that. So each change is
held against the model after the first, and is known as of the moment before the second too.
"""

from __future__ import annotations

import contextlib
from typing import Any

from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.fingerprints import digest
from bridge_client._session.adapter import FitAdapter
from bridge_client._session.resume import Resume
from bridge_client._state.architecture import Architecture, Changes, groups_of, saved_tensors
from bridge_client._state.best_effort import BestEffort, say_once
from bridge_client._state.parts import ARCHITECTURE

PART = "the layers that training has changed"
_REMEDY = "make that change before the fit, or in a hook for the start of training"


class Rebuilding:
    """Does nothing for a model in shards, whose layers are its wrapper's business."""

    def __init__(self, adapter: FitAdapter, best_effort: BestEffort) -> None:
        self._adapter, self._best_effort = adapter, best_effort
        self._made: list[Any] | None = None
        self._kinds_made: list[str] = []
        # Before and after the hooks for the start of training. A finished fit runs none.
        self._before: Architecture | None = None
        self._after: Architecture | None = None
        self._at_epoch: Changes = {}

    @property
    def is_active(self) -> bool:
        return self._before is not None

    def optimizers_made(self) -> None:
        if self._made is None and not self._adapter.is_sharded():
            self._kinds_made = self._kinds()
            self._made = self._best_effort.run(PART, lambda: groups_of(self._optimizers()))

    def hooks_begin(self) -> None:
        self._before = self._architecture()

    def epoch_begins(self) -> None:
        """Before its hooks."""
        self._at_epoch = self._best_effort.run(PART, lambda: self._changes(self._since(False))) or {}

    def capture(self, final: bool) -> dict[str, Any]:
        # A save before the first epoch follows the hooks too.
        now = self._changes(self._since(final))
        return {"now": now, "at_epoch": now if final else self._at_epoch, "is_final": final, "tensors": self._tensors()}

    def put(self, resume: Resume, as_the_epoch_began: bool = False) -> bool:
        """Once the hooks for the start have run, if they do. Returns whether the checkpoint is to be loaded again."""
        saved = resume.saved(ARCHITECTURE)
        if not resume.is_finished:
            self._since(False)
        if saved is None or (architecture := self._since(saved["is_final"])) is None:
            return False
        changes = saved["at_epoch" if as_the_epoch_began else "now"]

        def put() -> bool:
            has_changed = architecture.put_layers(changes)
            if "optimizers" in changes and changes["kinds"] != self._kinds():
                self._adapter.replace_optimizers(architecture.unpickled_optimizers(changes["optimizers"]))
                has_changed = True
            return architecture.put_groups(changes, self._optimizers()) or has_changed

        return bool(self._best_effort.run(PART, put))

    def require(self, resume: Resume, weights_error: Exception | None, optimizers_error: Exception | None) -> None:
        """After the last load. Names that the script's own save has left out are no fault, as we have kept those."""
        saved, error = resume.saved(ARCHITECTURE), optimizers_error or weights_error
        resume.report(ARCHITECTURE)
        if saved is not None and (architecture := self._since(saved["is_final"])) is not None:
            has_the_kinds = saved["now"].get("kinds", self._kinds()) == self._kinds()
            if not (has_the_kinds and architecture.is_as(saved["now"], self._optimizers())):
                problem = saved["now"].get("problem", "the layers that training had changed cannot be made again")
                raise BridgeError(f"{resume.checkpoint.path} cannot be resumed from: {problem}; {_REMEDY}") from error
            error = optimizers_error or (None if saved["tensors"] == self._tensors() else weights_error)
        if error is not None:
            raise error

    def _since(self, final: bool) -> Architecture | None:
        if self._after is None and self._before is not None and not final:
            self._after = self._architecture() if self._before.changed_layers() else self._before
        return self._before if final else self._after

    def _architecture(self) -> Architecture | None:
        if (made := self._made) is None:
            return None
        adapter = self._adapter
        return self._best_effort.run(PART, lambda: Architecture(adapter.model, made, adapter.optimizers()[1]))

    def _changes(self, architecture: Architecture | None) -> Changes:
        changes = architecture.changes(self._optimizers()) if architecture else {}
        if architecture and (kinds := self._kinds()) != self._kinds_made:
            changes["kinds"] = kinds
            with contextlib.suppress(Exception):
                if (setup := self._adapter.optimizer_setup()) is not None:
                    changes["optimizers"] = architecture.pickled_optimizers(setup, self._optimizers())
            if "optimizers" not in changes:
                changes["problem"] = f"training has changed to {' and '.join(kinds)}, which cannot be copied"
        if "problem" in changes and self._best_effort.speaks:
            outlook = "a resume will fail, unless a hook for the start of each epoch does the same"
            say_once(f"warning: {changes['problem']}, so {outlook}; {_REMEDY}", topic=PART)
        return changes

    def _kinds(self) -> list[str]:
        optimizers, schedulers = self._adapter.optimizers()
        inner = [getattr(one, "optimizer", one) for one in optimizers] + list(schedulers)
        return [type(one).__name__ for one in inner if one is not None]

    def _optimizers(self) -> list[Any]:
        return self._adapter.optimizers()[0]

    def _tensors(self) -> str:
        return digest([(name, tuple(one.shape)) for name, one in saved_tensors(self._adapter.model).items()])
