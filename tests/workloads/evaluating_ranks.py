"""One rank of evaluations that are stopped again and again. Rank 0 keeps an agent for each."""

import contextlib
import functools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from bridge_client import automatic
from bridge_client._session import evaluation
from tests.conftest import InProcessAgent
from tests.workloads.noting import in_pieces, until_stopped

torch.set_num_threads(1)
dist.init_process_group("gloo")
rank, framework = dist.get_rank(), sys.argv[1]
if framework == "lightning":
    from tests.workloads import evaluations

    def evaluate(name):
        return evaluations.evaluate(*evaluations.CASES[name], devices=dist.get_world_size(), strategy="ddp")
else:
    from tests.workloads.evaluating_trainers import evaluate


def join(agent, status=None):
    dist.barrier()
    if agent and status:
        agent.exit(status)
    dist.broadcast_object_list(found := [agent and agent.environ])
    os.environ.update(found[0])
    if framework != "lightning":
        automatic.hugging_face()


for number, name in enumerate(sys.argv[2:]):
    # Every other one skips its earlier batches by their indices.
    evaluation._MOST_SECONDS = 30 * (number % 2)
    case, os.environ["REQUEUE_BRIDGE_SOCKET"] = functools.partial(evaluate, name), ""
    for folder in ("alone", "stopped"):
        Path(f"{number}-{folder}").mkdir(exist_ok=True)
    with contextlib.chdir(f"{number}-alone"):
        expected = until_stopped(case)
    with contextlib.chdir(f"{number}-stopped"), contextlib.ExitStack() as undo:
        if agent := rank == 0 and InProcessAgent(Path.cwd(), "--max-stalled-attempts=99", "--requeue-on-exit=99"):
            undo.callback(agent.close)
        join(agent)
        size = 12 * (rank == dist.get_world_size() - 1) if name == "long" else 2
        found = in_pieces(case, size, functools.partial(join, agent))
        assert found == expected, (name, found, expected)
        assert until_stopped(case) == (expected[0], []), name
        dist.barrier()
    print(f"rank {rank}: {name} is as undisturbed\n", end="")
