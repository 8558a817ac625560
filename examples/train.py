"""A small Lightning run. It knows nothing of requeue-bridge: the agent adds the callback."""

import argparse
import hashlib
import os
import time

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset


class Regressor(L.LightningModule):
    def __init__(self, step_seconds):
        super().__init__()
        self.step_seconds = step_seconds
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))

    def training_step(self, batch, batch_idx):
        time.sleep(self.step_seconds)  # in place of a large model
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        if self.global_step % 20 == 0:
            self.print(f"step {self.global_step}: loss {loss.item():.4f}", flush=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--step-seconds", type=float, default=0.05)
    options = parser.parse_args()

    L.seed_everything(0)
    inputs = torch.randn(1024, 16)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8, shuffle=True)
    model = Regressor(options.step_seconds)
    trainer = L.Trainer(
        max_steps=options.steps,
        num_nodes=int(os.environ.get("SLURM_NNODES", 1)),
        devices=int(os.environ.get("SLURM_NTASKS_PER_NODE", 1)),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, loader)

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    trainer.print(
        f"finished at step {trainer.global_step}: weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}"
    )


if __name__ == "__main__":
    main()
