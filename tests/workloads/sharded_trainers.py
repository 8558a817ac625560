"""One of the ranks that take a sharded model through several stories, under Hugging Face's Trainer."""

import contextlib
import gc
import os
import resource
import signal
import types
from unittest import mock

import stories
import torch
import transformers
from accelerate import DistributedType, PartialState
from stories import RANK, RANKS, Killed
from torch.distributed.fsdp import _optim_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle

from bridge_client import automatic
from bridge_client._session.connection import Connection
from bridge_client.huggingface import files

TOKENS = torch.randint(32, (10 * RANKS, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]


def allow_the_cpu():
    """accelerate shards only among GPUs. And FSDP1 takes moving a tensor to the CPU for making a copy."""
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
    FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
    unflatten = _optim_utils._unflatten_orig_param_states
    _optim_utils._unflatten_orig_param_states = lambda *arguments: unflatten(*arguments[:-1], cpu_offload=False)
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def sharding(name):
    """For the arguments."""
    if name.startswith("fsdp"):
        saved = "FULL_STATE_DICT" if name.endswith("-whole") else "SHARDED_STATE_DICT"
        config = {"version": int(name[4]), "state_dict_type": saved, "sync_module_states": False}
        return {"fsdp": "full_shard auto_wrap", "fsdp_config": config}
    # A step has several buckets, whose bounds decide the order in which the ranks' gradients are summed.
    zero = {"stage": int(name[4]), "reduce_bucket_size": 2000}
    if zero["stage"] == 3:
        zero.update(stage3_param_persistence_threshold=20, stage3_prefetch_bucket_size=1000)
    filled_in = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return {"deepspeed": {"zero_optimization": zero, "bf16": {"enabled": "auto"}, **dict.fromkeys(filled_in, "auto")}}


def gpt():
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def train(*callbacks, folder, model=gpt, **options):
    """What the script has at its end."""
    usual = {"num_train_epochs": 2, "save_strategy": "no", "learning_rate": 0.01}
    options = {**usual, **sharding(stories.strategy), **options}
    quiet = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    # The arguments leave their choice of a strategy in the environment.
    with mock.patch.dict(os.environ):
        arguments = transformers.TrainingArguments(
            folder / "out", per_device_train_batch_size=2, logging_steps=1, **quiet, **options
        )
        transformers.set_seed(0)
        trainer = transformers.Trainer(
            model(), arguments, train_dataset=ROWS, eval_dataset=ROWS[: 2 * RANKS], callbacks=list(callbacks)
        )
        trainer.remove_callback(transformers.PrinterCallback)
        gc.freeze()
        trainer.train()
        losses = [row.get("loss", row.get("eval_loss")) for row in trainer.state.log_history]
        logits = trainer.predict(ROWS[: 2 * RANKS]).predictions
    return {"losses": losses, "weights": stories.held(trainer.model), "logits": hash(str(logits.tolist()))}


class Night(transformers.TrainerCallback):
    """Lasts over a story's attempts. Warns once during each step of `stops`, or of all; and counts the steps."""

    def __init__(self, stops=None, kill_at=None):
        # A resume leaves a library's object alone.
        self.stops, self.witness = stops, types.SimpleNamespace(kill_at=kill_at, warned=set(), steps=[])

    def on_step_begin(self, args, state, control, **_):
        step, witness = state.global_step + 1, self.witness
        if step == witness.kill_at:
            witness.kill_at = None
            raise Killed
        witness.steps.append(step)
        if step not in witness.warned and (self.stops is None or step in self.stops):
            witness.warned.add(step)
            signal.raise_signal(signal.SIGUSR1)


class Run(stories.Run):
    def train(self, *callbacks):
        # As the client bundle does when transformers is imported under an agent.
        automatic.hugging_face()
        return train(*callbacks, folder=self.folder, **self.options)


def outcome(run, night, *more):
    """Once it has finished, the job comes back once more, and gets the finished fit."""
    while not run.attempt(night, *(kind() for kind in more)):
        pass
    resumed, attempts, steps = run.result, run.attempts, night.witness.steps
    run.requeue()
    assert run.attempt(night, *(kind() for kind in more))
    whole = train(*(kind() for kind in more), folder=run.folder / "alone", **run.options)
    same = {"losses": resumed["losses"] == whole["losses"], "end": resumed == whole, "back": run.result == whole}
    return {**same, "again": len(steps) - len({*steps}), "attempts": attempts, "said": run.said}


def stops():
    """In an epoch, and at its end."""
    return outcome(Run(), Night({2, 5}))


def every_step():
    """An epoch's last step has fewer batches."""
    return outcome(Run(gradient_accumulation_steps=2, eval_strategy="epoch"), Night())


def crash():
    """After a periodic save at each step."""
    with mock.patch.object(Connection, "reached_save", return_value=True):
        return outcome(Run(max_steps=5), Night((), kill_at=4))


class MakesTheFolder(transformers.TrainerCallback):
    """Saving FSDP's shards, the trainer looks for its best checkpoint's folder while another rank may be making it."""

    def on_evaluate(self, args, state, control, **_):
        os.makedirs(f"{args.output_dir}/checkpoint-{state.global_step}", exist_ok=True)


def own_checkpoint():
    options = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
    return outcome(Run(load_best_model_at_end=True, **options), Night((), kill_at=7), MakesTheFolder)


def bf16():
    with mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True):
        return outcome(Run(bf16=True), Night({3}))


