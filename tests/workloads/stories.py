"""For ranks that play several stories in one process each, to start only once. Rank 0 plays Slurm to their agents."""

import contextlib
import io
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from bridge_client import Interrupted
from tests.rig.agent import Agent

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
_STARTED = []
# Of the story that is being played.
strategy = ""


class Killed(BaseException):
    pass


def together(work):
    """On rank 0, for all."""
    dist.barrier()
    dist.broadcast_object_list(box := [work() if RANK == 0 else None])
    return box[0]


def held(model):
    """A digest of this rank's weights."""
    shards = (getattr(one, "ds_tensor", one).detach() for one in model.parameters())
    return hash(str([getattr(one, "to_local", one.clone)().tolist() for one in shards]))


class Run:
    """Keeps what the client has said. A subclass has the script, as `train`."""

    def __init__(self, *words, **options):
        self.folder, self.options, self.said, self.attempts = Path(f"run-{len(_STARTED)}").absolute(), options, "", 0
        self.folder.mkdir(exist_ok=True)
        words += "--max-requeues=999", "--max-stalled-attempts=999", "--requeue-on-exit=99", "--exit-grace=1h"
        self.agent = Agent(self.folder, *words, "--save-every=off") if RANK == 0 else None
        _STARTED.append(self.agent)

    def attempt(self, *callbacks):
        """Whether it finished."""
        environ, said = together(lambda: self.agent.environ), io.StringIO()
        try:
            with mock.patch.dict(os.environ, environ), contextlib.redirect_stderr(said):
                self.result = self.train(*callbacks)
        except (Interrupted, Killed):
            self.requeue()
            return False
        finally:
            ours = "".join(line for line in said.getvalue().splitlines(True) if line.startswith("requeue-bridge"))
            self.said, self.attempts = self.said + ours, self.attempts + 1
        return True

    def requeue(self):
        together(lambda: self.agent.exit(99))

    def newest(self):
        return Path(together(lambda: self.agent.records("checkpoint")[-1]["path"]))


def play(functions):
    """Each argument is STRATEGY:STORY. What the function of that story gives goes to this rank's file."""
    global strategy
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    results = {}
    try:
        for name in sys.argv[1:]:
            strategy, story = name.split(":")
            results[name] = functions[story]()
            Path(f"results.{RANK}").write_text(json.dumps(results))
    finally:
        for agent in filter(None, _STARTED):
            agent.close()
