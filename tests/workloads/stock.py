"""Stock Lightning's own requeue: its handler saves an hpc_ckpt and calls scontrol."""

import time

import lightning as L
import torch


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
        self.first = None

    def training_step(self, batch, batch_idx):
        if self.first is None:
            self.first = self.global_step
            self.trainer.should_stop = self.first > 0
        print(f"step {self.global_step} of sample {int(batch)} at {time.time():.3f}", flush=True)
        time.sleep(0.05)
        return self.net(batch.float()).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


model = Model()
trainer = L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(model, torch.utils.data.DataLoader(range(100_000)))
print(f"resumed from {model.first}")
