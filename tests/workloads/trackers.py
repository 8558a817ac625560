"""Fits that log to W&B, offline, and to MLflow. The first attempt is stopped in the last; each prints its runs."""

import json
import os
import time

import wandb
from models import At, Fit, pl

wandb.setup(wandb.Settings(mode="offline", x_disable_stats=True, x_disable_meta=True, disable_git=True))


def is_first():
    return os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1"


def train(name, *loggers, at=0, title=None):
    fit = Fit("shuffle and dropout", ".", 0, At(at), logger=[pl.loggers.WandbLogger(title), *loggers], stage=name)
    fit.model.hparams["folder"] = time.strftime("%Y-%m-%d_%H-%M-%S")
    fit.model._hparams_initial = fit.model.hparams
    try:
        fit.run()
    finally:
        print("tracked", json.dumps([name, fit.trainer.logger.version]))
    wandb.finish()


for fold in range(2):
    # The second attempt skips the first fold.
    if is_first() or fold:
        wandb.init(name=time.strftime("%Y-%m-%d_%H-%M-%S"), config={"api_key": "very-secret", "job": "first"})
        if not is_first():
            # As if the service had sent the config of the first attempt.
            wandb.config.update({"job": "second"})
        train(f"fold {fold}")

train("by the logger")
mlflow = pl.loggers.MLFlowLogger(tracking_uri=f"file:{os.path.abspath('mlruns')}")
# Its `wandb.init()` is not known again, as after an edit. The fit is.
train("renamed", mlflow, at=5 * is_first(), title=f"is first: {is_first()}")
runs = mlflow.experiment.search_runs([mlflow.experiment_id])
steps = [sorted(one.step for one in mlflow.experiment.get_metric_history(run.info.run_id, "loss_step")) for run in runs]
print("tracked", json.dumps(["mlflow", steps]))
