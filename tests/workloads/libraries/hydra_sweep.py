"""Hydra: with --multirun, one fit for each rate, each in a folder that is named after the time."""

import json
from pathlib import Path

import hydra
import lightning as L
from regression import Regressor, make_trainer, shuffled
from results import report, weights


@hydra.main(config_path="conf", config_name="sweep", version_base="1.3")
def main(config):
    L.seed_everything(0)
    model = Regressor(config.rate)
    trainer = make_trainer(num_nodes=config.nodes, strategy="ddp" if config.nodes > 1 else "auto")
    trainer.fit(model, shuffled())
    if trainer.is_global_zero:
        path = Path(hydra.utils.to_absolute_path("result.json"))
        earlier = json.loads(path.read_text()) if path.exists() else {}
        mine = {"weights": weights(model), "loss": trainer.callback_metrics["loss"].item(), "ranks": trainer.world_size}
        report(path, **{**earlier, str(config.rate): mine})


if __name__ == "__main__":
    main()
