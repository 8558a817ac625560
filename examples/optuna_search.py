"""An Optuna search in a database, which takes up the trial that was stopped."""

import json
from pathlib import Path

import lightning as L
import optuna
from optuna.trial import TrialState
from sines import DATA, QUIET, Curve, batches


def objective(trial):
    L.seed_everything(0)
    model = Curve(trial.suggest_float("rate", 1e-4, 1e-1, log=True))
    L.Trainer(max_epochs=3, **QUIET).fit(model, batches())
    return model.error(*DATA[:]).item()


study = optuna.create_study(study_name="rates", storage="sqlite:///study.db", load_if_exists=True)
for stopped in study.get_trials(states=[TrialState.RUNNING]):
    study.enqueue_trial(stopped.params)
    study.tell(stopped.number, state=TrialState.FAIL)
done = study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])
study.optimize(objective, n_trials=3 - len(done))

trials = [{"state": trial.state.name, **trial.params, "error": trial.value} for trial in study.trials]
Path("result.json").write_text(json.dumps(trials))
