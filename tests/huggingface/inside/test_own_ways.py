"""Scripts that do things their own way keep working, and so does the explicit callback."""

import gc
import os
import signal
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from bridge_client import BridgeError
from bridge_client._transport.link import Link
from bridge_client.huggingface import RequeueCallback, hooks
from tests.huggingface.inside.trains import alone, finish, interrupt, train, undisturbed, untrained, verdicts
from tests.workloads.trainers import BEST, EACH_EPOCH, SET_UPS, WORSENS, At, Regressor, tiny

SAVES = {"save_strategy": "steps", "save_steps": 2}


def explicit(output, *callbacks, **options):
    """As the released example has it."""
    callback = RequeueCallback()
    trainer = tiny(output, callback, *callbacks, **options)
    return trainer, {"resume_from_checkpoint": callback.resume_checkpoint()}


def resumed_explicitly(agent, at, **options):
    trainer, resume = explicit("output", At(at), **options)
    interrupt(agent, trainer, **resume)
    trainer, resume = explicit("output", **options)
    assert Path(resume["resume_from_checkpoint"], "trainer_state.json").exists()
    return finish(trainer, **resume)


def test_explicit_a_stop_on_an_epochs_last_step_keeps_its_evaluation(agent):
    assert resumed_explicitly(agent, 3, **EACH_EPOCH)["log"] == undisturbed(tiny, **EACH_EPOCH)["log"]


def test_explicit_early_stopping_keeps_its_patience(agent):
    options = SET_UPS["early stopping"]
    assert resumed_explicitly(agent, 9, **options)["result"][0] == undisturbed(tiny, **options)["result"][0] == 6


def test_explicit_a_train_that_has_returned_does_not_train_again(agent):
    trainer, resume = explicit("output", **SET_UPS["early stopping"])
    first = finish(trainer, **resume)
    agent.next_attempt(99)
    trainer, resume = explicit("output", untrained(), **SET_UPS["early stopping"])
    assert finish(trainer, **resume) == first


def test_explicit_the_offered_checkpoint_does_not_go_to_a_changed_fit(agent):
    interrupt(agent, explicit("output", At(2))[0])
    trainer, resume = explicit("output", learning_rate=0.01)
    assert resume["resume_from_checkpoint"] and finish(trainer, **resume) == undisturbed(tiny, learning_rate=0.01)


def test_the_switch_turns_off_all_but_the_explicit_callback(agent, monkeypatch, capsys):
    monkeypatch.setenv("REQUEUE_BRIDGE_CALLBACK", "off")
    expected = finish(tiny("unprotected"))
    assert not agent.records("client")
    assert resumed_explicitly(agent, 2) == expected and verdicts(capsys) == ["exactly"]


def test_a_later_version_with_the_same_methods_resumes_exactly(agent, monkeypatch, capsys):
    monkeypatch.setattr(transformers, "__version__", "6.0.0")
    interrupt(agent, tiny("output", At(2)))
    assert finish(tiny("output")) == undisturbed(tiny) and verdicts(capsys) == ["exactly"]


def test_where_a_method_is_gone_it_warns_once_and_the_explicit_callback_still_resumes(agent, monkeypatch, capsys):
    monkeypatch.setattr(hooks, "_SEAMS", ("_renamed",))
    expected = undisturbed(tiny)
    assert [finish(tiny("unprotected")) for _ in range(2)] == [expected] * 2 and not agent.records("client")
    assert capsys.readouterr().err.count("has no `_renamed`") == 1
    assert resumed_explicitly(agent, 2)["weights"] == expected["weights"]


def test_with_nowhere_to_save_it_warns_and_trains(agent, capsys):
    Path(os.environ["REQUEUE_BRIDGE_RUN_FOLDER"], "main").parent.mkdir(parents=True, exist_ok=True)
    Path(os.environ["REQUEUE_BRIDGE_RUN_FOLDER"], "main").write_text("in the way")
    assert finish(tiny("output")) == undisturbed(tiny)
    assert "will neither save at a stop nor resume: checkpoints cannot be kept" in capsys.readouterr().err


@pytest.mark.parametrize("asks", [lambda: get_last_checkpoint("output"), lambda: True], ids=["by path", "by True"])
@pytest.mark.parametrize("at", [1, 3], ids=["it has none", "it has an older one"])
def test_our_checkpoint_beats_the_scripts_own_resume(agent, asks, at):
    interrupt(agent, tiny("output", At(at), **SAVES))
    assert finish(tiny("output", counter := At(), **SAVES), resume_from_checkpoint=asks()) == undisturbed(tiny, **SAVES)
    assert counter.count() == 6 - at


def test_a_resume_from_nothing_still_fails(agent):
    agent.next_attempt(99)
    with pytest.raises(BridgeError, match="resume_from_checkpoint='gone' leads to no whole checkpoint"):
        train(tiny("output", untrained()), "gone")


