"""One small training script, written for each adapter. All take the same options, and give the same kind of result."""

import itertools
import os
import traceback
import types
from dataclasses import dataclass, field

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from bridge_client import Interrupted, Resumable
from bridge_client.distributed import DistributedBridge

ROWS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))


def nothing(*_):
    pass


@dataclass
class Script:
    """`before` and `after` are by step, and get the network and a function that ends training."""

    steps: int = 8
    before: dict = field(default_factory=dict)
    after: dict = field(default_factory=dict)
    # Called within each save.
    saving: object = nothing
    # Whether the network keeps state outside its `state_dict`.
    is_untidy: bool = False
    width: int = 8
    # For DistributedDataParallel, and how many batches make a step.
    ddp: dict = field(default_factory=dict)
    accumulates: int = 1
    trained: list = field(default_factory=list)

    def network(self):
        torch.manual_seed(0)
        return Network(self.is_untidy, self.width)

    def result(self, network):
        return [one.tolist() for one in network.parameters()], network.calls, torch.rand(()).item()


class Network(torch.nn.Module):
    def __init__(self, is_untidy, width):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Dropout(0.2), torch.nn.Linear(width, 1))
        self.is_untidy, self.calls, self.noise = is_untidy, 0, torch.Generator().manual_seed(1)
        self.bank = {"size": 2000, "rows": torch.zeros(2000)}
        self.layers[0].requires_grad_(not is_untidy)

    def forward(self, rows):
        loss = self.layers(rows).pow(2).mean()
        if not self.is_untidy:
            return loss
        self.calls += 1
        self.bank["rows"][self.calls] += 1
        if self.calls == 2:
            self.layers[0].requires_grad_(True)
        return loss * (self.calls + self.bank["rows"].sum() + torch.rand((), generator=self.noise))


def own_loop(script):
    network = script.network()
    optimizer = torch.optim.Adam(network.parameters(), 0.01)

    def write(path):
        script.saving()
        torch.save([network.state_dict(), optimizer.state_dict()], path)

    with DistributedBridge() as bridge:
        if checkpoint := bridge.resume_checkpoint():
            for part, state in zip((network, optimizer), torch.load(checkpoint.path)):
                part.load_state_dict(state)
        bridge.keep_random_state()
        for step in range(checkpoint.step if checkpoint else 0, script.steps):
            script.before.get(step, nothing)(network, None)
            script.trained.append(step)
            optimizer.zero_grad()
            network(ROWS[torch.randperm(len(ROWS))[:2]]).backward()
            optimizer.step()
            if step + 1 == script.steps:
                break
            if bridge.stop_requested():
                bridge.request_requeue(bridge.save_checkpoint(write, step + 1))
                raise Interrupted
            if bridge.save_requested():
                bridge.save_checkpoint(write, step + 1)
    return script.result(network)


def resumable(script):
    network, ended = script.network(), []
    # Not the script, whose list of the trained steps would be restored like any of the loop's variables.
    saving, hook = script.saving, lambda when, step: vars(script)[when].get(step, nothing)(network, end)

    def end():
        ended.append(True)

    def train(steps, accumulates, ddp):
        wrapped = DistributedDataParallel(network, **ddp) if torch.distributed.is_initialized() else network
        optimizer, step = torch.optim.Adam(network.parameters(), 0.01), 0
        sampler = DistributedSampler(ROWS) if wrapped is not network else None
        loader = DataLoader(ROWS, 2, shuffle=sampler is None, sampler=sampler)
        with Resumable(network=wrapped, optimizer=optimizer, saves=Saves()) as run:
            for step in run.steps(steps):
                hook("before", step)
                trains(step)
                optimizer.zero_grad()
                for rows in itertools.islice(loader, accumulates):
                    wrapped(rows).backward()
                optimizer.step()
                hook("after", step)
                if has_ended():
                    break

    class Saves:
        def state_dict(self):
            if any(frame.name == "_guarded" for frame in traceback.extract_stack()):
                saving()
            return {}

        def load_state_dict(self, state):
            pass

    trains, has_ended = script.trained.append, ended.__len__
    train(script.steps, script.accumulates, script.ddp)
    return script.result(network)


def lightning(script):
    from tests.workloads.models import QUIET, pl

    def end():
        trainer.should_stop = True

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = script.network()

        def training_step(self, batch, batch_idx):
            script.before.get(self.global_step, nothing)(self.network, end)
            script.trained.append(self.global_step)
            return self.network(batch)

        def on_train_batch_end(self, *_):
            script.after.get(self.global_step - 1, nothing)(self.network, end)

        def on_save_checkpoint(self, checkpoint):
            script.saving()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    options = {"logger": False, "enable_checkpointing": False, "devices": ranks, **QUIET}
    strategy = pl.strategies.DDPStrategy(**script.ddp) if ranks > 1 else "auto"
    trainer = pl.Trainer(
        max_steps=script.steps, strategy=strategy, accumulate_grad_batches=script.accumulates, **options
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(ROWS, 2, shuffle=True))
    return script.result(module.network)


def hugging_face(script, explicit=False):
    import transformers

    from bridge_client import automatic
    from bridge_client.huggingface import RequeueCallback
    from tests.workloads.trainers import QUIET

    def end():
        trainer.control.should_training_stop = True

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = script.network()

        def forward(self, inputs):
            return {"loss": self.network(inputs)}

        def state_dict(self, *arguments, **keywords):
            script.saving()
            return super().state_dict(*arguments, **keywords)

    class Acts(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **more):
            script.before.get(state.global_step, nothing)(model.network, end)
            script.trained.append(state.global_step)

        def on_step_end(self, args, state, control, model, **more):
            script.after.get(state.global_step - 1, nothing)(model.network, end)

    automatic.hugging_face()
    options = {"per_device_train_batch_size": 2, "lr_scheduler_type": "constant", "save_strategy": "no", **QUIET}
    options.update(gradient_accumulation_steps=script.accumulates, ddp_find_unused_parameters=False)
    arguments = transformers.TrainingArguments("output", max_steps=script.steps, learning_rate=0.01, **options)
    model, callbacks = Model(), [RequeueCallback(), Acts()] if explicit else [Acts()]
    trainer = transformers.Trainer(model, arguments, None, [{"inputs": row} for row in ROWS], callbacks=callbacks)
    trainer.optimizer = torch.optim.Adam(model.parameters(), 0.01)
    vars(trainer.accelerator.ddp_handler).update(script.ddp)
    if explicit:
        # No fit follows a trainer that Ray Tune runs.
        trainer.hp_search_backend = types.SimpleNamespace(value="ray")
    try:
        trainer.train(callbacks[0].resume_checkpoint() if explicit else None)
    except BaseException as error:
        if explicit:
            # No hook tells it of an exception, and this process does not end with one.
            callbacks[0]._session.abort(error)
        raise
    return script.result(model.network)


def hugging_face_hooks(script):
    return hugging_face(script, explicit=True)


# A process has transformers on its path only where tests/huggingface has started it.
FITS = [hugging_face] if "TEST_TRANSFORMERS" in os.environ else [lightning, resumable]
ADAPTERS = [*FITS, hugging_face_hooks if "TEST_TRANSFORMERS" in os.environ else own_loop]
