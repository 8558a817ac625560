"""`RequeueCallback`, which hands Lightning's hooks to the call of the trainer that is under way."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing.context
import sys
from typing import TYPE_CHECKING, Any

from bridge_client import _patches
from bridge_client._identity.call_site import CallSite
from bridge_client._protocol import environment
from bridge_client._protocol.signals import parse_signal
from bridge_client._protocol.work import Work
from bridge_client._state.best_effort import say_once
from bridge_client._storage.catalog import Catalog, PathLike
from bridge_client.lightning import exact
from bridge_client.lightning.call import Call
from bridge_client.lightning.evaluation import Evaluating
from bridge_client.lightning.internals import Internals
from bridge_client.lightning.training import Training

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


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
        dirpath: where checkpoints go. The default is a folder that lasts, to which
            `default_root_dir/requeue-checkpoints` leads.
        stage: names this fit(), where nothing else tells it from another. The default is `$REQUEUE_BRIDGE_STAGE`.
        signal: a warning signal to hear besides the agent's and `SLURMEnvironment`'s.
        keep: how many of its own checkpoints to leave. The default is the newest two, and one much older.
        replay: on resume, have workers load the epoch's earlier batches again, however long that takes. The default
            is `$REQUEUE_BRIDGE_REPLAY`, or to do so only where it is needed and quick.
    """

    # A Trainer that runs inside another's hook is not the one to stop.
    _running: RequeueCallback | None = None

    def __init__(
        self,
        dirpath: PathLike | None = None,
        stage: str | None = None,
        *,
        signal: str | int | None = None,
        keep: int | None = None,
        replay: bool | None = None,
    ) -> None:
        self._dirpath, self._stage, self._signal, self._keep = dirpath, stage, signal, keep
        self._replay = environment.switch(environment.REPLAY, False) if replay is None else replay
        self._call: Call | None = None
        self._unprotected = False
        # Bad options fail here, on the laptop too.
        Catalog(dirpath, keep), environment.stage_name(stage), signal is None or parse_signal(signal)

    def __getstate__(self) -> dict[str, Any]:
        is_for_a_rank = multiprocessing.context.get_spawning_popen() and environment.agent_present()
        return {**vars(self), "_call": None, "_call_site": CallSite() if is_for_a_rank else None}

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
            catalog = Catalog(self._dirpath, self._keep, str(trainer.default_root_dir))
            call: Call = Training(trainer, self._stage, self._signal, catalog, self._replay)
        else:
            call = Evaluating(trainer, self._stage, self._signal)
        self._call, RequeueCallback._running = call, self
        call.session.listen()
        if self._unprotected and isinstance(call, Evaluating):
            call.session.stand_aside()
        _go_first(call, self, ours)
        for callback in trainer.callbacks if not environment.is_first_launch() else []:
            if hasattr(callback, "config_filename") and hasattr(callback, "overwrite"):
                call.patches.enter_context(_patches.attribute("config overwrite", callback, "overwrite", True))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._attach(trainer)
        # A hook may call test() on the trainer that is fitting.
        if (call := self._call) is None or call.has_begun:
            return
        if isinstance(call, Training) and not call.exact and trainer.is_global_zero:
            say_once(
                f"warning: the exact resume is off, since {exact.why_not(trainer)}; a stop still saves, but the resume "
                "is Lightning's own, which repeats the epoch's first samples. Upgrade the older of the two packages"
            )
        call.begin()
        self._unprotected = not call.session.is_active

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if isinstance(self._call, Training):
            self._call.session.state.optimizers_made()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if call := self._detach():
            call.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if call := self._detach():
            call.abort(exception)

    def _detach(self) -> Call | None:
        call, self._call = self._call, None
        if call is not None:
            RequeueCallback._running = None
        return call

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if isinstance(self._call, Training):
            self._call.add_to(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._call is not None:
            # Only `status` shows it, so no loader's failure to tell its length may matter.
            with contextlib.suppress(Exception):
                # A module that steps its own optimizers may do so any number of times in a batch.
                by_batches = pl_module.automatic_optimization
                self._call.session.will_end_at(trainer.estimated_stepping_batches if by_batches else trainer.max_steps)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if isinstance(self._call, Training) and self._call.session.is_active:
            self._call.session.epoch_begins()

    def on_train_batch_start(self, trainer: Any, *arguments: Any, **keywords: Any) -> None:
        if self._call is not None:
            self._call.session.heartbeat.step_begins(trainer.global_step)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._call is not None:
            self._call.session.heartbeat.beat(Work.BETWEEN_EPOCHS)

    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = on_train_end = on_train_epoch_end

    def on_train_batch_end(self, *arguments: Any, **keywords: Any) -> None:
        if isinstance(self._call, Training) and not self._call.exact:
            self._call.batch_ended()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._evaluation_begins(trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._evaluation_begins(trainer.num_test_batches)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._evaluation_begins(trainer.num_predict_batches)

    def _evaluation_begins(self, batches: Any) -> None:
        if self._call is not None:
            self._call.evaluation_begins(sum(batches) if isinstance(batches, list) else batches)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._call is not None:
            self._call.evaluation_batch()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start


def _go_first(call: Call, chosen: RequeueCallback, ours: list[RequeueCallback]) -> None:
    trainer = call.trainer

    def undone(before: list[Any]) -> list[Any]:
        # What other code has added or removed meanwhile stays so.
        now, then = {id(one) for one in (*trainer.callbacks, *ours)}, {id(one) for one in before}
        return [one for one in before if id(one) in now] + [one for one in trainer.callbacks if id(one) not in then]

    callbacks = [chosen, *(callback for callback in trainer.callbacks if callback not in ours)]
    call.patches.enter_context(_patches.attribute("callbacks", trainer, "callbacks", callbacks, undone))


class AutomaticCallback(RequeueCallback):
    """The one that Lightning's entry point adds. Any that the user passes replaces it."""
