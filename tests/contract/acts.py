"""What a test has happen to a script."""

import multiprocessing
import os
import pickle
import secrets
import signal
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from bridge_client import Interrupted
from tests.contract.scripts import Script


class Killed(BaseException):
    pass


def warn(*_):
    signal.raise_signal(signal.SIGUSR1)


def kill(*_):
    raise Killed


def undisturbed(run, **options):
    with mock.patch.dict(os.environ, REQUEUE_BRIDGE_SOCKET=""):
        return run(Script(**options))


def stop(agent, run, at, **options):
    with pytest.raises(Interrupted) as raised:
        run(script := Script(**{**options, "before": {**options.get("before", {}), at: warn}}))
    agent.next_attempt(raised.value.code)
    return script


def crash(agent, run, at, **options):
    with pytest.raises(Killed):
        run(Script(before={at: kill}, **options))
    agent.next_attempt(99)


def how_it_resumed(said):
    """The word "exactly", or what is approximate."""
    [line] = [line for line in said.splitlines() if "resumed at step" in line]
    return "exactly" if line.endswith(", exactly") else line.partition("; approximate: ")[2]


def on_ranks(count, folder, work):
    """Forks, which meet through a file. Gives what `work` did on each: its exception's class, or its result."""
    context, meeting = multiprocessing.get_context("fork"), f"file://{folder}/ranks-{secrets.token_hex(4)}"
    results = [Path(f"{meeting.removeprefix('file://')}-{rank}.pickle") for rank in range(count)]

    def rank_of(rank):
        numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "GROUP_RANK": 0}
        os.environ.update({name: str(number) for name, number in numbers.items()}, TORCHELASTIC_RUN_ID="forks")
        os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        dist.init_process_group("gloo", meeting, rank=rank, world_size=count)
        try:
            outcome = work(rank)
        except BaseException as error:
            if not isinstance(error, SystemExit):
                traceback.print_exc()
            outcome = type(error)
        results[rank].write_bytes(pickle.dumps(outcome))

    processes = [context.Process(target=rank_of, args=[rank]) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count
    return [pickle.loads(one.read_bytes()) for one in results]
