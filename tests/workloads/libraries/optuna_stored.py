"""Optuna: a study in a database, whose sampler suggests other rates each time that the script runs."""

import optuna
import torch
from regression import Regressor, make_trainer, shuffled
from results import report


class Audited(Regressor):
    """The rate of each step is kept with the weights, so it goes wherever they go."""

    def __init__(self, rate):
        super().__init__(rate)
        self.register_buffer("rates", torch.zeros(60, dtype=torch.float64))

    def on_before_optimizer_step(self, optimizer):
        self.rates[self.global_step] = optimizer.param_groups[0]["lr"]


def objective(trial):
    model, trainer = Audited(trial.suggest_float("rate", 1e-4, 1e-1, log=True)), make_trainer()
    trainer.fit(model, shuffled())
    trial.set_user_attr("trained_at", model.rates.unique().tolist())
    return trainer.callback_metrics["loss"].item()


study = optuna.create_study(study_name="rates", storage="sqlite:///study.db", load_if_exists=True)
complete = [optuna.trial.TrialState.COMPLETE]
study.optimize(objective, n_trials=3 - len(study.get_trials(states=complete)))
report(trials=[{**trial.params, **trial.user_attrs} for trial in study.get_trials(states=complete)])
