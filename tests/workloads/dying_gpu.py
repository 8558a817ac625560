"""A loop whose GPU fails once, on one node. It leaves a `--state` there, which the stand-in nvidia-smi reads."""

import argparse
import os
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--on", default="node1")
parser.add_argument("--state", default="lost")
parser.add_argument("--error", default="CUDA error: uncorrectable ECC error encountered")
parser.add_argument(
    "--then", default="CUDA error: CUDA-capable device(s) is/are busy or unavailable", help="at a start"
)
parser.add_argument("--lightning", action="store_true", help="on two ranks, of which the second has that GPU")
options = parser.parse_args()
node = os.uname().nodename
state, struck = Path(os.environ["GPU_STATES"], node), Path("struck")
has_it = node == options.on and (not options.lightning or os.environ.get("LOCAL_RANK") == "1")

os.write(1, f"on {node}\n".encode())
if has_it and state.exists() and options.then:
    raise RuntimeError(options.then)


def take_step(step):
    time.sleep(0.02)
    if has_it and step == 8 and not struck.exists():
        struck.touch()
        state.write_text(options.state)
        raise RuntimeError(options.error)


if options.lightning:
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            take_step(self.global_step)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    plain = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **plain)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(24, 1)))
elif os.environ.get("SLURM_PROCID", "0") == "0" or "RANK" in os.environ:
    from bridge_client import Bridge

    with Bridge() as bridge:
        checkpoint = bridge.resume_checkpoint()
        for step in range(checkpoint.step if checkpoint else 0, 12):
            bridge.stop_requested()
            if step == 4 and not checkpoint:
                bridge.save_checkpoint(lambda path: Path(path).write_text("weights"), step)
                Path("saved").touch()
            take_step(step)
else:
    while not Path("saved").exists():
        time.sleep(0.05)
    take_step(8)
os.write(1, f"done on {node}\n".encode())
