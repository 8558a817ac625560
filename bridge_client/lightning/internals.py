"""The private names of Lightning that the callback relies on. Only `evaluation_loop` has others."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Callable

from bridge_client import _patches
from bridge_client._patches import nothing
from bridge_client._state import optimizers
from bridge_client._state.names import is_lightnings

# By the name of each patch, the method on the trainer that it wraps.
_SEAMS = {
    "choose checkpoint": "_checkpoint_connector.resume_start",
    "install handlers": "_signal_connector.register_signal_handlers",
    "checkpoint's content": "_checkpoint_connector.dump_checkpoint",
    "load weights": "strategy.load_model_state_dict",
    "load optimizers": "_checkpoint_connector.restore_optimizers_and_schedulers",
    "sanity check": "_run_sanity_check",
    "fit": "fit_loop.run",
    "load data": "fit_loop.setup_data",
    "loader ready": "fit_loop._load_combined_loader_states",
    "train batch": "fit_loop.epoch_loop.advance",
    "validation data": "fit_loop.epoch_loop.val_loop.setup_data",
    "validation": "fit_loop.epoch_loop.val_loop.run",
    "epoch end": "fit_loop.on_advance_end",
    "training end": "fit_loop.on_run_end",
    "batch fetched": "precision_plugin.convert_input",
    "backward": "strategy.backward",
    "sigterm broadcast": "fit_loop.epoch_loop._broadcast_sigterm_tensor",
}
_ONLY_IN_NEWER_LIGHTNING = ("sigterm broadcast",)
_PROGRESS = (
    "fit_loop.epoch_progress",
    "fit_loop.epoch_loop.batch_progress",
    "fit_loop.epoch_loop.val_loop.batch_progress",
)
_VALUES = (
    "should_stop",
    "accumulate_grad_batches",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop.val_loop._has_run",
    "fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader",
    "_logger_connector._callback_metrics",
)
_ALSO_USED = (
    *("fit_loop._combined_loader", "fit_loop._data_fetcher", "fit_loop._last_train_dl_reload_epoch"),
    *("fit_loop._combined_loader_states_to_load", "fit_loop.on_advance_start", "fit_loop.epoch_loop.on_advance_end"),
    *("fit_loop.epoch_loop._results", "_logger_connector._first_loop_iter"),
    *("fit_loop.on_run_start", "fit_loop.teardown", "fit_loop._data_source", "fit_loop.epoch_loop.on_run_start"),
    *("fit_loop.epoch_loop._num_ready_batches_reached", "fit_loop.epoch_loop.val_loop._combined_loader"),
    "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch",
    *("_logger_connector.on_batch_end", "_logger_connector.update_train_step_metrics"),
    *("_checkpoint_connector.restore_training_state", "_checkpoint_connector._loaded_checkpoint"),
)
_CHECKPOINTER_VALUES = (
    *("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation"),
    "current_score",
)


def overrides(owner: object, *hooks: str) -> bool:
    """Whether the user's code, and not Lightning's or ours, answers any of these hooks."""
    homes = (getattr(getattr(owner, hook), "__module__", None) or "" for hook in hooks)
    return not all(is_lightnings(home) or home.startswith("bridge_client.") for home in homes)


def has_start_hooks(owner: object) -> bool:
    """Of Lightning's own callbacks, only those for finetuning change what a checkpoint holds there."""
    is_finetuning = any(kind.__name__ == "BaseFinetuning" for kind in type(owner).__mro__)
    return is_finetuning or overrides(owner, "on_train_start", "on_train_epoch_start")


