"""A large state with cheap steps: embedding tables under sparse Adam. As with any Adam, a third of it is weights.

Each step trains a few rows of every table, so no tensor stays as it was, and DDP exchanges only those rows.
"""

import torch

WIDTH, BATCH = 256, 8


class Tables(torch.nn.Module):
    def __init__(self, megabytes, count):
        super().__init__()
        self.rows = int(megabytes * 10**6 / 3 / count / WIDTH / 4)
        self.tables = torch.nn.ModuleList(torch.nn.Embedding(self.rows, WIDTH, sparse=True) for _ in range(count))
        self.dropout = torch.nn.Dropout(0.2)

    def forward(self, indices):
        """The loss. With one dropout for all, the gradients would share memory, which DDP's threads race over."""
        return sum(self.dropout(table(indices)) for table in self.tables).pow(2).mean()

    def optimizer(self):
        return torch.optim.SparseAdam(self.parameters())

    def loader(self, batches, **options):
        return torch.utils.data.DataLoader(torch.randint(self.rows, (batches * BATCH,)), BATCH, **options)
