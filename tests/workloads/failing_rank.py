"""Two ranks, of which one goes wrong in each of several ways. Each way has an agent of its own."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import QUIET, At, Model, loader, pl

from bridge_client import BridgeError
from bridge_client.distributed import DistributedBridge

rank = int(os.environ["RANK"])


def fail(on=1):
    if rank == on:
        raise KeyError("planted")


def before_a_save(on):
    with DistributedBridge() as bridge:
        fail(on)
        bridge.save_checkpoint(lambda path: Path(path).write_text("saved"), 1)


def between_steps():
    with DistributedBridge() as bridge:
        while not bridge.stop_requested():
            fail()


def in_our_own_exchange():
    class Odd(os.PathLike):
        def __fspath__(self):
            raise KeyError("planted")

    with DistributedBridge() as bridge:
        bridge.record_checkpoint(Odd())


def on_all_ranks_one_of_them_late():
    with DistributedBridge() as bridge:
        if rank == 0:
            # Until the other rank's failure has come to this one's thread.
            bridge._session._agent._stops._thread.join()
        bridge.stop_requested()
        fail(rank)


def a_failed_save_that_is_caught():
    """Rank 0 writes for longer than the other is willing to wait."""

    def write(path):
        fail()
        while not Path("gave-up").exists():
            time.sleep(0.05)

    with DistributedBridge() as bridge:
        with contextlib.suppress(BridgeError):
            bridge.save_checkpoint(write, 1)
        Path("gave-up").touch()
        saved = bridge.save_checkpoint(lambda path: Path(path).write_text("whole"), 2)
        return f"{Path(saved).read_text()}, {bridge.stop_requested()}"


def a_sharded_save_that_fails():
    with DistributedBridge() as bridge:
        bridge.save_checkpoint(lambda path: dcp.save({"one": torch.ones(1)}, checkpoint_id="/dev/full/shards"), 1)


def fit(*callbacks, model=None, **options):
    options = {"max_epochs": 2, "logger": False, "enable_checkpointing": False, **QUIET, **options}
    trainer = pl.Trainer(callbacks=list(callbacks), devices=2, strategy="ddp", **options)
    trainer.fit(model or Model(), loader(40))
    return f"ended at step {trainer.global_step}"


def in_a_hook_of_the_save():
    class Unsavable(Model):
        def on_save_checkpoint(self, checkpoint):
            fail()

    fit(At(2), model=Unsavable())


class StopsAll(pl.Callback):
    """Answers a signal to any rank as many scripts do. With `at`, it stops early by itself."""

    def __init__(self, everywhere=True, at=None):
        self.heard, self.everywhere, self.at = False, everywhere, at
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "heard", True))

    def on_train_batch_end(self, trainer, *_):
        stop = self.heard or trainer.global_step == self.at
        if trainer.strategy.reduce_boolean_decision(stop, all=False) if self.everywhere else stop:
            trainer.should_stop = True


WAYS = {
    "rank 0 before a save": lambda: before_a_save(0),
    "rank 1 before a save": lambda: before_a_save(1),
    "between steps": between_steps,
    "in our own exchange": in_our_own_exchange,
    "on all ranks": on_all_ranks_one_of_them_late,
    "a failed save that is caught": a_failed_save_that_is_caught,
    "a sharded save that fails": a_sharded_save_that_fails,
    "in a hook of the save": in_a_hook_of_the_save,
    "should_stop, heard by rank 0": lambda: fit(At(3, rank=0), StopsAll()),
    "should_stop, heard by rank 1": lambda: fit(At(3, rank=1), StopsAll()),
    "should_stop on that rank alone": lambda: fit(At(3, rank=1), StopsAll(everywhere=False)),
    "should_stop with no warning": lambda: fit(StopsAll(at=3)),
}

torch.set_num_threads(1)
dist.init_process_group("gloo")
results = {}
for name, environ in json.loads(Path(sys.argv[1]).read_text()).items():
    os.environ.update(environ)
    try:
        results[name] = WAYS[name]()
    except BaseException as error:
        results[name] = f"{type(error).__name__}: {error}"
    dist.barrier()
Path(f"{sys.argv[1]}.{rank}").write_text(json.dumps(results))
