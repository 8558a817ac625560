"""scvi-tools: fit a model of gene counts, and embed the cells. It splits off the validation cells itself."""

import sys

import anndata
import lightning as L
import numpy as np
import scvi
from results import digest, report, weights


class NoteValidationCells(L.Callback):
    def on_validation_epoch_end(self, trainer, pl_module):
        with open("validation-cells", "a") as log:
            print(*sorted(trainer.datamodule.val_idx), file=log)


if "--unseeded" not in sys.argv:
    scvi.settings.seed = 0
cells = anndata.AnnData(np.random.default_rng(0).poisson(3, (200, 30)).astype("float32"))
scvi.model.SCVI.setup_anndata(cells)
model = scvi.model.SCVI(cells, n_hidden=16, n_latent=4)
model.train(
    max_epochs=3,
    batch_size=8,
    train_size=0.8,
    check_val_every_n_epoch=1,
    callbacks=[NoteValidationCells()],
    accelerator="cpu",
    enable_progress_bar=False,
)
report(weights=weights(model.module), latent=digest(model.get_latent_representation()))
