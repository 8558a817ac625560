"""What a `Fit` asks of Lightning's trainer."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any, Callable

from bridge_client._ranks.group import Group
from bridge_client._session.adapter import FitAdapter
from bridge_client._session.fit import Fit
from bridge_client._state import buffers, shards
from bridge_client._state.attribute_state import Owner
from bridge_client._state.best_effort import PLACE, BestEffort
from bridge_client._state.loaders import Tracked
from bridge_client._state.parts import BUFFERS, WEIGHTS, Part
from bridge_client._storage.catalog import Catalog
from bridge_client.lightning import callback_states, compared, fingerprint, loggers, owners, stored, whole, writer
from bridge_client.lightning.call import Call
from bridge_client.lightning.exact import Place
from bridge_client.lightning.stored import RESULTS, THAWED

_MAX_NOTE_BYTES = 4096


class TrainerAdapter(Call, FitAdapter):
    session: Fit
    saving: whole.Saving
    takes_a_dirpath = True

    def __init__(
        self, trainer: Any, stage: str | None, signal: str | int | None, catalog: Catalog, replays: bool
    ) -> None:
        super().__init__(trainer)
        self._replays = replays
        self.session = Fit(self, stage, [signal, self.internals.requeue_signal()], catalog)
        # None on a Lightning that lacks what the exact layer needs.
        self.place: Place | None = None
        # What the checkpoint that Lightning is making gets under our key.
        self._ours: dict[str, Any] | None = None
        self._has_ckpt_path = False

    @property
    def step(self) -> int:
        return int(self.trainer.global_step)

    @property
    def wrapped_model(self) -> Any:
        return self.trainer.strategy.model

    def fingerprint(self, stage: str, best_effort: BestEffort) -> fingerprint.TrainerFingerprint:
        found = fingerprint.TrainerFingerprint(self.trainer, stage, best_effort)
        self._has_ckpt_path = found.has_ckpt_path
        return found

    def _open(self, group: Group) -> None:
        self.session.meet(group, self._replays)
        self.saving = whole.Saving(self.model, self.is_sharded(), self.session.best_effort)

    # Its checkpoints

    def save(self, path: str, state: bytes | None, final: bool) -> None:
        # A loader's state that could not be taken once would fail Lightning's save too.
        is_broken = PLACE in self.session.best_effort.lost
        with self.internals.without_loader_states() if is_broken else contextlib.nullcontext(), self.adding(state):
            writer.write(self.session.group, self.trainer, path)
        if self.saves_a_folder():
            stored.add_to_folder(path, self.session.group.rank, state)

    @contextlib.contextmanager
    def adding(self, state: bytes | None, mark: str = "", is_the_scripts: bool = False) -> Iterator[None]:
        """Checkpoints that Lightning makes inside the block get our key."""
        group, best_effort, states = self.session.group, self.session.best_effort, {}
        if not self.saves_a_folder():
            # A strategy of the user's may have each rank write a checkpoint of its own.
            states = dict(enumerate(group.bytes_to_first(state))) or ({group.rank: state} if state else {})
        tables = best_effort.run(loggers.PART, lambda: loggers.csv_tables(self.trainer)) or []
        ours = self._ours = stored.packed(group.size, states, tables, mark, list(best_effort.lost.values()))

        def dump(make: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            return self.saving.completed(make(*arguments, **keywords), ours, is_the_scripts)

        try:
            with self.internals.wrap("checkpoint's content", dump):
                yield
        finally:
            self._ours = None

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        """Ours is the first `on_save_checkpoint`."""
        if self._ours is not None and self.internals.has("checkpoint's content"):
            self.saving.hooks_begin(checkpoint)
        elif self._ours is not None:
            checkpoint[stored.KEY] = self._ours

    def note(self) -> str:
        group, best_effort = self.session.group, self.session.best_effort
        places = group.on(0, lambda: best_effort.run(loggers.PART, lambda: loggers.whereabouts(self.trainer)))
        owner = stored.owner_of(group, self.trainer)
        note = json.dumps({"owner": owner, "loggers": places or []})
        return note if len(note) <= _MAX_NOTE_BYTES else json.dumps({"owner": owner})

    def why_no_url(self) -> str:
        # It would take one for a local path.
        return f"{type(self.trainer.strategy).__name__} cannot save to a URL" if self.is_sharded() else ""

    def saves_a_folder(self) -> bool:
        return self.internals.saves_a_folder()

    # Its state

    def parts(self, final: bool) -> Mapping[str, Part]:
        trainer, partial = self.trainer, functools.partial
        parts = {BUFFERS: buffers.part(self.model, trainer.strategy.model, self.is_sharded())}
        if self.internals.loads_into_a_template():
            flags = partial(shards.trainable, trainer.optimizers), partial(shards.make_trainable, trainer.optimizers)
            parts[THAWED] = Part("the choice of frozen shards", *flags)
        if not final and self.session.group.size > 1:
            parts[stored.CALLBACKS] = callback_states.part(trainer)
        if final:
            parts[RESULTS] = Part("what the finished fit left", self._results, self._put_results)
        if self.is_sharded():
            parts[WEIGHTS] = shards.part(self.model, trainer.optimizers, final)
        return {**parts, **(self.place.parts(final) if self.place else {})}

    def facts(self) -> dict[str, Any]:
        facts = {"lightning": self.internals.package().__version__, "epochs": self.internals.epochs_done()}
        stepped = shards.stepped(self.trainer.optimizers) if self.internals.loads_into_a_template() else None
        return {**facts, "stepped": stepped}

    def owners(self) -> Mapping[str, Owner]:
        return owners.of(self.trainer)

    def kept_by_the_framework(self) -> Mapping[str, Mapping[str, Any]]:
        return compared.state_of(self.trainer, self.internals if self.place else None)

    def optimizers(self) -> tuple[list[Any], list[Any]]:
        return self.trainer.optimizers, [config.scheduler for config in self.trainer.lr_scheduler_configs]

    def optimizer_setup(self) -> Any:
        return self.trainer.optimizers, self.trainer.lr_scheduler_configs

    def replace_optimizers(self, setup: Any) -> None:
        self.trainer.strategy.optimizers, self.trainer.strategy.lr_scheduler_configs = setup

    def _results(self) -> dict[str, Any]:
        trainer = self.trainer
        metrics = {"metrics": dict(trainer.callback_metrics), "logged": dict(trainer.logged_metrics)}
        return {**metrics, "should_stop": trainer.should_stop}

    def _put_results(self, saved: dict[str, Any]) -> None:
        self.trainer.should_stop = saved.get("should_stop", self.trainer.should_stop)
        self.trainer.callback_metrics.update(saved["metrics"])
        self.trainer.logged_metrics.update(saved.get("logged", {}))

    # Its data

    def peek(self) -> Any:
        return self.internals.peek() if self.place else None

    def loaders(self) -> list[Tracked]:
        return self.place.data.tracked if self.place else []

    def epoch_is_over(self) -> bool:
        return self.place is None or self.internals.epoch_is_over()

    def go_back(self, replays: bool) -> None:
        if self.place:
            self.place.data.go_back(replays)

    # Its end

    @property
    def should_stop(self) -> bool:
        return bool(self.trainer.should_stop)

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.trainer.should_stop = value

    def has_converged(self) -> bool:
        kind = self.internals.package().callbacks.EarlyStopping
        return any(
            one.stopped_epoch or one.wait_count >= max(one.patience, 1) or getattr(one, "stopping_reason_message", None)
            for one in self.trainer.callbacks
            if isinstance(one, kind)
        )

    def limits(self) -> list[Any]:
        return fingerprint.limits(self.trainer)

    def is_at_limit(self, step: int, facts: Mapping[str, Any]) -> bool:
        epochs = facts.get("epochs", self.internals.epochs_done())
        return bool(0 <= self.trainer.max_steps <= step or 0 <= (self.trainer.max_epochs or 0) <= epochs)

    def schedule_follows_limits(self) -> bool:
        return any(hasattr(scheduler, "lr_lambdas") for scheduler in self.optimizers()[1])

    def continues_by_itself(self) -> bool:
        return self._has_ckpt_path
