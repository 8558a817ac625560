"""Puts each `train()` and evaluation under a session. The `Trainer` has no entry point, so its class is changed."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
import threading
from typing import Any, Callable

from bridge_client._protocol import environment
from bridge_client._protocol.errors import BridgeError
from bridge_client._state.best_effort import say_once

# An older loop counts the batches of a resumed epoch from zero, and so accumulates other ones.
OLDEST = (4, 57)
# What a fit wraps or calls.
_SEAMS = (
    "_inner_training_loop",
    "set_initial_training_values",
    "get_batch_samples",
    "_maybe_log_save_evaluate",
    "_evaluate",
    "_save_checkpoint",
    "_get_output_dir",
    "_load_from_checkpoint",
    "_load_callback_state",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
)
_RESUME = "resume_from_checkpoint"
# One that trains inside another's hook, or beside it in a thread, is not the one to stop.
_running = threading.Lock()
# By the id of a trainer whose train() was told to resume from a checkpoint that is not there: what it was told.
_missing: dict[int, object] = {}


class Options:
    """Among a trainer's callbacks, this asks for a fit whatever `REQUEUE_BRIDGE_CALLBACK` says."""

    stage: str | None = None
    signal: str | int | None = None
    # What `resume_checkpoint()` gave the script, before it was known which fit would ask.
    offered: str | None = None
    is_under_a_fit = False


def install() -> None:
    """Safe to repeat."""
    from transformers.trainer import Trainer

    _wrap(Trainer, "__init__", _init)
    _wrap(Trainer, "train", _train)
    _wrap(Trainer, "evaluation_loop", _evaluate)


def unknown_version() -> str:
    """Why no fit can run on this transformers; empty where one can."""
    from transformers import __version__
    from transformers.trainer import Trainer

    if tuple(map(int, re.findall(r"\d+", __version__)[:2])) < OLDEST:
        return f"transformers {__version__} is older than {OLDEST[0]}.{OLDEST[1]}"
    lacking = next((name for name in _SEAMS if not hasattr(Trainer, name)), None)
    return f"the Trainer of transformers {__version__} has no `{lacking}`" if lacking else ""


