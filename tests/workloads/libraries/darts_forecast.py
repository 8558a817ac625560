"""darts: fit with metrics and validation, then forecast."""

import numpy as np
from darts import TimeSeries
from darts.models import NBEATSModel
from results import digest, report, weights
from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection

values = np.sin(np.arange(220) / 5) + np.random.default_rng(0).normal(0, 0.1, 220)
series = TimeSeries.from_values(values.astype("float32"))
train, validation = series[:175], series[175:]
model = NBEATSModel(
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
model.fit(train, val_series=validation)
metrics = {name: value.item() for name, value in model.trainer.callback_metrics.items()}
report(weights=weights(model.model), metrics=metrics, forecast=digest(model.predict(8).values()))
