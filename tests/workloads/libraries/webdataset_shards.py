"""webdataset: tar files, with shards and samples shuffled by a seed and the epoch."""

import lightning as L
import webdataset as wds
from regression import SAMPLES, Regressor, make_trainer, point
from results import report, weights
from torch.utils.data import DataLoader

with wds.ShardWriter("shard-%d.tar", maxcount=SAMPLES // 4, verbose=0) as shards:
    for index in range(SAMPLES):
        shards.write({"__key__": str(index), "x.npy": point(index).numpy()})

L.seed_everything(0)
dataset = wds.DataPipeline(
    wds.SimpleShardList("shard-{0..3}.tar"),
    wds.detshuffle(4, seed=1),
    wds.tarfile_to_samples(),
    wds.detshuffle(16, initial=16, seed=2),
    wds.decode(),
    wds.rename(x="x.npy"),
)
model, trainer = Regressor(), make_trainer()
trainer.fit(model, DataLoader(dataset, batch_size=4))
report(weights=weights(model), steps=trainer.global_step)
