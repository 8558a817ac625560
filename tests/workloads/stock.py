"""One epoch of a script that knows nothing of requeue-bridge. Only the first attempt is slow."""

import time

import lightning as L
import torch


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
        self.first = None

    def training_step(self, batch, batch_idx):
        self.first = self.global_step if self.first is None else self.first
        print(f"step {self.global_step} of sample {int(batch)} at {time.time():.3f}", flush=True)
        time.sleep(0 if self.first else 0.05)
        return self.net(batch.float()).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


model = Model()
trainer = L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(model, torch.utils.data.DataLoader(range(600)))
print(f"began at step {model.first}")
