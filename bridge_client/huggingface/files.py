"""A checkpoint's files: the trainer's own, and a folder of ours among them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import filecmp
import functools
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any, Callable

from bridge_client import _patches
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._state import digests, parts
from bridge_client._state.parts import RankState
from bridge_client._state.pickling import loads
from bridge_client._storage.folder import is_ours
from bridge_client.huggingface import sharded

_OURS = "requeue-bridge"
# The name of the one part that only this trainer has.
PROGRESS = "progress"
_LOADS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler")
_SAVES = ("_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


def folder_of(checkpoint: Checkpoint, stage: str) -> str:
    """What the trainer can resume from."""
    return f"{checkpoint.path}/checkpoint-{checkpoint.step}" if is_ours(checkpoint.path, stage) else checkpoint.path


def is_sharded(trainer: Any) -> bool:
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def loads_in_its_own_way(trainer: Any) -> bool:
    return any(getattr(type(trainer), name, None) is not _stock(name) for name in _LOADS)


def _stock(name: str) -> Any:
    from transformers.trainer import Trainer

    return getattr(Trainer, name, None)


def _has_weights(folder: str) -> bool:
    """Under a name that the trainer's load looks for. Each of several adapters has a folder."""
    names = (path.name for pattern in ("*", "*/*") for path in Path(folder).glob(pattern))
    return any(re.match(r"(pytorch_|adapter_)?model\.(safetensors|bin)", name) for name in names)


def stand_in_for_the_scheduler(trainer: Any, undo: contextlib.ExitStack) -> None:
    """A script that never saves may bring one with no `state_dict`."""
    if (scheduler := trainer.lr_scheduler) is not None and not hasattr(scheduler, "state_dict"):
        fields = vars(scheduler)
        plain = {name: value for name, value in fields.items() if digests.is_plain(value)}
        undo.enter_context(_patches.entry("aside", fields, "state_dict", lambda: plain))
        undo.enter_context(_patches.entry("aside", fields, "load_state_dict", fields.update))


def write(trainer: Any, parent: str, final: bool = False) -> str:
    """The trainer's own save, with no effect on what it does later. Returns its folder, which is in `parent`."""
    quiet = {
        "output_dir": parent,
        "save_strategy": type(trainer.args.save_strategy)("no"),
        "save_total_limit": None,
        **dict.fromkeys(("push_to_hub", "save_only_model", "save_on_each_node"), False),
    }
    as_it_was = (
        (trainer.state, "stateful_callbacks"),
        (trainer.state, "total_flos"),
        (trainer, "current_flos"),
    )
    with contextlib.ExitStack() as undo:
        undo.enter_context(_patches.method("aside", trainer, "_get_output_dir", lambda *_, **__: parent))
        undo.enter_context(_patches.method("aside", trainer.state, "save_to_json", _write_any_state))
        # A subclass's save may keep only a part, or write elsewhere. Only its own load would know what to do with that.
        for name in () if loads_in_its_own_way(trainer) else _SAVES:
            if (save := _stock(name)) is not None:
                undo.enter_context(_patches.entry("aside", vars(trainer), name, functools.partial(save, trainer)))
        undo.enter_context(_patches.method("aside", trainer, "_save", functools.partial(_save_untied, trainer)))
        stand_in_for_the_scheduler(trainer, undo)
        if is_sharded(trainer):
            undo.enter_context(sharded.saving(trainer, final or loads_in_its_own_way(trainer)))
        for owner, name in as_it_was:
            undo.enter_context(_patches.entry("aside", vars(owner), name, copy.deepcopy(getattr(owner, name, None))))
        for name, value in quiet.items():
            undo.enter_context(_patches.entry("aside", vars(trainer.args), name, value))
        os.makedirs(parent, exist_ok=True)
        trainer._save_checkpoint(trainer.model_wrapped, None)
    return f"{parent}/checkpoint-{trainer.state.global_step}"


