"""A search of short fits. In the first launch, a late one goes on until it has called the agent, and then crashes."""

import os
import time

import lightning as L
import mishaps
import torch

from bridge_client._session import search


class Model(L.LightningModule):
    def __init__(self, trial):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        if self.hparams.trial == search.FITS + 5 and os.environ["REQUEUE_BRIDGE_LAUNCH"] == "1":
            time.sleep(search.SILENT_SECONDS / 2)
            mishaps.strike(batch_idx, 0)
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
for trial in range(search.FITS + 10):
    L.Trainer(max_epochs=1, **quiet).fit(Model(trial), torch.utils.data.DataLoader(torch.ones(6, 2)))
