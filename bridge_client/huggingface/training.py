"""One train(): the checkpoint that it begins from, and what it leaves."""

from __future__ import annotations

from typing import Any, Callable

from transformers.trainer_utils import TrainOutput

from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._ranks.group import Group
from bridge_client._state.parts import RankState
from bridge_client.huggingface import files
from bridge_client.huggingface.adapter import TrainerAdapter
from bridge_client.huggingface.steps import Loaded, Steps
from bridge_client.huggingface.way_back import WayBack, is_ours

# The trainer's loop, which resumes from the folder that it is given, or else as the script has asked.
Run = Callable[["str | None"], Any]


def train(adapter: TrainerAdapter, run: Run) -> Any:
    fit = adapter.fit
    try:
        fit.listen()
        fit.meet(Group.of_torch() if adapter.trainer.args.world_size > 1 else Group())
        way_back = _find(adapter)
        output = _follow(adapter, way_back, run) if fit.is_active else run(None)
        fit.model_is_final()
    except BaseException as error:
        fit.abort(error)
        raise
    fit.close()
    return output


def _find(adapter: TrainerAdapter) -> WayBack | None:
    fit = adapter.fit

    def read(checkpoint: Checkpoint) -> RankState | None:
        return files.read_rank(files.folder_of(checkpoint, fit.stage), fit.group.rank)

    if (resume := fit.resume()) is None:
        return None
    resume.read(lambda: read(resume.checkpoint))
    # Without our state, the trainer's own resume finds out whether steps are left.
    if is_ours(resume) and fit.has_more_to_train(resume) and resume.is_reopened:
        fit.reopen(resume, read)
        resume.report("hooks", "the hooks for the end of training have run once already")
    return WayBack(adapter, resume)


def _follow(adapter: TrainerAdapter, way_back: WayBack | None, run: Run) -> Any:
    # As train() does for the script's own checkpoint. A sharded model is loaded once the loop has wrapped it.
    if way_back is not None and not adapter.is_sharded():
        way_back.load_weights()
    steps = Steps(adapter, way_back)
    with steps.patches:
        steps.attach()
        adapter.loggers.go_back(steps.patches, is_a_trial=adapter.call.get("trial") is not None)
        try:
            output = run(way_back.folder if way_back else None)
        except Loaded as loaded:
            adapter.loggers.hand_back()
            return loaded.args[0]
    result = list(output) if type(output) is TrainOutput else output
    adapter.fit.finish(output=result, has_best_weights=steps.will_load_the_best())
    return output
