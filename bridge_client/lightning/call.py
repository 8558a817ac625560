"""One call of fit(), validate(), test() or predict(), and the patches that end with it."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from bridge_client._patches import nothing
from bridge_client._protocol.work import Work
from bridge_client._ranks.group import Group
from bridge_client._session.adapter import Adapter, FitAdapter
from bridge_client._session.fit import Fit
from bridge_client._session.session import Session
from bridge_client.lightning import loggers
from bridge_client.lightning.internals import Internals


class Call(Adapter):
    session: Session

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.internals = Internals(trainer)
        self.patches = contextlib.ExitStack()
        self.has_begun = False
        # Lightning opens their runs before any hook could tell which fit this is.
        self._unopened = loggers.unopened_wandb(trainer)

    @property
    def model(self) -> Any:
        return self.trainer.lightning_module

    def is_sharded(self) -> bool:
        return self.internals.is_sharded()

    def saved_objects(self) -> list[Any]:
        return [self.trainer, *self.trainer.callbacks, *self.trainer.loggers]

    def begin(self) -> None:
        """On every rank, once they can talk to each other."""
        session, self.has_begun = self.session, True
        # One rank may evaluate alone while the process group still exists.
        self._open(Group.of_torch() if session.is_active and self.trainer.world_size > 1 else Group())
        # Also without a stage: Lightning's own requeue would hand this model's weights to the next fit().
        self.wrap("install handlers", (lambda _: session.listen()) if session.is_active else nothing)
        self.wrap("choose checkpoint", self._pass_over_strays)
        loggers.keep_first_parameters(self.trainer, self.patches)
        if isinstance(self, FitAdapter) and isinstance(session, Fit):
            # Only with a checkpoint of the run's could CSVLogger get its earlier rows back.
            if session.known or not self.continues_by_itself():
                session.best_effort.run(loggers.PART, lambda: loggers.go_back(self.trainer, session, self.patches))
            session.best_effort.run(loggers.PART, lambda: loggers.reopen_wandb(self._unopened, session))

    def wrap(self, seam: str, wrapper: Callable[..., Any]) -> None:
        """Until the call ends."""
        self.patches.enter_context(self.internals.wrap(seam, wrapper))

    def evaluation_begins(self, batches: float) -> None:
        self.session.heartbeat.beat(Work.EVALUATION)
        self.session.evaluation_begins(batches)

    def evaluation_batch(self) -> None:
        self.session.heartbeat.beat(Work.EVALUATION)
        self.session.evaluation_batch()

    def wind_down(self) -> None:
        self.session.best_effort.run(loggers.PART, lambda: loggers.finish(self.trainer))

    def log_places(self) -> Any:
        places = loggers.whereabouts(self.trainer)
        return places if any(places) else None

    def event_writers(self) -> list[Any]:
        return loggers.event_writers(self.trainer)

    def close(self) -> None:
        with self.patches:
            self.session.close()

    def abort(self, error: BaseException) -> None:
        """Also after a stop: the patches stay until Lightning has told the callback of the exception."""
        with self.patches:
            self.session.abort(error)

    def _open(self, group: Group) -> None:
        raise NotImplementedError

    def _pass_over_strays(
        self, resume_start: Callable[..., None], path: Any = None, *more: Any, **options: Any
    ) -> None:
        if self.internals.is_stray(path):
            self.session.group.say(
                f"warning: not loading {path}, which any job may have written; to use it, rename it and pass ckpt_path"
            )
            path = None
        resume_start(path, *more, **options)
