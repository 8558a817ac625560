"""`RequeueCallback`, which hands Lightning's hooks to a session."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from bridge_client import environment
from bridge_client.bridge import Bridge, PathLike
from bridge_client.lightning.fit import FitSession
from bridge_client.lightning.internals import Internals
from bridge_client.lightning.session import Session

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_STEP_HOOKS = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step", "on_train_batch_end"),
)


def _base_classes() -> tuple[type, ...]:
    """`Callback` of the packages that the script has imported; before any, of all that are installed."""
    found = []
    for name in [name for name in _PACKAGES if name in sys.modules] or _PACKAGES:
        with contextlib.suppress(ImportError):
            found.append(importlib.import_module(name).Callback)
    if not found:
        raise ImportError("RequeueCallback needs Lightning; install `lightning` or `pytorch-lightning`")
    return tuple(found)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = type("_Callback", _base_classes(), {})


class RequeueCallback(_Callback):
    """Saves when the agent says so, asks for the requeue, and resumes. With no agent around, it does nothing.

    Args:
        dirpath: where checkpoints go. The default is under `default_root_dir` where that outlives the
            container, and else a folder of the run.
        stage: names this fit(), where its marks cannot tell it from another. The default is `$REQUEUE_BRIDGE_STAGE`.
        signal: a warning signal to hear besides the agent's and `SLURMEnvironment`'s.
        keep: how many of its own checkpoints to leave.
        replay: on resume, load and drop the epoch's earlier batches, which makes random augmentation inside
            workers exact. The default is `$REQUEUE_BRIDGE_REPLAY`, or off.
    """

    # A Trainer that runs inside another's hook is not the one to stop.
    _running: RequeueCallback | None = None

    def __init__(
        self,
        dirpath: PathLike | None = None,
        stage: str | None = None,
        *,
        signal: str | int | None = None,
        keep: int = 2,
        replay: bool | None = None,
    ) -> None:
        self._options: dict[str, Any] = {"dirpath": dirpath, "signal": signal, "keep": keep}
        self._stage = stage
        self._replay = environment.switch(environment.REPLAY, False) if replay is None else replay
        self._session: Session | None = None
        self._unprotected = False
        # Bad options fail here, on the laptop too.
        Bridge(stage, **self._options)
        if environment.agent_present():
            # So does an image without gRPC, before the data and the model are loaded.
            importlib.import_module("bridge_client.wire")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}

    @property
    def state_key(self) -> str:
        # Lightning refuses two callbacks with one key. Nothing is stored under it.
        return f"RequeueCallback {id(self)}"

    @property
    def log(self) -> Any:
        return self._log

    @log.setter
    def log(self, log: Any) -> None:
        # Lightning assigns this as fit() begins: before the ranks meet, the data is prepared or any setup() runs.
        self._log = log
        with contextlib.suppress(AttributeError):
            self._attach(log.__self__.trainer)

    def _attach(self, trainer: Any) -> None:
        ours = [callback for callback in trainer.callbacks if isinstance(callback, RequeueCallback)]
        chosen = min(ours, key=lambda callback: isinstance(callback, AutomaticCallback), default=None)
        if chosen is not self or RequeueCallback._running is not None or not environment.agent_present():
            return
        if trainer.fast_dev_run or Internals(trainer).only_tuning():
            return
        if trainer.state.fn == "fit":
            self._session = FitSession(trainer, self._stage, self._replay, **self._options)
        else:
            self._session = Session(trainer, self._stage, not self._unprotected, signal=self._options["signal"])
        RequeueCallback._running = self
        self._skip_idle_hooks()
        # First, so that the others' setup() sees the loggers where they were.
        trainer.callbacks = [self, *(callback for callback in trainer.callbacks if callback not in ours)]
        for callback in trainer.callbacks if os.environ[environment.ATTEMPT] != "1" else []:
            # LightningCLI refuses to start where it finds the config.yaml of the attempt before.
            if hasattr(callback, "config_filename") and hasattr(callback, "overwrite"):
                callback.overwrite = True

    def _skip_idle_hooks(self) -> None:
        """Lightning spends microseconds on each call of a hook, even an empty one, and passes over one that is None."""
        exact = isinstance(self._session, FitSession) and self._session.is_exact
        for hook in _STEP_HOOKS if exact else ():
            if getattr(type(self), hook) is getattr(RequeueCallback, hook):
                setattr(self, hook, None)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._attach(trainer)
        if self._session is not None:
            self._session.begin()
            self._unprotected = not self._session.active

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if isinstance(self._session, FitSession):
            self._session.fit_starts()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if session := self._detach():
            session.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if session := self._detach():
            session.failed()

    def _detach(self) -> Session | None:
        session, self._session = self._session, None
        if session is not None:
            RequeueCallback._running = None
        return session

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._session is not None:
            self._session.add_state(checkpoint)

    def on_train_batch_end(self, *arguments: Any, **keywords: Any) -> None:
        if isinstance(self._session, FitSession) and not self._session.is_exact:
            self._session.batch_ended()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._evaluation_begins(trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._evaluation_begins(trainer.num_test_batches)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._evaluation_begins(trainer.num_predict_batches)

    def _evaluation_begins(self, batches: Any) -> None:
        if self._session is not None:
            self._session.evaluation_begins(batches)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._session is not None:
            self._session.evaluation_batch()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start


class AutomaticCallback(RequeueCallback):
    """The one that Lightning's entry point adds. Any that the user passes replaces it."""
