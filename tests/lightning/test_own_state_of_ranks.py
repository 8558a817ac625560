"""What differs between DDP's ranks, while Lightning's checkpoint has only rank 0's."""

import torch
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from bridge_client import Interrupted
from tests.contract.acts import on_ranks
from tests.lightning.fits import alone, how_it_resumed, trainer
from tests.workloads.models import At, Model, loader, pl


class Hoards(Model):
    """Five batches fill its list with 20 MB. Its score is this rank's alone."""

    def __init__(self):
        super().__init__()
        self.outputs, self.means = [], []

    def training_step(self, batch, batch_idx):
        self.outputs.append(batch[0].float().mean().expand(1_000_000).clone())
        self.log("own", self.global_rank + self.current_epoch + 0.0, on_step=False, on_epoch=True, batch_size=2)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.means.append(torch.cat(self.outputs).mean().item())
        self.outputs.clear()


def script(at):
    pl.seed_everything(0)
    patience = pl.callbacks.EarlyStopping("own", patience=9)
    fitted = trainer(patience, At(at), devices=2, strategy="ddp", max_epochs=3)
    fitted.fit(model := Hoards(), loader(24))
    return model.means, patience.best_score.item()


def test_a_long_list_of_outputs_and_early_stoppings_best_score(agent, capfd, tmp_path):
    with alone():
        expected = on_ranks(2, tmp_path, lambda _: script(0))
    assert [best for _, best in expected] == [0, 1]
    assert on_ranks(2, tmp_path, lambda _: script(11)) == [Interrupted] * 2
    agent.next_attempt()
    assert on_ranks(2, tmp_path, lambda _: script(0)) == expected
    assert how_it_resumed(capfd.readouterr().err) == "exactly"


def test_the_state_of_a_communication_hook_is_named(agent, capfd, tmp_path):
    class Compresses(pl.Callback):
        """Lightning registers such a hook only on a GPU."""

        def on_fit_start(self, trainer, module):
            trainer.model.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)

    def fit(at):
        trainer(Compresses(), At(at), devices=2, strategy="ddp").fit(Model(), loader())

    assert on_ranks(2, tmp_path, lambda _: fit(2)) == [Interrupted] * 2
    agent.next_attempt()
    assert on_ranks(2, tmp_path, lambda _: fit(0)) == [None] * 2
    assert how_it_resumed(capfd.readouterr().err) == "the PowerSGDState of DDP's communication hook starts afresh"
