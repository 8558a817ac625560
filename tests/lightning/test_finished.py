"""A fit that has finished: what the code after it sees, and when it trains on."""

import threading
from datetime import timedelta

import pytest
import torch

from bridge_client import Interrupted
from bridge_client._session import search
from tests.lightning.fits import PLAIN, alone, how_it_resumed, trainer, undisturbed
from tests.workloads.models import At, CountsPasses, Fit, Model, Scores, loader, pl


class StopsAt(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == self.step


class Collects(pl.Callback):
    def __init__(self):
        self.losses = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs["loss"].item())
        module.lowest = min(self.losses)


def test_the_code_after_it_has_what_it_had(agent):
    def script():
        pl.seed_everything(0)
        data, collects, model = loader(sampler=CountsPasses()), Collects(), Scores()
        (fitted := trainer(collects)).fit(model, data)
        scores = [
            model.tracker.compute_all().tolist(),
            {name: one.item() for name, one in fitted.logged_metrics.items()},
        ]
        loop = fitted.num_training_batches, fitted.train_dataloader is data, list(data.sampler)
        return len(model.seen), (collects.losses, model.lowest, scores, loop, torch.rand(()).item())

    trained, first = script()
    agent.next_attempt(99)
    assert (trained, script()) == (8, (0, first))


def test_so_it_has_an_average_that_was_updated_in_place(agent):
    class Averages(pl.Callback):
        def __init__(self, module):
            self.weights = list(module.parameters())
            self.mean = {at: one.detach().clone() for at, one in enumerate(self.weights)}

        def on_train_batch_end(self, *_):
            for at, one in enumerate(self.weights):
                self.mean[at].lerp_(one.detach(), 0.5)

    def script():
        pl.seed_everything(0)
        trainer(averages := Averages(model := Model())).fit(model, loader())
        assert averages.weights[0] is next(model.parameters())
        return bool(model.seen), [one.tolist() for one in averages.mean.values()]

    trained, first = script()
    agent.next_attempt(99)
    assert (trained, script()) == (True, (False, first))


def test_the_next_fit_finds_the_model_as_this_one_left_it(agent, capsys):
    class Unfreezes(pl.Callback):
        def on_train_end(self, trainer, module):
            module.requires_grad_(True)
            module.best, module.tool = {"weights": torch.ones(5_000_000)}, threading.Lock()

    def script(at):
        pl.seed_everything(0)
        (model := Model()).net[0].requires_grad_(False)
        trainer(Unfreezes()).fit(model, loader())
        trainer(At(at)).fit(model, loader())
        return model

    with pytest.raises(Interrupted):
        script(at=3)
    agent.next_attempt()
    model = script(at=0)
    assert (len(model.seen), model.best["weights"].sum()) == (7, 5_000_000)
    assert "tool of the module, which is not restored" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "short", "long"),
    [
        (PLAIN, {"max_epochs": 1}, {"max_epochs": 3}),
        ("plateau on validation", {"max_epochs": 2}, {"max_epochs": 4}),
        ("max_steps", {"max_steps": 7}, {"max_steps": 12}),
        ("max_steps", {"max_steps": 5}, {"max_steps": 12}),
    ],
    ids=str,
)
def test_with_higher_limits_it_ends_as_the_longer_run(start_agent, tmp_path, capsys, name, short, long):
    expected, samples, _ = undisturbed(name, tmp_path, **long)
    agent = start_agent().join()
    first = Fit(name, tmp_path, 0, **short).run()
    again = agent.submitted_again(start_agent)
    second = Fit(name, tmp_path, 1, **long).run()
    assert first.model.seen + second.model.seen == samples
    assert {**second.outcome(), "log": None} == {**expected, "log": None}
    assert "the run had finished at step" in (said := capsys.readouterr().err)
    assert how_it_resumed(said) == "exactly"
    assert "had finished" in again.log


def test_a_schedule_that_follows_the_limit_is_extended(start_agent, capsys):
    class Cycles(Model):
        def configure_optimizers(self):
            optimizer, steps = torch.optim.SGD(self.parameters(), lr=0.1), self.trainer.estimated_stepping_batches
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps), "interval": "step"}
            ]

    agent = start_agent().join()
    trainer().fit(Cycles(), loader())
    agent.submitted_again(start_agent)
    trainer(max_epochs=4).fit(model := Cycles(), loader())
    assert len(model.seen) == 10
    assert "total_steps of OneCycleLR was 10 and is now 20" in how_it_resumed(capsys.readouterr().err)


@pytest.mark.parametrize("step", [3, 5, 8])
def test_its_own_wall_time_ends_it_only_until_the_run_is_submitted_again(start_agent, step):
    def fit(*callbacks):
        pl.seed_everything(0)
        trainer(*callbacks).fit(model := Model(), loader())
        return model

    with alone():
        expected = fit()
    agent = start_agent("--requeue-on-exit=99").join()
    first = fit(StopsAt(step))
    agent.next_attempt(99)
    assert fit(StopsAt(step)).seen == []
    agent.submitted_again(start_agent)
    second = fit(StopsAt(step))
    assert first.seen + second.seen == expected.seen
    assert torch.equal(second.net[0].weight, expected.net[0].weight)


def test_max_time_begins_again_in_a_new_job(start_agent):
    def fit():
        timer = pl.callbacks.Timer(timedelta(hours=1))
        an_hour_passes = At(3, lambda: timer.load_state_dict({"time_elapsed": {"train": 3600}}))
        (fitted := trainer(an_hour_passes, timer)).fit(Model(), loader())
        return fitted.global_step

    agent = start_agent().join()
    assert fit() == 3
    agent.submitted_again(start_agent)
    assert fit() == 6


@pytest.mark.parametrize(("name", "epochs"), [(PLAIN, 2), ("early stopping", 60)])
def test_with_nothing_more_to_train_it_is_loaded(start_agent, tmp_path, capsys, name, epochs):
    agent = start_agent().join()
    first = Fit(name, tmp_path, 0).run()
    agent.submitted_again(start_agent)
    second = Fit(name, tmp_path, 0, max_epochs=epochs).run()
    assert (second.model.seen, second.trainer.global_step) == ([], first.trainer.global_step)
    assert "the run had finished, so it is not trained again" in capsys.readouterr().err


def search_of(fits, stop_in=None):
    models = []
    for number in range(fits):
        pl.seed_everything(number)
        models.append(model := Model(size=number + 1))
        trainer(At(3 if number == stop_in else 0), max_epochs=1).fit(model, loader())
    return [len(model.seen) for model in models], [model.net[2].bias.item() for model in models]


def test_a_search_keeps_a_bounded_number_of_checkpoints_and_still_resumes(agent, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(search, "MAX_BYTES", 1)
    with alone():
        _, expected = search_of(60)
    with pytest.raises(Interrupted):
        search_of(60, stop_in=50)
    assert capsys.readouterr().err.count("not every short one keeps a checkpoint") == 1
    agent.next_attempt()
    steps, results = search_of(60)
    assert steps == [0] * search.FITS + [5] * (50 - search.FITS) + [2] + [5] * 9
    assert results == expected
    assert len(list(tmp_path.rglob("*.ckpt"))) == search.FITS + 2


def test_a_search_hears_a_stop_that_only_the_agent_knows_of(agent):
    search_of(search.FITS + 2)
    agent.warn()
    with pytest.raises(Interrupted):
        while True:
            trainer(max_epochs=1).fit(Model(), loader(2))
    assert len(agent.records("request")) == 1
