"""Logs to MLflow and W&B, offline. The first attempt is stopped; the second prints what each tracker holds."""

import json
import os

from models import At, Fit, pl

first = os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1"
mlflow = pl.loggers.MLFlowLogger(tracking_uri=f"file:{os.path.abspath('mlruns')}")
os.environ["WANDB_MODE"] = "offline"
wandb = pl.loggers.WandbLogger(id=os.getenv("REQUEUE_BRIDGE_RUN"), resume="allow")
Fit("shuffle and dropout", ".", 0, At(5 if first else 0), logger=[mlflow, wandb]).run()
runs = mlflow.experiment.search_runs([mlflow.experiment_id])
print(
    json.dumps(
        [[one.step for one in mlflow.experiment.get_metric_history(run.info.run_id, "loss_step")] for run in runs]
    )
)