def _write_any_state(save: Any, json_path: str) -> None:
    """A script that never saves may log what JSON cannot hold, such as NumPy's numbers."""
    fields = {field.name: getattr(save.__self__, field.name) for field in dataclasses.fields(save.__self__)}
    Path(json_path).write_text(json.dumps(fields, default=lambda one: getattr(one, "tolist", one.__repr__)()))


def _save_untied(trainer: Any, save: Any, output_dir: str, state_dict: dict[str, Any] | None = None) -> None:
    """And its model may have tensors that share memory, which safetensors refuses."""
    try:
        save(output_dir, **({} if state_dict is None else {"state_dict": state_dict}))
    except (RuntimeError, ValueError):
        tensors = (trainer.model.state_dict() if state_dict is None else state_dict).items()
        save(output_dir, state_dict={name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors})


def can_be_resumed(trainer: Any, folder: str) -> bool:
    """Of a checkpoint that the script has asked for. A callback may have deleted the optimizer."""
    if is_sharded(trainer):
        return any(Path(folder).glob("global_step*" if trainer.is_deepspeed_enabled else "optimizer*"))
    return os.path.isfile(f"{folder}/optimizer.pt") and (loads_in_its_own_way(trainer) or _has_weights(folder))


def tensors_in(folder: str) -> str:
    return f"{folder}/{_OURS}/tensors.pt"


def write_rank(folder: str, rank: int, state: bytes | None) -> None:
    parts.write_rank(f"{folder}/{_OURS}", rank, state)


def read_rank(folder: str, rank: int) -> RankState | None:
    """A rank that is new takes rank 0's."""
    for one in (rank, 0):
        if state := parts.read_rank(f"{folder}/{_OURS}", one):
            return RankState.unpacked(state)
        if (path := Path(folder, _OURS, f"rank-{one}.pickle")).exists():
            old = loads(path.read_bytes())
            return _of_format_2(loads(old["progress"]), old["weights"]) if old["progress"] else None
    return None


def _of_format_2(old: dict[str, Any], weights: list[str] | None) -> RankState:
    """That was one dict of all."""
    values = {
        PROGRESS: {name: old[name] for name in ("state", "sums", "loss", "seconds", "reports")},
        parts.ATTRIBUTES: {"attributes": old["attributes"], "states": old["states"]},
        parts.LOADERS: old["place"],
        parts.TRAINABLE: old["trains"],
        parts.WEIGHTS: weights,
        **{name: old[name] for name in (parts.RANDOM, parts.SETTINGS, parts.CODE)},
    }
    same = ("sizes", "is_training", "limits", "stopped_early", "converged", "then_saves", "output", "has_best_weights")
    facts = {"epochs": old["state"]["epoch"], **{name: old[name] for name in same if name in old}}
    if old.get("going_on"):
        facts["going_on"] = _of_format_2(loads(old["going_on"]), weights).packed()
    return RankState.of(old["sizes"][0], values, old["lost"], **facts)


def keep_best(folder: str, best: str) -> None:
    """The script may clear its output, or another fit write there. That would also write through a hard link."""
    if os.path.isdir(best):
        shutil.copytree(best, f"{folder}/{_OURS}/best", ignore=shutil.ignore_patterns("optimizer*", _OURS))


def find_best(folder: str, best: str, output: str, say: Callable[[str], None]) -> str | None:
    """Where the best checkpoint is now: where it was, or else put back into `output`."""
    kept = f"{folder}/{_OURS}/best"
    if not os.path.isdir(kept):
        return best if os.path.isdir(best) else None
    weights = [name for name in os.listdir(kept) if name.endswith((".safetensors", "model.bin"))]
    if os.path.isdir(best) and filecmp.cmpfiles(kept, best, weights)[0] == weights:
        return best
    shutil.copytree(kept, place := os.path.join(output, os.path.basename(best)), dirs_exist_ok=True)
    say(f"the best checkpoint {best} is gone or has changed; its weights are put back as {place}")
    return place
