"""Takes the trainer back to where a checkpoint was made. It loads that itself, and this adds what it leaves out."""

from __future__ import annotations

from typing import Any, Callable

from transformers.trainer_utils import TrainOutput

from bridge_client import _patches
from bridge_client._session.resume import RESIZED, Resume
from bridge_client._state import optimizers
from bridge_client._state.parts import ARCHITECTURE, ATTRIBUTES, LOADERS, TRAINABLE
from bridge_client.huggingface import files, sharded, tensors
from bridge_client.huggingface.adapter import TrainerAdapter
from bridge_client.huggingface.batches import Place


def is_ours(resume: Resume) -> bool:
    """If not, the resume is the trainer's own."""
    return resume.has(files.PROGRESS) and resume.has(LOADERS)


class WayBack:
    def __init__(self, adapter: TrainerAdapter, resume: Resume) -> None:
        self.resume = resume
        self.folder = files.folder_of(resume.checkpoint, adapter.fit.stage)
        self.is_resized = False
        # Whether the loader goes back to its place.
        self.finds_its_place = False
        self._adapter, self._trainer, self._fit = adapter, adapter.trainer, adapter.fit
        # As they were loaded, before any hook ran.
        self._weights: list[str] | None = None
        self._groups: list[dict[str, Any]] = []
        # The trainer loads before the script's hooks have added their layers, so an error counts only if it stays.
        self._weights_error: Exception | None = None
        self._optimizers_error: Exception | None = None
        self._load_optimizer: Callable[[], None] = _patches.nothing

    def load_weights(self) -> None:
        if self._adapter.is_sharded():
            return sharded.load_weights(self._trainer, self.folder)
        if not self.resume.facts.get(tensors.HAS_THE_ADAPTER) or files.loads_in_its_own_way(self._trainer):
            self._weights_error = self._tried(lambda: self._trainer._load_from_checkpoint(self.folder))
        tensors.read(self._trainer.model, files.tensors_in(self.folder))

    def load_optimizer(self, load: Callable[[], None]) -> None:
        self._load_optimizer, self._optimizers_error = load, self._tried(load)

    def result(self) -> Any:
        """Of a train() that had finished, in place of the hooks and the steps."""
        trainer, resume, state = self._trainer, self.resume, self._fit.state
        kept = resume.saved(ATTRIBUTES)
        lacking = {*map(id, state.attributes.lacking(kept))} if state.attributes and kept else set()
        # Their other hooks will use it when the script evaluates.
        if callbacks := [one for one in trainer.callback_handler.callbacks if id(one) in lacking]:
            hooks, loaded = trainer.callback_handler, state.weights()
            with _patches.entry("around the hooks", vars(hooks), "callbacks", callbacks):
                hooks.call_event("on_train_begin", trainer.args, trainer.state, trainer.control)
            self._load_again_unless(loaded)
        self._rebuild()
        ended = resume.saved(files.PROGRESS)["state"]
        self._fit.hand_back(resume)
        vars(trainer.state).update(ended, is_world_process_zero=trainer.is_world_process_zero())
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()
        trainer.model.train(resume.facts["is_training"])
        trainer.control.should_training_stop, trainer.is_in_train = True, False
        if not trainer.args.skip_memory_metrics:
            trainer._memory_tracker.stop("train")
        if trainer.neftune_noise_alpha is not None:
            trainer.neftune_hook_handle.remove()
        output = resume.facts["output"]
        return TrainOutput(*output) if isinstance(output, list) else output

    def mislead(self) -> None:
        """The trainer has read its state, and is about to work out from the step where in the data it is."""
        trainer, resume, batches = self._trainer, self.resume, self._adapter.batches
        place = Place.of(resume.saved(LOADERS))
        self.is_resized = resume.facts["sizes"] != self._adapter.sizes()
        if self.is_resized:
            resume.report(LOADERS, RESIZED)
        elif trainer.args.ignore_data_skip and place.steps and not place.is_over:
            resume.report(LOADERS, "ignore_data_skip begins the epoch again")
            batches.place = Place(place.epoch)
            trainer.state.global_step = place.epoch * batches.steps_per_epoch
        else:
            batches.place, whole, self.finds_its_place = place, batches.steps_per_epoch, True
            trainer.state.global_step = place.epoch * whole + min(place.steps, whole - 1)

    def prepare(self) -> None:
        """For more training, before the hooks for its start."""
        trainer, resume, group = self._trainer, self.resume, self._fit.group
        resume.restore(files.PROGRESS)
        self._weights, groups = self._fit.state.weights(), trainer.optimizer.param_groups
        self._groups = [{name: one for name, one in group.items() if isinstance(one, float)} for group in groups]
        # Under FSDP the ranks race to see the best one's folder, and may remember different ones.
        best = trainer.state.best_model_checkpoint = group.on(0, lambda: trainer.state.best_model_checkpoint)
        if best:
            output = trainer._get_output_dir(getattr(trainer, "_trial", None))
            found = group.on(0, lambda: files.find_best(self.folder, best, output, group.say))
            trainer.state.best_model_checkpoint = found
            if found is None:
                resume.report("best", "the best checkpoint is gone")
                group.say(
                    f"warning: the best checkpoint {best} is gone, so unless a later one beats it, training ends with "
                    "its last weights. Keep output_dir on storage that outlives an attempt"
                )

    def epoch_begins_again(self) -> None:
        """Its hooks find the model as they did the first time."""
        if self._fit.state.rebuilding.put(self.resume, as_the_epoch_began=True):
            self.load_weights()

    def undo_the_hooks(self) -> None:
        """Those for the start of training and of the epoch had run before the save, and have now run again."""
        for group, numbers in zip(self._trainer.optimizer.param_groups, self._groups):
            group.update(numbers)
        self._load_again_unless(self._weights)
        self._rebuild()
        for name in (TRAINABLE, ATTRIBUTES):
            self.resume.restore(name)

    def _rebuild(self) -> None:
        rebuilding, resume = self._fit.state.rebuilding, self.resume
        is_changed = any((resume.saved(ARCHITECTURE) or {}).get(when) for when in ("now", "at_epoch"))
        if rebuilding.put(resume) or is_changed or self._weights_error or self._optimizers_error:
            self.load_weights()
            with optimizers.with_the_same_groups([self._trainer.optimizer]):
                self.load_optimizer(self._load_optimizer)
        self._load_optimizer = _patches.nothing
        rebuilding.require(resume, self._weights_error, self._optimizers_error)

    def _tried(self, load: Callable[[], None]) -> Exception | None:
        try:
            load()
        except Exception as error:
            if not self.resume.has(ARCHITECTURE):
                raise
            return error
        return None

    def _load_again_unless(self, loaded: list[str] | None) -> None:
        has_moved = self._fit.state.weights() != loaded
        if self._fit.group.any(has_moved) if self._adapter.is_sharded() else has_moved:
            self.load_weights()
