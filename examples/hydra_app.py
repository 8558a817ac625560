"""A Hydra application. Its configuration, hydra_app.yaml, gives the whole run one output folder."""

import json
from pathlib import Path

import hydra
import lightning as L
from hydra.core.hydra_config import HydraConfig
from sines import DATA, QUIET, Curve, batches


@hydra.main(config_path=".", config_name="hydra_app", version_base="1.3")
def main(config):
    output = Path(HydraConfig.get().runtime.output_dir)
    L.seed_everything(0)
    model = Curve(config.rate)
    L.Trainer(max_epochs=3, default_root_dir=output, **QUIET).fit(model, batches())
    (output / "result.json").write_text(json.dumps({"error": model.error(*DATA[:]).item()}))


if __name__ == "__main__":
    main()
