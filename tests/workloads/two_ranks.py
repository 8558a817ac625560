"""One rank of several fits in a row, each under an agent of its own. The plan comes as JSON."""

import json
import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as shards
from models import CONFIGURATIONS, At, Fit, Model, loader, pl

from bridge_client import BridgeError, Interrupted


class Sharded(pl.strategies.DDPStrategy):
    """Every rank writes into one folder, as FSDP and DeepSpeed do."""

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        shards.save({"weights": checkpoint["state_dict"]}, checkpoint_id=filepath)
        torch.save(checkpoint, f"{filepath}/rank-{self.global_rank}.pt")

    def load_checkpoint(self, path, weights_only=None):
        checkpoint = torch.load(f"{path}/rank-{self.global_rank}.pt", weights_only=False)
        shards.load({"weights": checkpoint["state_dict"]}, checkpoint_id=path)
        return checkpoint


class KeepsAMean(Model):
    """Of this rank's rows alone."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def training_step(self, batch, batch_idx):
        self.mean.lerp_(batch[1].mean(0), 0.5)
        return self.loss([batch[0], batch[1] - self.mean])


CONFIGURATIONS["own buffers"] = lambda: {"train": loader(), "model": KeepsAMean()}
torch.set_num_threads(1)
torch.distributed.broadcast = broadcast = mock.Mock(wraps=torch.distributed.broadcast)
rank, ranks, results = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), []
for case in json.loads(Path(sys.argv[1]).read_text()):
    os.environ.update(case["environ"])
    if rank in case.get("blind", []):
        os.environ["REQUEUE_BRIDGE_SOCKET"] = "elsewhere/agent.sock"
    if case.get("without_mailbox"):
        del os.environ["REQUEUE_BRIDGE_MAILBOX"]
    strategy = Sharded() if case.get("sharded") else "ddp"
    if case["name"] == "own buffers":
        strategy = pl.strategies.DDPStrategy(broadcast_buffers=False)
    at = At(case.get("stop", 0), rank=case.get("signalled", 0))
    fit = Fit(
        case["name"], case["folder"], case["seed"] + rank, at, devices=ranks, strategy=strategy, num_sanity_val_steps=0
    )
    broadcast.reset_mock()
    try:
        outcome = fit.run().outcome()
    except Interrupted:
        outcome = f"stopped at {fit.trainer.global_step}"
    except BridgeError as error:
        outcome = str(error)
    results.append(
        {"outcome": outcome, "seen": list(fit.model.seen), "batches": at.count, "broadcasts": broadcast.call_count}
    )
Path(f"{sys.argv[1]}.{rank}").write_bytes(pickle.dumps(results))