def test_a_run_that_began_from_another_checkpoint_goes_on_from_ours(agent, capsys):
    with alone():
        train(tiny("earlier", **SAVES))
        expected = finish(tiny("undisturbed"), resume_from_checkpoint="earlier/checkpoint-2")
    interrupt(agent, tiny("output", At(2)), resume_from_checkpoint="earlier/checkpoint-2")
    assert finish(tiny("output"), resume_from_checkpoint="earlier/checkpoint-2") == expected
    assert verdicts(capsys) == ["exactly"]


class Graceful(TrainerCallback):
    """Answers the warning by ending training, as the recipes for Slurm do."""

    def __init__(self):
        self.got_signal = False
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "got_signal", True))

    def on_step_end(self, args, state, control, **more):
        control.should_training_stop |= self.got_signal


def test_a_scripts_own_answer_to_the_warning_does_not_end_training(agent):
    try:
        interrupt(agent, tiny("output", Graceful(), At(2)))
        assert finish(tiny("output", Graceful())) == undisturbed(tiny)
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def with_a_retry(at):
    with pytest.raises(ZeroDivisionError):
        train(tiny("output", At(2, lambda: 1 / 0), learning_rate=9.0))
    return finish(tiny("output", at))


def test_an_exception_that_the_script_catches_leaves_the_next_train_protected(agent):
    with pytest.raises(SystemExit):
        with_a_retry(At(4))
    agent.next_attempt()
    assert with_a_retry(counter := At()) == undisturbed(tiny) and counter.count() == 2


class OwnTrain(Trainer):
    def train(self):
        return self._inner_training_loop(self._train_batch_size, self.args, None)

    def _inner_training_loop(self, *arguments, **keywords):
        return super()._inner_training_loop(*arguments, **keywords)


def test_a_subclass_need_not_call_the_trainers_train(agent, capsys):
    interrupt(agent, tiny("output", At(2), kind=OwnTrain))
    assert finish(tiny("output", kind=OwnTrain)) == undisturbed(tiny) and verdicts(capsys) == ["exactly"]


class OwnLoop(Trainer):
    def _inner_training_loop(self, **options):
        return "its own result"


def test_a_loop_of_its_own_is_warned_of_and_left_alone(agent, capsys):
    assert train(tiny("output", kind=OwnLoop)) == "its own result" and not agent.records("client")
    assert "since OwnLoop has a training loop of its own; add" in capsys.readouterr().err


def test_a_callback_with_a_state_may_be_added_between_attempts(agent):
    interrupt(agent, tiny("output", At(1), **BEST))
    assert finish(tiny("output", patience=5, **BEST)) == undisturbed(tiny, **BEST)


def test_the_agent_hears_of_the_last_step_and_the_best_checkpoint(agent, monkeypatch):
    told, report = [], Link.report
    monkeypatch.setattr(Link, "report", lambda *words, **news: told.append(news) or report(*words, **news))
    train(tiny("output", **BEST, **WORSENS))
    assert (told[-1]["last_step"], told[-1]["best"]) == (6, os.path.abspath("output/checkpoint-2"))


def unsavable(output, *callbacks):
    """The trainer's own save would refuse both its shared weights and its log."""
    transformers.set_seed(0)
    model = Regressor()
    model.again = model.net
    trainer = tiny(output, *callbacks, model=model, **EACH_EPOCH)
    trainer.compute_metrics = lambda _: {"kinds": {1}}
    return trainer


def test_what_the_trainer_could_not_save_is_saved(agent):
    with alone(), pytest.raises((RuntimeError, TypeError)):
        (trainer := unsavable("stock")).train()
        trainer._save_checkpoint(trainer.model, None)
    interrupt(agent, unsavable("output", At(6)))
    assert finish(unsavable("output")) == undisturbed(unsavable)


class Averages(TrainerCallback):
    """No hook for the start makes its model again, and its function cannot be copied."""

    def on_step_end(self, args, state, control, model, **more):
        self.average = torch.optim.swa_utils.AveragedModel(model, avg_fn=lambda mine, *_: mine / state.epoch)


class Forgets(Trainer):
    def _load_from_checkpoint(self, *_):
        pass


@pytest.mark.parametrize(
    ("callbacks", "kind", "note"),
    [
        ((Averages,), Trainer, "average of Averages 1 could not be restored"),
        ((), Forgets, "not loaded all the weights"),
    ],
)
def test_state_that_did_not_come_back_is_named(agent, capsys, callbacks, kind, note):
    interrupt(agent, tiny("output", At(2), *callbacks, kind=kind))
    train(tiny("output", *callbacks, kind=kind))
    assert note in verdicts(capsys)[0]


def test_a_trainer_is_left_as_it_was_and_can_be_freed(agent):
    with alone():
        (stock := tiny("stock")).train()
    (trainer := tiny("output")).train()
    for part in (lambda one: one, lambda one: one.callback_handler, lambda one: one.state, lambda one: one.args):
        assert vars(part(trainer)).keys() == vars(part(stock)).keys()
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    model = weakref.ref(trainer.model)
    gc.disable()
    try:
        del trainer
        assert model() is None
    finally:
        gc.enable()
