"""Which train() is which, and what a finished one gives."""

import optuna
import pytest
from datasets import Dataset
from transformers import Trainer, TrainerCallback, TrainingArguments

from bridge_client import BridgeError, Interrupted
from tests.huggingface.inside.trains import alone, finish, interrupt, train, undisturbed, untrained, verdicts
from tests.workloads.trainers import BEST, QUIET, SET_UPS, SMALL, WORSENS, At, Regressor, rows, tiny, weights

CONSTANT = {"lr_scheduler_type": "constant"}


def folds(at, skip=()):
    """They differ in nothing but their rows of one table."""
    table = Dataset.from_list([{name: value.tolist() for name, value in row.items()} for row in rows(9)])
    parts = [table.select([row for row in range(9) if row % 3 != fold]).with_format("torch") for fold in range(3)]
    return [finish(tiny("output", at, data=part)) for fold, part in enumerate(parts) if fold not in skip]


@pytest.mark.parametrize("skip", [(), (0,)], ids=["all again", "the finished one skipped"])
def test_each_fold_gets_its_own(agent, skip):
    with alone():
        expected = folds(At())
    with pytest.raises(Interrupted):
        folds(At(8))
    agent.next_attempt()
    assert folds(counter := At(), skip) == expected[len(skip) :] and counter.count() == 10


def twice(at):
    trainer = tiny("output", at)
    first = finish(trainer)["weights"]
    trainer.train_dataset = rows(8, seed=1)
    return first, finish(trainer)


def test_a_second_train_of_one_trainer_has_the_first_ones_optimizer(agent):
    with alone():
        expected = twice(At())
    with pytest.raises(Interrupted):
        twice(At(9))
    agent.next_attempt()
    assert twice(counter := At()) == expected and counter.count() == 5


def search(at):
    arguments = TrainingArguments("output", **QUIET, **SMALL, max_steps=4, eval_strategy="steps", eval_steps=2)
    trainer = Trainer(None, arguments, None, rows(6), rows(2), model_init=lambda: Regressor(), callbacks=[at])
    storage = optuna.storages.InMemoryStorage()
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.001, 0.1)},
        n_trials=3,
        backend="optuna",
        sampler=optuna.samplers.RandomSampler(0),
        storage=storage,
        study_name="search",
    )
    trials = optuna.load_study(study_name="search", storage=storage).trials
    return best, [(trial.value, trial.intermediate_values) for trial in trials]


def test_a_hyperparameter_search_goes_on_in_the_trial_that_was_stopped(agent):
    with alone():
        expected = search(At())
    with pytest.raises(Interrupted):
        search(At(10))
    agent.next_attempt()
    assert search(counter := At()) == expected and counter.count() == 8


def test_an_edited_rate_trains_afresh_and_undoing_it_resumes(agent, capsys):
    interrupt(agent, tiny("output", At(2)))
    assert finish(tiny("output", learning_rate=0.01)) == undisturbed(tiny, learning_rate=0.01)
    assert "learning_rate was 0.02 and is now 0.01. It trains afresh" in capsys.readouterr().err
    agent.next_attempt(99)
    assert finish(tiny("output", counter := At())) == undisturbed(tiny) and counter.count() == 4


def test_settings_that_do_not_change_what_is_trained_are_no_marks(agent, capsys):
    interrupt(agent, tiny("output", At(2), run_name="monday"))
    trainer = tiny("elsewhere", run_name="tuesday", logging_steps=1, per_device_eval_batch_size=4)
    assert finish(trainer)["weights"] == undisturbed(tiny)["weights"] and verdicts(capsys) == ["exactly"]
    assert [entry["step"] for entry in trainer.state.log_history if "loss" in entry] == [2, 3, 4, 5, 6]


def test_on_change_resume_goes_on_with_the_new_rate(agent, start_agent, tmp_path, capsys):
    agent = start_agent("--on-change=resume", folder=tmp_path / "other").join()
    interrupt(agent, tiny("output", At(2), **CONSTANT))
    log = finish(tiny("output", learning_rate=0.01, **CONSTANT))["log"]
    assert [entry["learning_rate"] for entry in log if "learning_rate" in entry] == [0.02, 0.01, 0.01]
    assert "learning_rate was 0.02 and is now 0.01" in verdicts(capsys)[0]


def test_on_change_fail_raises_before_a_step(agent, start_agent, tmp_path):
    agent = start_agent("--on-change=fail", folder=tmp_path / "other").join()
    interrupt(agent, tiny("output", At(2)))
    with pytest.raises(BridgeError, match=r"weight_decay was not set and is now 0\.1"):
        train(tiny("output", untrained(), weight_decay=0.1))


@pytest.mark.parametrize("name", ["plain", "best model", "early stopping"])
def test_a_finished_train_gives_what_it_gave_and_trains_no_more(agent, name):
    first = tiny("output", **SET_UPS[name])
    result, expected = train(first), undisturbed(tiny, **SET_UPS[name])
    agent.next_attempt(99)
    again = tiny("output", untrained(), **SET_UPS[name])
    assert train(again) == result and again.state == first.state and not again.is_in_train
    assert (weights(again.model), again.model.training) == (expected["weights"], first.model.training)


@pytest.mark.parametrize(
    ("options", "short", "long"),
    [
        ({}, {"max_steps": 4}, {"max_steps": 8}),
        ({}, {"num_train_epochs": 1}, {"num_train_epochs": 2}),
        ({**BEST, **WORSENS}, {"max_steps": 4}, {"max_steps": 8}),
    ],
    ids=["steps", "epochs", "after the best model was loaded"],
)
def test_a_raised_limit_trains_on(agent, start_agent, capsys, options, short, long):
    expected = undisturbed(tiny, **CONSTANT, **options, **long)
    steps = train(tiny("output", **CONSTANT, **options, **short)).global_step
    agent.submitted_again(start_agent)
    seen = finish(tiny("output", **CONSTANT, **options, **long))
    assert (seen["weights"], seen["log"]) == (expected["weights"], expected["log"])
    assert f"the run had finished at step {steps}, but the script has more to train" in capsys.readouterr().err


class Quits(TrainerCallback):
    def on_step_end(self, args, state, control, **more):
        control.should_training_stop |= state.global_step == 2


def test_a_train_that_a_callback_has_ended_goes_on_only_in_a_new_submission(agent, start_agent):
    assert train(tiny("output", Quits())).global_step == 2
    agent.next_attempt(99)
    assert train(tiny("output", Quits(), untrained())).global_step == 2
    agent.submitted_again(start_agent)
    assert finish(tiny("output", Quits()))["weights"] == undisturbed(tiny)["weights"]


def test_early_stopping_is_not_undone_by_a_raised_limit(agent, start_agent):
    result = train(tiny("output", **SET_UPS["early stopping"]))
    agent.submitted_again(start_agent)
    assert train(tiny("output", untrained(), **{**SET_UPS["early stopping"], "num_train_epochs": 20})) == result
