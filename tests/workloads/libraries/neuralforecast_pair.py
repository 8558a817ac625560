"""neuralforecast: two models, fitted one after the other by one call."""

import numpy as np
import pandas as pd
from neuralforecast import NeuralForecast
from neuralforecast.models import MLP, NHITS
from results import digest, report, weights

SERIES, DAYS = 40, 40
frame = pd.DataFrame(
    {
        "unique_id": np.repeat(np.arange(SERIES), DAYS),
        "ds": np.tile(pd.date_range("2020-01-01", periods=DAYS), SERIES),
        "y": np.sin(np.arange(SERIES * DAYS) / 3) + np.random.default_rng(0).normal(0, 0.1, SERIES * DAYS),
    }
)
options = {
    "h": 4,
    "input_size": 8,
    "max_steps": 60,
    "batch_size": 2,
    "windows_batch_size": 16,
    "val_check_steps": 20,
    "accelerator": "cpu",
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
forecaster = NeuralForecast([MLP(hidden_size=16, **options), NHITS(mlp_units=3 * [[16, 16]], **options)], freq="D")
forecaster.fit(frame, val_size=4)
forecast = forecaster.predict()
report(weights=[weights(model) for model in forecaster.models], forecast=digest(forecast["MLP"], forecast["NHITS"]))
