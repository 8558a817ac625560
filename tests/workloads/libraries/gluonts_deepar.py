"""GluonTS: DeepAR, whose batches are random windows from an endless cycle over the series."""

import lightning as L
import numpy as np
import pandas as pd
from gluonts.torch import DeepAREstimator
from results import digest, report, weights

L.seed_everything(0)
noise, start = np.random.default_rng(0), pd.Period("2020-01-01", "D")
series = [{"start": start, "target": np.sin(np.arange(60) / 3 + at) + noise.normal(0, 0.1, 60)} for at in range(7)]
estimator = DeepAREstimator(
    freq="D",
    prediction_length=4,
    lags_seq=[1, 2, 7],
    hidden_size=8,
    batch_size=4,
    num_batches_per_epoch=20,
    trainer_kwargs={"max_epochs": 3, "accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False},
)
trained = estimator.train_model(series)
forecasts = [forecast.samples for forecast in trained.predictor.predict(series)]
report(weights=weights(trained.trained_net), forecasts=digest(*forecasts))
