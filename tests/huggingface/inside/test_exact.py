"""Wherever a train() is stopped or killed, the script ends with all that it would have had."""

import contextlib
import itertools
import os
import shutil

import pytest
import safetensors.torch
import torch
from transformers import TrainerCallback

from bridge_client import Interrupted
from tests.huggingface.inside.trains import (
    Killed,
    alone,
    crash,
    finish,
    interrupt,
    kill,
    named,
    train,
    undisturbed,
    untrained,
    verdicts,
)
from tests.rig.selection import full_except
from tests.workloads.trainers import BEST, SET_UPS, WORSENS, At, Hardens, rows, tiny


def reference(name):
    with alone():
        return finish(tiny("undisturbed", counter := At(), **SET_UPS[name])), counter.count()


def sweep(agent, name, act, ending):
    """A stage for each step, and for each batch of an evaluation."""
    expected, ticks = reference(name)
    cut = 0
    for n in range(1, ticks + 1):
        with named(n):
            try:
                assert finish(tiny(n, At(n, *act), **SET_UPS[name])) == expected, f"disturbed at {n}"
            except ending:
                cut += 1
        agent.next_attempt(99)
        with named(n):
            assert finish(tiny(n, **SET_UPS[name])) == expected, f"disturbed at {n}"
    return cut, ticks


# Each is part of another set-up, or is swept below.
SIMPLER = {"plain", "saves each epoch", "only the model", "one step an epoch", "stream", "workers"}


@pytest.mark.parametrize("name", full_except(SET_UPS, *SET_UPS.keys() - SIMPLER))
def test_a_stop_at_each_step_and_in_each_evaluation(agent, capsys, name):
    cut, ticks = sweep(agent, name, (), Interrupted)
    said = verdicts(capsys)
    assert cut >= ticks - 2 and len(said) >= cut - 2 and set(said) == {"exactly"}, said


@pytest.mark.parametrize(
    "name", ["best model", "saves each epoch", "saves at an epoch's last step", "one step an epoch"]
)
def test_a_kill_resumes_from_the_trainers_own_checkpoint(agent, capsys, name):
    sweep(agent, name, (kill,), Killed)
    lines = [line for line in capsys.readouterr().err.splitlines() if "resumed at step" in line]
    assert lines and all("/checkpoint-" in line for line in lines)


@pytest.mark.parametrize("name", ["only the model", "stream"])
def test_a_periodic_save_at_every_step_changes_nothing_and_each_resumes(agent, always_due, capsys, name):
    cut, ticks = sweep(agent, name, (kill,), Killed)
    assert cut == ticks and len(verdicts(capsys)) >= ticks - 2


@pytest.mark.parametrize("name", ["random collator", "early stopping", "stream with accumulation"])
def test_an_attempt_for_each_step(agent, name):
    expected, ticks = reference(name)
    # Some are stopped again in the evaluation that they have come back to.
    for n in itertools.islice(itertools.cycle((1, 2)), 2 * ticks):
        with contextlib.suppress(Interrupted):
            assert finish(tiny("output", At(n), **SET_UPS[name])) == expected and agent.attempt > 3
            return
        agent.next_attempt()
    pytest.fail("it never finished")


class KilledAtTheEnd(TrainerCallback):
    def on_train_end(self, *_, **__):
        kill()


@pytest.mark.parametrize("name", ["best model", "early stopping", "saves each epoch", "saves at an epoch's last step"])
def test_a_kill_after_the_last_step_costs_no_step(agent, name):
    crash(agent, tiny("output", KilledAtTheEnd(), **SET_UPS[name]))
    steps = TrainerCallback()
    steps.on_step_begin = lambda *_, **__: pytest.fail("it trains again")
    assert finish(tiny("output", steps, **SET_UPS[name])) == reference(name)[0]


def test_our_checkpoint_holds_what_a_script_can_load(agent):
    interrupt(agent, trainer := tiny("output", At(2)))
    [saved] = agent.records("checkpoint")
    tensors = safetensors.torch.load_file(f"{saved['path']}/checkpoint-2/model.safetensors")
    assert all(tensors[name].equal(tensor) for name, tensor in trainer.model.state_dict().items())


def test_a_warning_before_the_first_step_saves_nothing(agent):
    agent.warn()
    interrupt(agent, tiny("output", untrained()))
    assert not agent.records("checkpoint")
    assert finish(tiny("output")) == undisturbed(tiny)


@pytest.mark.parametrize("harm", ["cleared", "overwritten"])
def test_the_best_model_outlives_its_folder(agent, capsys, harm):
    options = {**BEST, **WORSENS}
    expected = undisturbed(tiny, **options)
    interrupt(agent, tiny("output", At(5), **options))
    if harm == "cleared":
        shutil.rmtree("output")
    else:
        with alone():
            train(tiny("output", **options, learning_rate=0.03))
    assert finish(tiny("output", **options)) == expected and expected["best"][1] == "checkpoint-2"
    assert "its weights are put back as output/checkpoint-2" in capsys.readouterr().err


def test_a_script_that_has_cleared_the_only_checkpoints_starts_again(agent, capsys):
    crash(agent, tiny("output", At(5, kill), **BEST))
    shutil.rmtree("output")
    assert finish(tiny("output", **BEST)) == undisturbed(tiny, **BEST)
    assert "no checkpoint left, so it trains afresh" in capsys.readouterr().err


class Scaled(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {**rows(6)[index], "inputs": self.scale(rows(6)[index]["inputs"])}


class GivesATransform(TrainerCallback):
    def on_train_begin(self, args, state, control, train_dataloader, **_):
        train_dataloader.dataset.scale = lambda row: row * state.num_train_epochs


@pytest.mark.parametrize("workers", [0, 2])
def test_a_collators_count_and_a_transform_from_a_hook(agent, capsys, workers):
    def make(output, at=0):
        options = {"dataloader_num_workers": workers, "dataloader_persistent_workers": bool(workers)}
        return tiny(output, At(at), GivesATransform(), data=Scaled(), collator=Hardens(), **options)

    interrupt(agent, make("output", 4))
    assert finish(make("output")) == undisturbed(make) and verdicts(capsys) == ["exactly"]


def counting(samples):
    """In a place that nothing can reach."""
    os.environ["CALLS"] = str(calls := int(os.environ.get("CALLS", 0)) + 1)
    batch = torch.utils.data.default_collate(samples)
    return {**batch, "inputs": batch["inputs"] + calls}


def test_where_the_first_batch_differs_the_skipped_ones_are_loaded(agent, capsys):
    options = {"collator": counting, "data": rows(12), "dataloader_num_workers": 1}
    interrupt(agent, tiny("output", At(10), **options))
    assert finish(tiny("output", **options)) == undisturbed(tiny, **options)
    said = capsys.readouterr().err
    assert "are loaded and dropped" in said and ", exactly\n" in said


@pytest.mark.parametrize(
    ("before", "after", "note"),
    [
        ({}, {"per_device_train_batch_size": 3}, "the batch size or the number of ranks has changed"),
        ({"ignore_data_skip": True}, {}, "ignore_data_skip begins the epoch again"),
        ({}, {"data": rows(6, seed=1)}, "the data has changed"),
        ({}, {"max_steps": 8}, "the schedule of the earlier limits"),
    ],
    ids=["batch size", "no skip", "data", "limit"],
)
def test_what_is_not_exact_is_named(agent, capsys, before, after, note):
    interrupt(agent, tiny("output", At(2), **before))
    seen = finish(tiny("output", counter := At(), **before, **after))
    assert note in verdicts(capsys)[0] and counter.count() == seen["result"][0] - 2
