"""Ways in which scripts run several fits. Each fit learns a target of its own, which only what each way names shows.

`steps` gets a line for each step, and `result-NAME` what the fit learned. In the first attempt, the fit that $STOP_IN
names stops at its fifth step.
"""

import collections
import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader, Subset

SKIP = "skip" in sys.argv
# The fingerprint does not look into this.
current = collections.UserDict()


class Learner(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.rand(()))

    def __getstate__(self):
        return {**super().__getstate__(), "current": current}

    def __setstate__(self, state):
        current.update(state.pop("current"))
        super().__setstate__(state)

    def training_step(self, batch, index):
        with open("steps", "a") as steps:
            print(current["name"], self.global_step, file=steps)
        if os.getenv("REQUEUE_BRIDGE_ATTEMPT") == "1" and self.global_step == 4:
            current["at_fifth_step"]()
        return (self.value - current["target"]).pow(2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.4)


def warn():
    if current["name"] == os.getenv("STOP_IN"):
        signal.raise_signal(signal.SIGUSR1)


def meet():
    """Both trainings are under way before either stops."""
    Path(f"arrived-{current['name']}").touch()
    while len(list(Path().glob("arrived-*"))) < 2:
        time.sleep(0.01)
    signal.raise_signal(signal.SIGUSR1)


def train(number, data=range(10), model=None, at_fifth_step=warn, **options):
    current["result"] = Path(f"result-{number}")
    if SKIP and current["result"].exists():
        return
    if "hasty" in sys.argv:
        # So the script takes a fit that has only begun for finished.
        current["result"].touch()
    current.update(name=str(number), target=10.0 * number, at_fifth_step=at_fifth_step)
    if sys.argv[1] != "parameter":
        del number
    model = model or Learner()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    L.Trainer(max_epochs=1, **quiet, **options).fit(model, DataLoader(data))
    current["result"].write_text(f"{abs(model.value.item()):.2f}")
    if os.getenv("DIE_AFTER") == current["name"] and os.getenv("REQUEUE_BRIDGE_ATTEMPT") == "1":
        os._exit(9)


def folds():
    everything = torch.arange(30)
    list(map(train, range(3), (Subset(everything, range(first, first + 10)) for first in (0, 10, 20))))


def remaining():
    left = [fold for fold in range(3) if not Path(f"result-{fold}").exists()]
    for _place, fold in enumerate(left):
        train(fold, Subset(torch.arange(30), range(10 * fold, 10 * fold + 10)))


def loop():
    for member in range(3):
        train(member)


def spawned():
    for member in range(2):
        train(member, strategy="ddp_spawn")


def lines():
    train(0)
    train(1)
    train(2)


def order():
    list(map(train, range(3)))


parameter = order


def one_model():
    model = Learner()
    list(map(train, range(3), [range(10)] * 3, [model] * 3))


def argument():
    train(int(sys.argv[2]))


def variable():
    train(int(os.environ["MEMBER"]))


def beside():
    train(int(sys.argv[2]), at_fifth_step=meet)


def twin():
    train(int(input()), at_fifth_step=meet)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
