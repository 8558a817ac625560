"""State that scripts keep where the trainer's own save does not look."""

import copy
import os
import random
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.utils.prune
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, set_seed
from transformers.trainer_utils import HPSearchBackend

from bridge_client import BridgeError
from bridge_client.huggingface import RequeueCallback
from tests.huggingface.inside.trains import alone, crash, finish, interrupt, kill, train, untrained, verdicts
from tests.workloads.trainers import At, tiny


def scaled(name, make, factor):
    """A subclass whose loss depends on an attribute of its own."""

    class Scaled(Trainer):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(model, inputs, **options) * factor(self)

    def build(output, at):
        setattr(trainer := tiny(output, at, kind=Scaled), name, make())
        return trainer

    return build


def counts(name):
    def factor(owner):
        setattr(owner, name, getattr(owner, name) + 1)
        return 1.5 ** getattr(owner, name)

    return factor


class Annealing:
    calls = 0


class Averages(TrainerCallback):
    """Training ends with the average, which is a model or a dict of tensors."""

    def __init__(self, model, kind):
        self.average = kind(model)

    def pairs(self, model):
        average = self.average
        return zip(average.values() if isinstance(average, dict) else average.parameters(), model.parameters())

    def on_step_end(self, args, state, control, model, **more):
        for mine, theirs in self.pairs(model):
            mine.data.lerp_(theirs.data, 0.3)

    def on_train_end(self, args, state, control, model, **more):
        for mine, theirs in self.pairs(model):
            theirs.data.copy_(mine.data)


def averaged(kind):
    def build(output, at):
        (trainer := tiny(output, at)).add_callback(Averages(trainer.model, kind))
        return trainer

    return build


def hooked(hook, act):
    def build(output, at):
        setattr(callback := TrainerCallback(), hook, lambda args, state, control, **more: act(state, **more))
        return tiny(output, at, callback, lr_scheduler_type="constant")

    return build


def freeze(state, model, **_):
    if state.global_step == 1:
        model.net[0].requires_grad_(False)


def clear(state, model, **_):
    model.net[2].bias.data.zero_()


def halve(state, optimizer, **_):
    optimizer.param_groups[0]["weight_decay"] = optimizer.param_groups[0]["weight_decay"] / 2 + 0.1


def with_a_counting_layer(output, at):
    (trainer := tiny(output, at)).model.net.calls = 0
    trainer.model.net.register_forward_hook(lambda layer, _, result: result * counts("calls")(layer))
    return trainer


class Decay:
    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 / self.steps

    def get_last_lr(self):
        return [self.optimizer.param_groups[0]["lr"]]


def with_a_bare_scheduler(output, at):
    trainer = tiny(output, at)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.01)
    trainer.lr_scheduler = Decay(trainer.optimizer)
    return trainer


class SavesItsHead(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        os.makedirs(output_dir, exist_ok=True)
        torch.save(self.model.net[2].state_dict(), f"{output_dir}/head.pt")


class SavesNoOptimizer(Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        pass


def with_an_adapter(trains, settings="LoraConfig", **options):
    def build(output, at):
        import peft

        set_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, n_positions=8))
        model = peft.get_peft_model(model, getattr(peft, settings)(task_type="CAUSAL_LM", **options))
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trains(name))
        return tiny(output, at, model=model, data=[{"input_ids": [n, 7], "labels": [n, 7]} for n in range(6)])

    return build


def grow(state, model, optimizer, lr_scheduler, **_):
    if state.global_step in (1, 3):
        model.net.append(layer := torch.nn.Linear(1, 1))
        optimizer.add_param_group({"params": layer.parameters(), "lr": 0.01})
        lr_scheduler.base_lrs.append(0.01)
        lr_scheduler.lr_lambdas.append(lr_scheduler.lr_lambdas[0])


def prune(state, model, **_):
    torch.nn.utils.prune.l1_unstructured(model.net[0], "weight", 0.2)


def with_adalora(output, at):
    def allot(args, state, control, model, **_):
        model.base_model.update_and_allocate(state.global_step)

    ranks = {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 1, "deltaT": 1, "total_step": 6}
    trainer = with_an_adapter(lambda name: "lora_" in name, "AdaLoraConfig", fan_in_fan_out=True, **ranks)(output, at)
    callback = TrainerCallback()
    callback.on_pre_optimizer_step = allot
    trainer.add_callback(callback)
    return trainer


