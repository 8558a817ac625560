"""Takes up the checkpoint of one train(). The trainer loads it, and this puts back what the trainer does not."""

from __future__ import annotations

from typing import Any

from transformers.trainer_utils import TrainOutput

from bridge_client import _patches
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError
from bridge_client._ranks.group import Group
from bridge_client._session.verdict import OUT_OF_TURN, RESIZED, Verdict
from bridge_client._state import code, digests, optimizers, randomness
from bridge_client._state.attributes import loads
from bridge_client._state.best_effort import BestEffort
from bridge_client.huggingface import files, marks, tensors
from bridge_client.huggingface.batches import Batches, Place
from bridge_client.huggingface.progress import PART, Progress


class Resume:
    """`kept` is what `Progress` had captured. It is empty where the resume is the trainer's own."""

    def __init__(self, trainer: Any, group: Group, found: Checkpoint, stage: str, best_effort: BestEffort) -> None:
        self.found = found
        self.folder = files.folder_of(found, stage)
        self.notes: list[str] = []
        self.is_resized = False
        self._trainer = trainer
        self._best_effort = best_effort
        self._weights: list[str] | None = None
        self._is_own = True
        # As they were loaded, before any hook ran.
        self._loaded: list[str] | None = None
        self._groups: list[dict[str, Any]] = []
        kept = best_effort.run(PART, lambda: self._read(group.rank)) or {}
        self.kept = kept if group.all(kept) else {}

    def _read(self, rank: int) -> dict[str, Any]:
        if (content := files.read_rank(self.folder, rank)) is None:
            content, self._is_own = files.read_rank(self.folder, 0), False
        self._weights = content["weights"] if content else None
        return dict(loads(content["progress"])) if content and content["progress"] else {}

    def load_weights(self) -> None:
        self._trainer._load_from_checkpoint(self.folder)
        tensors.read(self._trainer.model, files.tensors_in(self.folder))

    # A finished train()

    def goes_on(self, run_had_finished: bool) -> bool:
        """Within one submission it stays finished, whatever ended it: later fits build on it."""
        kept, (steps, epochs) = self.kept, marks.limits(self._trainer)
        at_limit = kept["state"]["global_step"] >= steps if steps > 0 else kept["state"]["epoch"] >= epochs
        if at_limit or kept["converged"]:
            return False
        return bool(kept["limits"] != [steps, epochs] or (run_had_finished and kept["stopped_early"]))

    def reopen(self) -> None:
        """Undo what ended it."""
        before = self.kept.get("going_on")
        self.kept = {**(loads(before) if before else self.kept), "stopped_early": False}
        self.kept.pop("output", None)
        self.notes.append("the hooks for the end of training have run once already")

    def give_result(self, group: Group, progress: Progress) -> Any:
        """In place of the hooks and the steps."""
        trainer, kept = self._trainer, self.kept
        # Their other hooks will use it when the script evaluates.
        if progress.holdings and (lacking := progress.holdings.callbacks_that_lack(kept)):
            hooks, loaded = trainer.callback_handler, digests.of_weights(trainer.model)
            with _patches.entry("around the hooks", vars(hooks), "callbacks", lacking):
                hooks.call_event("on_train_begin", trainer.args, trainer.state, trainer.control)
            if digests.of_weights(trainer.model) != loaded and not files.is_sharded(trainer):
                self.load_weights()
        trained = {digests.sample(one) for one in trainer.model.parameters() if one.requires_grad} - {""}
        if self._weights is not None and not files.is_sharded(trainer) and not trained <= {*self._weights}:
            raise BridgeError(
                f"this train() had finished, but {type(trainer).__name__} has not loaded its weights as they were "
                f"saved in {self.folder}; have its _load_from_checkpoint load all that was trained, or start a new run"
            )
        self.restore_state(group, progress)
        vars(trainer.state).update(kept["state"], is_world_process_zero=trainer.is_world_process_zero())
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()
        if lost := progress.restore_attributes(kept, goes_on=False):
            group.say(f"warning: train() had set {', '.join(lost)}, which is not restored: too large, or no plain data")
        trainer.model.train(kept["is_training"])
        trainer.control.should_training_stop, trainer.is_in_train = True, False
        if not trainer.args.skip_memory_metrics:
            trainer._memory_tracker.stop("train")
        if trainer.neftune_noise_alpha is not None:
            trainer.neftune_hook_handle.remove()
        self.restore_random(None)
        return TrainOutput(*kept["output"]) if isinstance(kept["output"], list) else kept["output"]

    # Any train()

    def mislead(self, batches: Batches, progress: Progress) -> None:
        """The trainer has read its state, and is about to work out from the step where in the data it is."""
        trainer = self._trainer
        place = Place(**self.kept["place"])
        self.is_resized = self.kept["sizes"] != progress.sizes()
        if self.is_resized:
            self.notes.append(RESIZED)
        elif trainer.args.ignore_data_skip and place.steps and not place.is_over:
            self.notes.append("ignore_data_skip begins the epoch again")
            batches.place = Place(place.epoch)
            trainer.state.global_step = place.epoch * batches.steps_per_epoch
        else:
            batches.place, whole = place, batches.steps_per_epoch
            trainer.state.global_step = place.epoch * whole + min(place.steps, whole - 1)

    def restore_state(self, group: Group, progress: Progress) -> None:
        trainer = self._trainer
        progress.restore_state(self.kept)
        trial: Any = getattr(trainer, "_trial", None)
        if hasattr(trial, "report") and not _has_several_aims(trial):
            for step, objective in progress.reports.items():
                trial.report(objective, step)
        self.notes += self._best_effort.run(code.PART, lambda: code.notice_edits(self.kept["code"], group.say)) or []

    def prepare(self, group: Group, progress: Progress, weights: list[str] | None) -> None:
        """For more training, before the hooks for its start. `weights` is a digest of those that were loaded."""
        trainer, kept, settings = self._trainer, self.kept, progress.settings
        if not kept:
            self.notes.append("this is the trainer's own resume, which does not restore its callbacks")
            return
        self.restore_state(group, progress)
        self.notes += kept["lost"]
        if settings is not None:
            self.notes += self._best_effort.run(optimizers.PART, lambda: settings.apply_changes(kept["settings"])) or []
        self._loaded, groups = weights, trainer.optimizer.param_groups
        self._groups = [{name: one for name, one in group.items() if isinstance(one, float)} for group in groups]
        if weights != self._weights and not self.is_resized:
            self.notes.append("the trainer has not loaded all the weights as they were saved")
        if kept["limits"] != marks.limits(trainer):
            self.notes.append("the steps so far followed the schedule of the earlier limits")
        if trainer.args.dataloader_persistent_workers:
            self.notes.append("persistent workers draw their seeds anew")
        if best := trainer.state.best_model_checkpoint:
            output = trainer._get_output_dir(getattr(trainer, "_trial", None))
            found = group.on(0, lambda: files.find_best(self.folder, best, output, group.say))
            trainer.state.best_model_checkpoint = found
            if found is None:
                self.notes.append("the best checkpoint is gone")
                group.say(
                    f"warning: the best checkpoint {best} is gone, so unless a later one beats it, training ends with "
                    "its last weights. Keep output_dir on storage that outlives an attempt"
                )

    def undo_the_hooks(self, weights: list[str] | None) -> None:
        """Those for the start of training and of the epoch had run before the save, and have now run again."""
        for group, numbers in zip(self._trainer.optimizer.param_groups, self._groups):
            group.update(numbers)
        if weights != self._loaded and files.is_sharded(self._trainer):
            self.notes.append("a callback has changed the weights after they were loaded")
        elif weights != self._loaded:
            self.load_weights()

    def restore_attributes(self, progress: Progress) -> None:
        lost = self._best_effort.run(PART, lambda: progress.restore_attributes(self.kept, goes_on=True))
        self.notes += [f"{', '.join(lost)} could not be restored"] if lost else []

    def restore_random(self, loader: Any) -> None:
        # A rank that is new keeps its own.
        if self._is_own:
            self._best_effort.run("the random state", lambda: randomness.put(self.kept["random"], loader))

    def verdict(self, group: Group, first_batch: str | None) -> str:
        """`first_batch` is a digest, or None where no step was left to train."""
        expected, notes = self.found.next_batch, self.notes
        if first_batch is not None and self.kept and not self.is_resized:
            if not (first_batch and expected) or (expected.startswith(OUT_OF_TURN) and expected[1:] != first_batch):
                notes.append("the order of the data could not be checked")
            elif first_batch != expected.removeprefix(OUT_OF_TURN) and self._trainer.args.dataloader_num_workers:
                notes.append("what the loader's workers draw is restored only with REQUEUE_BRIDGE_REPLAY=1")
        where = f"resumed at step {self.found.step} from {self.found.path}"
        return Verdict(where, notes, expected, list, self._best_effort).line(group, first_batch or "")


def _has_several_aims(trial: Any) -> bool:
    return len(getattr(getattr(trial, "study", None), "directions", ())) != 1
