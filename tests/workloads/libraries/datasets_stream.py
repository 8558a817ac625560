"""Hugging Face datasets: a stream with a shuffle buffer, whose contents its state_dict leaves out."""

import datasets
import lightning as L
from regression import SAMPLES, Regressor, make_trainer, point
from results import report, weights
from torchdata.stateful_dataloader import StatefulDataLoader


def rows(shards):
    for shard in shards:
        yield from ({"x": point(index).tolist()} for index in range(shard, SAMPLES, 4))


L.seed_everything(0)
stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2, 3]})
stream = stream.shuffle(seed=0, buffer_size=16).with_format("torch")
model, trainer = Regressor(), make_trainer()
trainer.fit(model, StatefulDataLoader(stream, batch_size=4))
report(weights=weights(model), steps=trainer.global_step)
