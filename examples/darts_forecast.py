"""A forecast with darts, which refuses to make a model whose folder already holds checkpoints."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
from darts import TimeSeries
from darts.models import NBEATSModel
from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection

values = np.sin(np.arange(220) / 5) + np.random.default_rng(0).normal(0, 0.1, 220)
# The validation data follow another law, so that training soon stops helping.
values[175:] = np.sin(np.arange(45))
series = TimeSeries.from_values(values.astype("float32"))

name = os.environ.get("REQUEUE_BRIDGE_RUN", "alone")
folder, aside = Path("darts_logs", name), Path("darts_logs", f"{name}.aside")
if "REQUEUE_BRIDGE_RUN" in os.environ and folder.exists() and not aside.exists():
    folder.rename(aside)
model = NBEATSModel(
    model_name=name,
    save_checkpoints=True,
    input_chunk_length=12,
    output_chunk_length=4,
    num_stacks=2,
    num_layers=2,
    layer_widths=16,
    dropout=0.1,
    batch_size=8,
    n_epochs=3,
    random_state=0,
    torch_metrics=MetricCollection([MeanAbsoluteError(), MeanSquaredError()]),
    pl_trainer_kwargs={"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False},
)
if aside.exists():
    shutil.rmtree(folder)
    aside.rename(folder)

model.fit(series[:175], val_series=series[175:])
best = NBEATSModel.load_from_checkpoint(name, best=True)
result = {metric: value.item() for metric, value in model.trainer.callback_metrics.items()}
for which, one in (("last", model), ("best", best)):
    result[which] = one.predict(4, series).values().ravel().tolist()
Path("result.json").write_text(json.dumps(result))
