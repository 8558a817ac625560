"""Optuna: a study in memory, whose sampler suggests the same rates each time that the script runs."""

import lightning as L
import optuna
from regression import Regressor, make_trainer, shuffled
from results import report, weights


def objective(trial):
    model, trainer = Regressor(trial.suggest_float("rate", 1e-4, 1e-1, log=True)), make_trainer()
    trainer.fit(model, shuffled())
    trial.set_user_attr("weights", weights(model))
    return trainer.callback_metrics["loss"].item()


L.seed_everything(0)
study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(objective, n_trials=3)
report(trials=[{**trial.params, **trial.user_attrs, "loss": trial.value} for trial in study.trials])
