"""What the trainer's own save and load get wrong under FSDP and DeepSpeed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import trainer as trainers

from bridge_client import _patches
from bridge_client._ranks.group import Group
from bridge_client._session.resume import Resume
from bridge_client._state import digests, shards
from bridge_client._state.parts import Part
from bridge_client._storage import put_off
from bridge_client._storage.shares import plain_errors
from bridge_client.huggingface import tensors

# The name of a part, and of a fact.
BESIDE_THE_ADAPTER, STEPPED = "beside the adapter", "stepped"


@contextlib.contextmanager
def saving(trainer: Any, with_whole_model: bool) -> Iterator[None]:
    """Around a save of ours. Every rank gets to its end, whichever fails."""
    writes = put_off.deepspeed_writes(trainer.deepspeed) if trainer.is_deepspeed_enabled else [(torch, "save")]
    with contextlib.ExitStack() as stack:
        stack.enter_context(put_off.errors([*writes, (trainer, "_save")]))
        stack.enter_context(plain_errors())
        stack.enter_context(shards.without_made_up_state([trainer.optimizer]))
        if not with_whole_model:
            # It gathers a second copy of the weights, which no resume reads.
            stack.enter_context(_patches.method("aside", trainer, "save_model", _patches.nothing))
        yield


def load_weights(trainer: Any, folder: str) -> None:
    """On every rank, once the loop has wrapped the model."""
    if trainer.is_deepspeed_enabled:
        is_whole = not tensors.adapters_of(trainer.model)
        trainers.deepspeed_load_checkpoint(trainer.model_wrapped, folder, load_module_strict=is_whole)
    else:
        trainer._load_from_checkpoint(folder, trainer.model_wrapped)


@contextlib.contextmanager
def expecting(trainer: Any, resume: Resume | None, group: Group) -> Iterator[None]:
    """Around the load of the optimizer. From shards, accelerate reads only the state that the optimizer has already.

    Under FSDP1 a new one has none, and would start afresh without a word.
    """
    if resume is None or not trainer.is_fsdp_enabled:
        yield
        return
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    plugin, optimizer = trainer.accelerator.state.fsdp_plugin, trainer.optimizer
    is_first = plugin.fsdp_version == 1
    # FSDP1 leaves a rank no state for a parameter of which it holds nothing.
    flags = [] if is_first and resume.has_other_ranks else resume.facts.get(STEPPED) or []
    with shards.expecting([optimizer], flags):
        if is_first and plugin.state_dict_type.name == "SHARDED_STATE_DICT" and group.any(not flags or any(flags)):
            get_optimizer_state_dict(trainer.model, getattr(optimizer, "optimizer", optimizer))
        yield


def beside_the_adapter(trainer: Any, group: Group) -> Part:
    """Under FSDP the trainer saves only the adapter, though a script may train norms or a head beside that.

    Under FSDP1, PEFT's load takes the wrappers' names for another model's, and passes over the adapter too.
    """

    def find() -> dict[str, Any]:
        model = trainer.model
        if not (trainer.is_fsdp_enabled and tensors.adapters_of(model)):
            return {}
        for layer in model.modules():
            # After an evaluation, FSDP2 may still show gathered copies.
            if hasattr(type(layer), "reshard"):
                layer.reshard()
        optimized = {id(one) for settings in trainer.optimizer.param_groups for one in settings["params"]}
        is_first = trainer.accelerator.state.fsdp_plugin.fsdp_version == 1
        named = model.named_parameters() if is_first else tensors.left_out(model).items()
        return {name: digests.local_part(one) for name, one in named if id(one) in optimized}

    def take() -> tuple[int, dict[str, Any]] | None:
        kept = {name: one.to("cpu", copy=True) for name, one in find().items()}
        return (group.size, kept) if kept else None

    def put(saved: tuple[int, dict[str, Any]]) -> list[str]:
        ranks, kept = saved
        if ranks != group.size:
            lost = f"trained weights such as {next(iter(kept))} are kept in shards for {ranks} ranks"
            group.say(f"warning: {lost}, and are not restored; go back to that number")
            return [lost]
        for name, shard in find().items():
            shard.copy_(kept.get(name, shard))
        return []

    return Part("the shards that the trainer does not save", take, put)