def with_buffers():
    model = gpt()
    model.transformer.h[0].ln_2 = torch.nn.BatchNorm1d(8)
    return model


def buffers():
    """Each rank has statistics of its own."""
    return outcome(Run(model=with_buffers), Night({3}))


def with_lora():
    import peft

    model = peft.get_peft_model(gpt(), peft.LoraConfig(task_type="CAUSAL_LM", r=3, fan_in_fan_out=True))
    model.transformer.ln_f.requires_grad_()
    return model


def lora():
    """And a norm that is trained beside it. The second stop follows an evaluation."""
    return outcome(Run(model=with_lora, eval_strategy="epoch"), Night({3, 5}))


def with_an_unused_layer():
    model = gpt()
    model.transformer.pooler = torch.nn.Linear(16, 16)
    return model


def unused_layer():
    """The optimizer has no state for it."""
    return outcome(Run(model=with_an_unused_layer), Night({3}))


class Shrinks(transformers.TrainerCallback):
    @torch.no_grad()
    def on_epoch_begin(self, args, state, control, model, **_):
        for one in model.parameters():
            getattr(one, "ds_tensor", one).mul_(0.9)


def hook():
    """The trainer runs it again on a resume."""
    return outcome(Run(), Night({3}), Shrinks)


def edited_rate():
    run = Run("--on-change=resume")
    run.attempt(night := Night({3}))
    run.options["learning_rate"] = 0.02
    return outcome(run, night)


def full_disk():
    """At the first periodic save rank 0 can write no file, and at the second rank 1."""
    limits, write = resource.getrlimit(resource.RLIMIT_FSIZE), files.write

    def without_room(trainer, *arguments):
        if trainer.state.global_step == RANK + 1 < 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            return write(trainer, *arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with mock.patch.object(files, "write", without_room):
        return crash()


def lost_state():
    """A load that leaves something out, on one rank, must not pass for exact. Nor may our state hold the weights."""
    load = transformers.Trainer._load_optimizer_and_scheduler

    def forgets(trainer, checkpoint):
        load(trainer, checkpoint)
        for shard, state in trainer.optimizer.state.items() if checkpoint and RANK == 1 else ():
            shard.data.mul_(0.5)
            state["exp_avg"].zero_()

    with mock.patch.object(transformers.Trainer, "_load_optimizer_and_scheduler", forgets):
        return outcome(Run(), Night({3}))


allow_the_cpu()
stories.play(globals())