def _wrap(kind: Any, name: str, wrapper: Callable[..., Any]) -> None:
    method = getattr(kind, name, None)
    if method is None or getattr(method, "_requeue_bridge", None) is method:
        return

    @functools.wraps(method)
    def wrapped(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        return wrapper(method, trainer, *arguments, **keywords)

    # Not a mere flag, which another library's `functools.wraps` would copy.
    wrapped._requeue_bridge = wrapped  # type: ignore[attr-defined]
    setattr(kind, name, wrapped)


def _init(init: Callable[..., None], trainer: Any, *arguments: Any, **keywords: Any) -> None:
    # A subclass may have a train() and a loop of its own, and call neither of the Trainer's.
    _wrap(type(trainer), "_inner_training_loop", _loop)
    init(trainer, *arguments, **keywords)


def _evaluate(loop: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    """One within a train() is a part of that fit."""
    if not _is_wanted(trainer) or trainer.is_in_train or unknown_version() or not _running.acquire(blocking=False):
        return loop(trainer, *arguments, **keywords)
    try:
        from bridge_client.huggingface.evaluation import Evaluating

        options, call = (
            _given(trainer) or Options(),
            inspect.signature(loop).bind(trainer, *arguments, **keywords).arguments,
        )
        loader = call.pop("dataloader")
        del call["self"]
        adapter = Evaluating(trainer, options.stage, options.signal, call)
        return adapter.run(lambda batches: loop(trainer, batches, **call), loader)
    finally:
        _running.release()


def _given(trainer: Any) -> Any:
    """The script's `RequeueCallback`, or None."""
    return next((one for one in trainer.callback_handler.callbacks if isinstance(one, Options)), None)


def _is_wanted(trainer: Any) -> bool:
    if not environment.agent_present() or _running.locked():
        return False
    return _given(trainer) is not None or environment.switch(environment.CALLBACK, True)


def _options(trainer: Any) -> Options | None:
    """None for a trainer that is left alone."""
    if not _is_wanted(trainer):
        return None
    given = _given(trainer)
    if cause := unknown_version():
        remedy = "upgrade the older of it and requeue-bridge, or add bridge_client.huggingface.RequeueCallback"
    elif cause := _other_loop(trainer):
        remedy = "add bridge_client.huggingface.RequeueCallback, which needs only the trainer's hooks"
    else:
        return given or Options()
    if given is None and trainer.is_world_process_zero():
        say_once(f"warning: this train() will neither save at a stop nor resume, since {cause}; {remedy}")
    return None


def _other_loop(trainer: Any) -> str:
    code = getattr(inspect.unwrap(type(trainer)._inner_training_loop), "__code__", None)
    if code is not None and not {"get_batch_samples", "_run_epoch", "_inner_training_loop"} & {*code.co_names}:
        return f"{type(trainer).__name__} has a training loop of its own"
    if getattr(trainer.hp_search_backend, "value", "") == "ray":
        return "Ray Tune runs it"
    if trainer.args.device.type == "xla" or "smdistributed.modelparallel.torch" in sys.modules:
        return "it runs on XLA or SageMaker's model parallelism"
    return ""


def _train(train: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    """It loads the script's own checkpoint before its loop begins, and so before ours can take that one's place."""
    _wrap(type(trainer), "_inner_training_loop", _loop)
    asked = arguments[0] if arguments else keywords.get(_RESUME)

    def train_from(path: str | None) -> Any:
        return train(trainer, path, *arguments[1:], **{key: one for key, one in keywords.items() if key != _RESUME})

    if not asked:
        return train(trainer, *arguments, **keywords)
    given = _given(trainer)
    was_offered = given is not None and str(asked) == given.offered
    if _options(trainer) is None:
        # Nobody has checked the files of the one that was offered.
        return train_from(given._look()) if was_offered else train(trainer, *arguments, **keywords)
    if not was_offered:
        if environment.is_first_launch() or _is_whole(asked, trainer.args.output_dir):
            return train(trainer, *arguments, **keywords)
        _missing[id(trainer)] = asked
    try:
        return train_from(None)
    finally:
        _missing.pop(id(trainer), None)


def _is_whole(asked: Any, output: str) -> bool:
    from transformers.trainer_utils import get_last_checkpoint

    path = get_last_checkpoint(output) if asked is True and os.path.isdir(output) else asked
    # The trainer writes this file last.
    return isinstance(path, (str, os.PathLike)) and os.path.isfile(os.path.join(path, "trainer_state.json"))


def _loop(loop: Callable[..., Any], trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    """By now `model_init` has made the model, and a search has set its choices."""
    if (options := _options(trainer)) is None or not _running.acquire(blocking=False):
        return loop(trainer, *arguments, **keywords)
    try:
        from bridge_client.huggingface import adapter, training

        call = {**dict(zip(("batch_size", "args", _RESUME, "trial", "ignore_keys_for_eval"), arguments)), **keywords}

        def run(ours: str | None) -> Any:
            if ours is None and id(trainer) in _missing:
                raise BridgeError(
                    f"{_RESUME}={_missing[id(trainer)]!r} leads to no whole checkpoint, and the run has none for "
                    "this train() either; leave that argument out, or restore the checkpoint"
                )
            if ours is not None and len(arguments) > 2:
                return loop(trainer, *arguments[:2], ours, *arguments[3:], **keywords)
            return loop(trainer, *arguments, **{**keywords, **({_RESUME: ours} if ours else {})})

        options.is_under_a_fit = True
        return training.train(adapter.TrainerAdapter(trainer, options.stage, options.signal, call), run)
    finally:
        options.is_under_a_fit = False
        _running.release()
