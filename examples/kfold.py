"""Three-fold cross-validation. It knows nothing of requeue-bridge."""

import json
from pathlib import Path

import lightning as L
from sines import DATA, QUIET, Curve, batches
from torch.utils.data import Subset

errors = []
for fold in range(3):
    L.seed_everything(fold)
    training = Subset(DATA, [index for index in range(len(DATA)) if index % 3 != fold])
    model = Curve()
    L.Trainer(max_epochs=3, **QUIET).fit(model, batches(training))
    errors.append(model.error(*DATA[fold::3]).item())
Path("result.json").write_text(json.dumps({"errors": errors}))
