"""Scripts that finish alone, and whose checkpoints they could not load themselves."""

import threading

import pytest
import torch
from torch.ao import quantization

from bridge_client import BridgeError, Interrupted
from tests.lightning.fits import Killed, alone, kill, trainer
from tests.workloads.models import At, Model, loader, pl

pytestmark = pytest.mark.filterwarnings("ignore")


def quantise(trainer, module):
    module.net.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(module.net, inplace=True)


class Counts(torch.nn.Linear):
    calls = 0

    def forward(self, rows):
        self.calls += 1
        return super().forward(rows) * (1 + 1 / self.calls)


def grow(trainer, module):
    module.net.append(layer := Counts(1, 1))
    trainer.optimizers[0].add_param_group({"params": layer.parameters(), "lr": 0.01})


def swap_the_head(trainer, module):
    """The optimizer keeps the old one, so the new one stays as it is."""
    module.net[2] = torch.nn.Linear(8, 1)


def swap_the_dropout(trainer, module):
    module.net[1] = torch.nn.Tanh()


def fill_a_bank(trainer, module):
    module.register_buffer("bank", torch.cat([getattr(module, "bank", torch.ones(0)), torch.rand(2)]))


def change_the_optimizer(trainer, module):
    trainer.optimizers = [optimizer := torch.optim.SGD(module.parameters(), 0.01, momentum=0.9)]
    trainer.lr_scheduler_configs[0].scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)


def change_the_scheduler(trainer, module):
    trainer.lr_scheduler_configs[0].scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(trainer.optimizers[0], 9)


def hook(name, act, when=lambda trainer: True):
    def run(self, trainer, module, *_):
        if when(trainer):
            act(trainer, module)

    return lambda: {"callbacks": [type("Hook", (pl.Callback,), {name: run})()]}


def in_epoch_1(act):
    return hook("on_train_epoch_start", act, lambda trainer: trainer.current_epoch == 1)


def saving(change):
    return lambda: {"model": type("Slim", (Model,), {"on_save_checkpoint": lambda _, saved: change(saved)})()}


def drop(saved):
    del saved["state_dict"]["net.0.weight"], saved["optimizer_states"]


def rename(saved):
    saved["state_dict"] = {name.removeprefix("net."): one.half() for name, one in saved["state_dict"].items()}


class HasABackbone(Model):
    @property
    def backbone(self):
        return self.net[0]

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[2].parameters(), lr=0.05)


def pruning(name="l1_unstructured", **options):
    def make():
        model = Model()
        places = [(model.net[at], "weight") for at in (0, 2)]
        return {"model": model, "callbacks": [pl.callbacks.ModelPruning(name, places, amount=0.2, **options)]}

    return make


SCRIPTS = {
    "observers as the fit starts": hook("on_fit_start", quantise),
    "observers as training starts": hook("on_train_start", quantise),
    "observers in a later epoch": in_epoch_1(quantise),
    "a layer for each epoch": hook("on_train_epoch_start", grow),
    "a layer in mid-epoch": hook("on_train_batch_end", grow, lambda trainer: trainer.global_step == 2),
    "another optimizer": in_epoch_1(change_the_optimizer),
    "another scheduler": in_epoch_1(change_the_scheduler),
    "a parametrization": in_epoch_1(lambda _, module: torch.nn.utils.parametrizations.spectral_norm(module.net[0])),
    "a new head": in_epoch_1(swap_the_head),
    "another activation": in_epoch_1(swap_the_dropout),
    "a buffer that grows": hook("on_train_batch_end", fill_a_bank),
    "a save that drops": saving(drop),
    "a save that renames and rounds": saving(rename),
    "finetuning": lambda: {"model": HasABackbone(), "callbacks": [pl.callbacks.BackboneFinetuning(1)]},
    "pruning": pruning(use_lottery_ticket_hypothesis=False),
    "pruning with lottery tickets": pruning(),
    "pruning at random, and not for good": pruning("random_unstructured", make_pruning_permanent=False),
}


def script(make, *more, **options):
    pl.seed_everything(0)
    made = make()
    model = made.get("model") or Model()
    trainer(*made.get("callbacks", []), *more, max_epochs=3, **options).fit(model, loader(6))
    return {name: one.tolist() for name, one in model.state_dict().items()}, repr(model)


@pytest.mark.parametrize("name", SCRIPTS)
def test_stopped_at_every_other_step_it_ends_as_it_does_alone(agent, capsys, name):
    with alone():
        expected = script(SCRIPTS[name])
    for _ in range(4):
        with pytest.raises(Interrupted):
            script(SCRIPTS[name], At(2))
        agent.next_attempt()
    assert script(SCRIPTS[name], At(0)) == expected
    agent.next_attempt(99)
    assert script(SCRIPTS[name], At(1, kill)) == expected
    said = capsys.readouterr().err
    assert said.count(", exactly\n") == 4 and "warning:" not in said, said


@pytest.mark.parametrize(("name", "step"), [("a layer for each epoch", 6), ("a save that drops", None)])
def test_the_scripts_own_checkpoint_is_resumed_from_unless_it_lacks_something(agent, name, step):
    with alone():
        expected = script(SCRIPTS[name])
    with pytest.raises(Killed):
        script(SCRIPTS[name], At(8, kill), enable_checkpointing=True)
    assert [None, *(one["step"] for one in agent.records("checkpoint"))][-1] == step
    agent.next_attempt(99)
    assert script(SCRIPTS[name], At(0), enable_checkpointing=True) == expected


def add_a_lock(trainer, module):
    module.net.append(layer := torch.nn.Linear(1, 1))
    layer.lock = threading.Lock()


def train_a_stranger(trainer, module):
    trainer.optimizers[0].add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})


@pytest.mark.parametrize(
    ("act", "problem"),
    [
        (add_a_lock, "training has changed the layers of the model's net, and they cannot be copied"),
        (train_a_stranger, "training has given the optimizer a parameter that is not in the model"),
    ],
)
def test_what_cannot_be_made_again_is_told_at_the_first_save_and_never_trained_on(agent, capsys, act, problem):
    make = hook("on_train_batch_end", act, lambda trainer: trainer.global_step == 1)
    with pytest.raises(Interrupted):
        script(make, At(2))
    assert f"warning: {problem}" in capsys.readouterr().err
    agent.next_attempt()
    with pytest.raises(BridgeError, match=f"cannot be resumed from: {problem}"):
        script(make, At(0))
