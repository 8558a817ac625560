"""Every change that the client makes to another library's code or objects, with its reason.

A patch is applied only through this module, under its name here, and is undone when its block ends: at the latest
with the fit. Where on the trainer each of Lightning's methods lies, `lightning.internals` says.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, MutableMapping
from typing import Any, Callable

PATCHES = {
    # Any loop of PyTorch's
    "worker start": "BaseProcess.start: a signal to the whole job would kill a loader's workers before the save.",
    "loader's workers": "A loader's `_get_iterator`: only its queues can carry each worker's state, and bring it back.",
    "index sampler": "A resumed loader skips ahead by index, without loading. Only while its iterator is made.",
    "parameters' order": "DDP's class, until a resumed fit has made its reducer: nothing else can order the buckets.",
    "deferred writes": "`torch.save` and safetensors' `save_file`, during a periodic save: a thread is to write.",
    "step's loss": "`rehearse --compare` notes each loss.",
    "written files": "`open` and `torch.save`'s writer, during an evaluation: nothing else shows the script's files.",
    # Resumable
    "model's use": "Module's and Optimizer's classes: code that a resume runs again may need the weights of then.",
    "loaders' iterators": "Their class: nothing else shows that the script is in the middle of a loader by itself.",
    "bar's batches": "A progress bar around a loader shows the batches that we fetch from that loader.",
    # Both Trainers
    "MLflow's run": "One that goes on refuses a changed parameter; and Hugging Face's callback cannot be given its id.",
    # Lightning's base
    "callbacks": "Ours goes first and alone, so that the others' setup() sees the loggers where they were.",
    "config overwrite": "LightningCLI refuses to start where it finds the config.yaml of the attempt before.",
    "install handlers": "Lightning's signal handlers save and broadcast inside the handler, where they hang.",
    "sigterm broadcast": "Each step would wait for all ranks, about a millisecond, for a flag of those handlers.",
    "choose checkpoint": "No hook can choose the checkpoint: `trainer.ckpt_path` is read before the first one runs.",
    "full unpickling": "Only PyTorch's variable has an older Lightning load hyperparameters of any class.",
    "fit": "No hook can skip a finished fit, or come after the last on_train_end while the ranks are still joined.",
    "sanity check": "A resumed fit has had it, and it would draw random numbers.",
    "checkpointer save": "No hook tells that ModelCheckpoint has saved, or where.",
    "checkpoint writer": "Lightning's copies the file through memory and $TMPDIR, and swallows a PermissionError.",
    "checkpoint's content": "No hook comes after the script's. In shards, all ranks must have it before any writes.",
    "load weights": "A checkpoint may have layers that the script's hooks have yet to add, or lack some weights.",
    "load optimizers": "The same, for groups of parameters.",
    "errors put off": "A rank whose callback or write fails in a sharded save would leave the others waiting.",
    "trainable": "While FSDP loads, it must expect optimizer state for the very parameters that had some.",
    "hidden loggers": "Lightning would record a stop as a failure. Until the strategy's teardown, which comes last.",
    "first hp_metric": "A resume would log -1 at step 0 again, at which TensorBoard drops that whole curve.",
    # Lightning's exact layer
    "load data": "`train_dataloader()` may draw random numbers, and no hook comes before it.",
    "loader ready": "The loaders must be tracked before their first iterator is made.",
    "combined loader": "Its class: Python looks up `__iter__` there, and the user's loaders must stay the trainer's.",
    "validation data": "Persistent workers must be known before they start, which may be in the sanity check.",
    "loader states": "A loader whose state cannot be taken would fail Lightning's save too.",
    "train batch": "The safe point lies before the fetch, and the first hook comes after it.",
    "batch fetched": "The check of the next batch needs it before any hook has changed it.",
    "validation": "A stop in mid-validation saves the state from before its first hook; a resume may skip one.",
    "logger metrics": "A validation that is stopped runs again, and must not be logged twice.",
    "epoch end": "A fit that is later extended goes on from before the hooks that ended its epoch.",
    "training end": "The same, for the hooks that ended training.",
    "hooks that ran": "A resume does the rest of an epoch, without the hooks that ran before the save.",
    "backward": "`rehearse --compare` notes each loss as the strategy gets it.",
    "checkpointer removal": "`rehearse --compare` trains steps that are thrown away, and must delete nothing.",
    "evaluation's batches": "No hook can leave batches out, or comes after all hooks for the start.",
    # Hugging Face
    "evaluation's outputs": "The loop gathers them in variables of its own.",
    "aside": "Our saves go to our folder, so that they delete none of the trainer's and are never its best.",
    "epoch's length": "No hook is told how many steps the trainer takes an epoch to have.",
    "optimizer as made": "An edited rate shows only before the checkpoint's is loaded over it.",
    "around the hooks": "We come before and after all callbacks, and a resume passes over the hooks that have run.",
    "step's batches": "The safe point lies before the fetch, and a resume brings its own iterator.",
    "evaluation's loader": "Persistent workers must be known before they start.",
    "after a step": "No hook comes before an evaluation, or after the last callback has dealt with a save.",
    "own resume": "The trainer's finds its place from the step, replaces callbacks, and times only the last attempt.",
    "TensorBoard's folder": "A trial's has the time in its name.",
}

# These do not pass through this module:
# - Log setter: A property of our own callback. Lightning assigns it before the ranks meet or any hook runs, and a
#   warning in that time would kill the process.
# - Signal handlers: `Listener` notes a warning, calls the earlier handler, and puts it back at the end. That handler's
#   `sys.exit` gives way to the save, and submitit's handler waits for it.
# - Exit status: `_health.exit_record` wraps `sys.exit`, `exit` and `quit`, since nothing else shows the status that a
#   pipe hides. The exit comes after the fit, so this lasts as long as the process.
# - Uncaught exception: The bundle wraps `sys.exit` and registers for Python's exit, to write down the exception that
#   ends any Python of the job. That needs no fit, so it lasts as long as the process.
# - Script's files: `_staging.snapshot` sets a profile function for the rest of a periodic save that the script's own
#   code makes, since nothing else shows that it reaches for a file which is not written yet.
# - Health: `_health` has `faulthandler` answer SIGURG while a loop is open, and registers for Python's exit. Under
#   `--recover` it also enables `faulthandler`, and its thread lasts as long as the process.
# - Trainer's class: Hugging Face has no entry point, so `huggingface.hooks` wraps the Trainer's `__init__`, `train` and
#   loops for as long as the process lasts. The wrappers keep nothing of a trainer.
# - wandb.init: `_session.wandb_runs` gives it the id of an earlier launch, and lets that run's config change. A script
#   may call it before any fit, so this lasts as long as the process.
# - Random start: `start` seeds modules as they are imported, and NumPy's new generators. It belongs to the command and
#   not to a fit, so it lasts as long as the process.


def _listed(name: str) -> None:
    if name not in PATCHES:
        raise KeyError(f"the patch {name!r} is not in the list; add it, with its reason")


@contextlib.contextmanager
def entry(name: str, mapping: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    """With `vars(owner)`, this changes one object, whatever its class allows."""
    _listed(name)
    earlier = {key: mapping[key]} if key in mapping else {}
    mapping[key] = value
    try:
        yield
    finally:
        # Another thread may be looking it up.
        mapping.update(earlier) if earlier else mapping.pop(key, None)


@contextlib.contextmanager
def attribute(
    name: str, owner: object, key: str, value: Any, undone: Callable[[Any], Any] | None = None
) -> Iterator[None]:
    """`undone` gives what to put back, from the earlier value."""
    _listed(name)
    earlier = getattr(owner, key)
    setattr(owner, key, value)
    try:
        yield
    finally:
        setattr(owner, key, undone(earlier) if undone else earlier)


class _Wrapper(functools.partial[Any]):
    place: tuple[Any, str]

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker may be sent the whole trainer, through a data module's method. It gets the plain one.
        return getattr, self.place


def is_ours(value: object) -> bool:
    return isinstance(value, _Wrapper)


def method(name: str, owner: Any, key: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """On this one object, have a method call `wrapper(method, ...)` instead. Does nothing where there is none."""
    if not hasattr(owner, key):
        return contextlib.nullcontext()
    wrapped = _Wrapper(wrapper, getattr(owner, key))
    wrapped.place = owner, key
    return entry(name, vars(owner), key, wrapped)


def nothing(*arguments: Any, **keywords: Any) -> None:
    return None
