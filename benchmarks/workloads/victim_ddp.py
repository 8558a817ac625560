"""Lightning on two nodes, with shuffling, dropout, validation and periodic saves. Slow until a file `hurry` exists."""

import sys

import flags
import lightning as L
import torch
from torch.utils.data import DataLoader


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        hidden = (torch.nn.Linear(96, 96) for _ in range(4))
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 96), *hidden, torch.nn.Dropout(0.2), torch.nn.Linear(96, 1))

    def training_step(self, batch, batch_idx):
        flags.step(0.2)
        return (self.net(batch) - batch.sum(1, keepdim=True)).pow(2).mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


L.seed_everything(0)
rows, model = torch.randn(240, 16), Model()
periodic = L.pytorch.callbacks.ModelCheckpoint(sys.argv[1], every_n_train_steps=25)
options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = L.Trainer(max_steps=400, num_nodes=2, devices=1, default_root_dir=sys.argv[1], callbacks=periodic, **options)
trainer.fit(model, DataLoader(rows, 8, shuffle=True), DataLoader(rows[:48], 8))
print(f"result {hash(tuple(torch.nn.utils.parameters_to_vector(model.parameters()).tolist()))}\n", end="")
