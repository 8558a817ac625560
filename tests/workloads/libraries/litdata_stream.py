"""litdata: a shuffled stream of chunks, behind its own loader."""

from pathlib import Path

import lightning as L
import litdata
from regression import SAMPLES, Regressor, make_trainer, point
from results import report, weights


def sample(index):
    return {"x": point(index)}


if __name__ == "__main__":
    if not Path("chunks/index.json").exists():
        litdata.optimize(sample, list(range(SAMPLES)), "chunks", chunk_size=10, num_workers=1, start_method="fork")
    L.seed_everything(0)
    model, trainer = Regressor(), make_trainer()
    trainer.fit(model, litdata.StreamingDataLoader(litdata.StreamingDataset("chunks", shuffle=True), batch_size=4))
    report(weights=weights(model), steps=trainer.global_step)