SCRIPTS = {
    "layers and groups added on the way": hooked("on_step_begin", grow),
    "layers and groups added as an epoch begins": hooked("on_epoch_begin", grow),
    "pruning in each epoch": hooked("on_epoch_end", prune),
    "AdaLoRA": with_adalora,
    "a count named step": scaled("step", int, counts("step")),
    "a count named t": scaled("t", int, counts("t")),
    "a generator": scaled("draws", lambda: random.Random(1), lambda trainer: trainer.draws.random()),
    "a helper's count": scaled("annealing", Annealing, lambda trainer: counts("calls")(trainer.annealing)),
    "a layer's count": with_a_counting_layer,
    "an averaged model": averaged(copy.deepcopy),
    "averaged tensors": averaged(lambda model: copy.deepcopy(model.state_dict())),
    "a layer frozen on the way": hooked("on_step_begin", freeze),
    "weights set at the start": hooked("on_train_begin", clear),
    "an optimizer changed each epoch": hooked("on_epoch_begin", halve),
    "a scheduler with no state_dict": with_a_bare_scheduler,
    "a save of only the head": lambda output, at: tiny(output, at, kind=SavesItsHead),
    "a save with no optimizer": lambda output, at: tiny(output, at, kind=SavesNoOptimizer),
    "norms beside an adapter": with_an_adapter(lambda name: "lora_" in name or "ln_" in name, fan_in_fan_out=True),
    "a prompt's encoder": with_an_adapter(
        lambda name: "prompt_encoder" in name, "PromptEncoderConfig", num_virtual_tokens=2, encoder_hidden_size=4
    ),
}


def seen(trainer):
    return finish(trainer), [one.tolist() for one in trainer.model.parameters()]


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_resumes_exactly_and_once_finished_gives_the_same(agent, capsys, name):
    with alone():
        expected = seen(SCRIPTS[name]("undisturbed", At()))
    interrupt(agent, SCRIPTS[name]("output", At(4)))
    assert seen(SCRIPTS[name]("output", At())) == expected and verdicts(capsys) == ["exactly"]
    agent.next_attempt(99)
    assert seen(SCRIPTS[name]("output", untrained())) == expected


def test_a_checkpoint_of_the_scripts_with_only_the_head_is_not_resumed_from(agent):
    options = {"kind": SavesItsHead, "save_strategy": "steps", "save_steps": 2}
    with alone():
        expected = finish(tiny("undisturbed", **options))
    crash(agent, tiny("output", At(4, kill), **options))
    assert finish(tiny("output", **options)) == expected


class Catcher:
    def __init__(self):
        self.number = 0
        signal.signal(signal.SIGUSR1, lambda number, _: setattr(self, "number", number))


class Ends(TrainerCallback):
    def __init__(self, catcher):
        self.catcher = catcher(self)

    def on_step_end(self, args, state, control, **more):
        control.should_training_stop |= bool(self.catcher.number)


@pytest.mark.parametrize(
    "catcher", [lambda _: Catcher(), lambda own: Catcher.__init__(own) or own], ids=["held", "own"]
)
def test_what_a_signal_handler_has_set_does_not_end_the_next_attempt(agent, catcher):
    try:
        interrupt(agent, tiny("output", Ends(catcher), At(2)))
        assert train(tiny("output", Ends(catcher))).global_step == 6
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)


class LoadsNothing(Trainer):
    def _load_from_checkpoint(self, *_):
        pass


def test_a_finished_train_never_returns_with_other_weights(agent):
    train(tiny("output", kind=LoadsNothing))
    agent.next_attempt(99)
    with pytest.raises(BridgeError, match="had finished, but the weights that were loaded"):
        train(tiny("output", kind=LoadsNothing))


class Writes(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.file = open("scores", "a", buffering=1)  # noqa: SIM115

    def on_evaluate(self, args, state, control, metrics, **more):
        with self.file:
            print(metrics["eval_loss"], file=self.file)


def test_after_a_finished_train_a_callback_still_has_its_file(agent):
    for steps in (6, 0):
        train(trainer := tiny("output", Writes(), counter := At()))
        assert counter.count() == steps
        trainer.evaluate()
        agent.next_attempt(99)
    first, second = Path("scores").read_text().split()
    assert first == second


class OnRay(Trainer):
    """No fit follows it, so the explicit callback works alone."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.hp_search_backend = HPSearchBackend.RAY


def test_the_explicit_callback_alone_passes_over_a_damaged_checkpoint(agent):
    def explicit(*more):
        trainer = tiny("output", callback := RequeueCallback(), *more, kind=OnRay, save_strategy="steps", save_steps=2)
        return trainer, {"resume_from_checkpoint": callback.resume_checkpoint()}

    interrupt(agent, explicit(At(3))[0])
    Path("output/checkpoint-3/model.safetensors").write_bytes(b"torn")
    trainer, resume = explicit(counter := At())
    assert train(trainer, **resume).global_step == 6 and counter.count() == 4