class Internals:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._fit = trainer.fit_loop

    def package(self) -> Any:
        """`lightning.pytorch` or `pytorch_lightning`, whichever the trainer is from."""
        home = next(filter(is_lightnings, (kind.__module__ for kind in type(self._fit).__mro__)))
        return sys.modules[home.partition(".loops")[0]]

    def has(self, *seams: str) -> bool:
        return all(self.exists(_SEAMS[seam]) for seam in seams)

    def lacking(self) -> list[str]:
        """The names that the exact layer needs, and that this Lightning does not have."""
        seams = (path for seam, path in _SEAMS.items() if seam not in _ONLY_IN_NEWER_LIGHTNING)
        return [path for path in (*seams, *_PROGRESS, *_VALUES, *_ALSO_USED) if not self.exists(path)]

    def wrap(self, seam: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        """Does nothing where this Lightning lacks the method."""
        return _patches.method(seam, *self.owner(_SEAMS[seam]), wrapper) if self.has(seam) else contextlib.nullcontext()

    def owner(self, path: str) -> tuple[Any, str]:
        *parents, name = path.split(".")
        return functools.reduce(getattr, parents, self._trainer), name

    def get(self, path: str) -> Any:
        return getattr(*self.owner(path))

    def exists(self, path: str) -> bool:
        try:
            self.get(path)
        except AttributeError:
            return False
        return True

    # The trainer and its checkpoints

    def only_tuning(self) -> bool:
        """`Tuner` calls fit() for a few throw-away steps."""
        return any(getattr(callback, "_early_exit", False) for callback in self._trainer.callbacks)

    def requeue_signal(self) -> int | None:
        """Of `SLURMEnvironment`. A strategy for one device does not show its environment."""
        connector = getattr(self._trainer, "_accelerator_connector", None)
        return getattr(getattr(connector, "cluster_environment", None), "requeue_signal", None)

    def is_stray(self, path: object) -> bool:
        """Under Slurm, Lightning takes any hpc_ckpt_N in its root folder, whichever job wrote it."""
        return "hpc_ckpt_" in str(path) and path == self._trainer._checkpoint_connector._hpc_resume_path

    def load(self, resume_start: Callable[..., None], path: str) -> dict[str, Any]:
        """We wrote this file and have verified it, so hyperparameters of any class may be unpickled."""
        if "weights_only" in inspect.signature(type(self._trainer._checkpoint_connector).resume_start).parameters:
            resume_start(path, weights_only=False)
        else:
            variable = _patches.entry("full unpickling", os.environ, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
            with variable, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Environment variable TORCH_FORCE_NO")
                resume_start(path)
        checkpoint: dict[str, Any] = self._trainer._checkpoint_connector._loaded_checkpoint
        return checkpoint

    def load_shards_again(self, path: str) -> None:
        """These strategies put the weights and the optimizers' state in place as they read them."""
        connector = self._trainer._checkpoint_connector
        self.load(functools.partial(type(connector).resume_start, connector), path)
        connector._loaded_checkpoint = {}

    def load_weights(self, checkpoint: dict[str, Any]) -> None:
        self._trainer.strategy.load_model_state_dict(checkpoint, strict=self._trainer.lightning_module.strict_loading)

    def load_again(self, checkpoint: dict[str, Any]) -> None:
        """Weights, optimizers, schedulers and the loops' counters."""
        connector = self._trainer._checkpoint_connector
        self.load_weights(checkpoint)
        # Weight averaging keeps the weights that it trains under a key of its own.
        for callback in self._trainer.callbacks:
            callback.on_load_checkpoint(self._trainer, self._trainer.lightning_module, checkpoint)
        connector._loaded_checkpoint = checkpoint
        with optimizers.with_the_same_groups(self._trainer.optimizers):
            connector.restore_training_state()
        connector._loaded_checkpoint = {}
        self.forget_restart()

    @contextlib.contextmanager
    def wrap_checkpointer(
        self, callback: Any, saves: Callable[..., Any], removes: Callable[..., Any]
    ) -> Iterator[None]:
        removal = _patches.method("checkpointer removal", callback, "_remove_checkpoint", removes)
        with _patches.method("checkpointer save", callback, "_save_checkpoint", saves), removal:
            yield

    def without_loader_states(self) -> contextlib.AbstractContextManager[None]:
        """Leaves them out of Lightning's part of a checkpoint."""
        return _patches.method("loader states", self._fit._combined_loader, "_state_dicts", lambda _: [])

    def mark_saved(self, callback: Any, path: str) -> None:
        """ModelCheckpoint does this after its save, too late to be in it."""
        callback._last_global_step_saved, callback._last_checkpoint_saved = self._trainer.global_step, path

    def current_hook(self) -> str | None:
        hook: str | None = self._trainer.lightning_module._current_fx_name
        return hook

    def async_saves_copy(self) -> bool:
        """Before 2.5.4, an asynchronous save reads the live tensors while training changes them."""
        return hasattr(self.package().plugins.io.async_plugin, "_clone_tensor")

    def finish_async_saves(self) -> None:
        executor = getattr(self._trainer.strategy.checkpoint_io, "_executor", None)
        if executor is not None:
            executor.submit(nothing).result()

    # Sharded strategies

    def is_sharded(self) -> bool:
        return self._strategy_is("FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")

    def loads_into_a_template(self) -> bool:
        return self._strategy_is("ModelParallelStrategy") and self.saves_a_folder()

    def saves_a_folder(self) -> bool:
        fields = vars(self._trainer.strategy)
        is_set = fields.get("_state_dict_type") == "sharded" or fields.get("_save_distributed_checkpoint", False)
        return self._strategy_is("DeepSpeedStrategy") or (self.is_sharded() and is_set)

    def holds_no_gradients(self, has_stepped: bool) -> bool:
        """`has_stepped` is by Lightning's count, which starts again with each epoch. DeepSpeed's does not."""
        if (engine := self.engine()) is None or engine.gradient_accumulation_steps() == 1:
            return has_stepped
        return bool(engine.micro_steps % engine.gradient_accumulation_steps() == 0)

    def engine(self) -> Any:
        """DeepSpeed's, or None."""
        return self._trainer.strategy.model if hasattr(type(self._trainer.strategy), "deepspeed_engine") else None

    def _strategy_is(self, *names: str) -> bool:
        return any(kind.__name__ in names for kind in type(self._trainer.strategy).__mro__)

    # The loops

    def forget_restart(self) -> None:
        """Lightning's own resume guesses from the counters where it was. Ours knows."""
        for loop in (self._fit, self._fit.epoch_loop, self._fit.epoch_loop.val_loop):
            loop._restarting = False
            getattr(loop, "on_iteration_done", nothing)()

    def counters(self) -> dict[str, Any]:
        checkpointers = {
            callback.state_key: {name: value for name, value in vars(callback).items() if name in _CHECKPOINTER_VALUES}
            for callback in self._trainer.checkpoint_callbacks
        }
        progress = {path: self.get(path).state_dict() for path in _PROGRESS}
        # Lightning's names are the keys, so a later release can tell what it still has.
        return {
            "progress": progress,
            "values": {path: self.get(path) for path in _VALUES},
            "checkpointers": checkpointers,
            "micro_steps": getattr(self.engine(), "micro_steps", None),
        }

    def set_counters(self, counters: dict[str, Any]) -> None:
        for path in _PROGRESS:
            self.get(path).load_state_dict(counters["progress"][path])
        for path in _VALUES:
            setattr(*self.owner(path), counters["values"][path])
        for callback in self._trainer.checkpoint_callbacks:
            vars(callback).update(counters["checkpointers"].get(callback.state_key, {}))
        if (engine := self.engine()) is not None:
            # DeepSpeed saves no such count. Where we have none either, it began with the fit.
            engine.micro_steps = counters.get("micro_steps") or self._fit.epoch_loop.batch_progress.total.processed

    def batches_done(self) -> int:
        return int(self._fit.epoch_loop.batch_progress.current.ready)

    def set_batches_done(self, count: int) -> None:
        current = self._fit.epoch_loop.batch_progress.current
        change = count - current.ready
        current.load_state_dict({name: value + change for name, value in current.state_dict().items()})

    def epoch_is_over(self) -> bool:
        return bool(self._fit.epoch_loop._num_ready_batches_reached())

    def epochs_done(self) -> int:
        return int(self._fit.epoch_progress.current.processed)

    def logged_sums(self) -> dict[str, Any]:
        """What `self.log` has gathered in this epoch."""
        results: dict[str, Any] = self._fit.epoch_loop._results
        return results

    def begin_training(self) -> None:
        self._fit.on_run_start()

    def begin_epoch(self) -> None:
        self._fit.on_advance_start()

    def finish_epoch(self, place: str) -> None:
        """Do what Lightning had left to do in the epoch when a checkpoint was made at `place`."""
        trainer, loop, fetcher = self._trainer, self._fit.epoch_loop, self._fit._data_fetcher
        if place == "end":
            return
        if place == "on_train_epoch_end":
            for progress in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
                progress.processed -= 1
            modules_hook = _patches.method("hooks that ran", trainer.lightning_module, "on_train_epoch_end", nothing)
            with _patches.attribute("hooks that ran", trainer, "callbacks", []), modules_hook:
                self._fit.on_advance_end()
            return
        trainer._logger_connector._first_loop_iter = False if self.batches_done() else None
        if place == "on_train_batch_end":
            trainer._logger_connector.on_batch_end()
            loop.batch_progress.increment_completed()
            trainer._logger_connector.update_train_step_metrics()
        if place != "fetch":
            with self.wrap("validation", nothing) if place == "on_validation_end" else contextlib.nullcontext():
                loop.on_advance_end(fetcher)
        with contextlib.suppress(StopIteration):
            while not loop.done:
                loop.advance(fetcher)
                loop.on_advance_end(fetcher)
        self._fit.on_advance_end()

    def finish_training(self, run: Callable[[], None]) -> None:
        """The remaining epochs are Lightning's own."""
        if self._fit.skip:
            self._fit.on_run_end()
        else:
            with _patches.method("hooks that ran", self._fit, "on_run_start", nothing):
                run()

    def stop_workers(self) -> None:
        self._fit.teardown()
        if (validation := self._fit.epoch_loop.val_loop._combined_loader) is not None:
            validation.reset()

    # The loaders

    def drop_loaders(self) -> None:
        """Also the loader states that Lightning would restore, which are rank 0's."""
        self._fit._combined_loader, self._fit._combined_loader_states_to_load = None, []

    def data_sources(self) -> list[Any]:
        """What fit() was given to train and to validate on: loaders, a data module, or the module itself."""
        return [loop._data_source.instance for loop in (self._fit, self._fit.epoch_loop.val_loop)]

    def peek(self) -> Any:
        """The next training batch, which is then lost to training. None where the module fetches by itself."""
        fetcher = self._fit._data_fetcher
        if not hasattr(fetcher, "batches"):
            return None
        if self.epoch_is_over():
            iter(fetcher)
        return next(fetcher, [None])[0]

    def data_is_due(self) -> bool:
        return self._fit._combined_loader is None or bool(self._fit._should_reload_train_dl)

    def load_data_as_in(self, epoch: int) -> None:
        current = self._fit.epoch_progress.current
        now, current.completed = current.completed, epoch
        self._fit.setup_data()
        current.completed = now

    def train_loaders(self) -> list[Any]:
        return list(self._fit._combined_loader.flattened)

    def validation_loaders(self, set_up: bool = False) -> list[Any]:
        loop = self._fit.epoch_loop.val_loop
        if set_up and loop._combined_loader is None:
            self._trainer.validating = True
            loop.setup_data()
            self._trainer.training = True
        return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)

    @property
    def validation_loaded_in(self) -> float:
        """The epoch, from which Lightning tells when to make those loaders again."""
        return self._fit.epoch_loop.val_loop._last_val_dl_reload_epoch  # type: ignore[no-any-return]

    @validation_loaded_in.setter
    def validation_loaded_in(self, epoch: float) -> None:
        self._fit.epoch_loop.val_loop._last_val_dl_reload_epoch = epoch

    def iterating(
        self, stand_ins: list[Any], made: Callable[[], None], fetching: Callable[[], None]
    ) -> contextlib.AbstractContextManager[None]:
        """Have Lightning iterate over `stand_ins`, while `trainer.train_dataloader` stays the user's.

        `fetching` is called before each fetch only where Lightning prefetches.
        """
        combined, prefetches = self._fit._combined_loader, self._prefetches
        plain = type(combined)

        def __iter__(self: Any) -> Any:
            with _patches.attribute("combined loader", self, "_flattened", stand_ins):
                plain.__iter__(self)
            made()
            return self

        def __next__(self: Any) -> Any:
            if prefetches():
                fetching()
            return plain.__next__(self)

        def __reduce__(self: Any) -> tuple[Any, ...]:
            return plain, (self.iterables, self._mode)

        methods = {"__iter__": __iter__, "__next__": __next__, "__reduce__": __reduce__}
        return _patches.attribute("combined loader", combined, "__class__", type(plain.__name__, (plain,), methods))

    def _prefetches(self) -> bool:
        """Where it knows no length, Lightning holds one batch in hand."""
        return self._fit._data_fetcher.length is None and hasattr(self._fit._data_fetcher, "batches")

    def cycle(self) -> dict[str, Any]:
        """The state of the iterator that combines the loaders."""
        iterator = self._fit._combined_loader._iterator
        return {"_idx": iterator._idx, "_consumed": list(getattr(iterator, "_consumed", []))}

    def set_cycle(self, state: dict[str, Any]) -> None:
        vars(self._fit._combined_loader._iterator).update(state)

    def restart_fetching(self) -> None:
        loop, fetcher = self._fit.epoch_loop, self._fit._data_fetcher
        iter(fetcher)
        # As on Lightning's own resume, this counts the batches done and makes no second iterator.
        loop._restarting = True
        loop.on_run_start(fetcher)
        loop._restarting = False


def move_logger(logger: Any, root: str, version: Any) -> None:
    """Point a CSVLogger or TensorBoardLogger at another folder."""
    logger._experiment, logger._version, logger._root_dir = None, version, root
    if hasattr(logger, "_save_dir"):
        logger._save_dir = root


def move_mlflow_logger(logger: Any, run_id: str) -> None:
    logger._run_id = run_id
