"""Thousands of ranks, as threads that run the client against one real TCPStore and a real agent, through one stop.

Each trains nothing, saves a shard and its state, and makes the exchanges of a sharded Lightning fit. The last line of
output is JSON. Run it in a network namespace of its own, whose traffic is then all the store's.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist

from bridge_client import Interrupted
from bridge_client._health.motion import _tcp_bytes
from bridge_client._identity.fingerprint import Fingerprint
from bridge_client._protocol import checkpoints, environment
from bridge_client._protocol.fingerprints import digest
from bridge_client._ranks.group import Group
from bridge_client._session.adapter import Adapter
from bridge_client._session.session import Session
from bridge_client.lightning import stored

SIZE, STEADY_SECONDS = int(sys.argv[1]), float(sys.argv[2])
RANKS_IN_A_PROCESS, STATE_BYTES = 1000, 1000


class Metered:
    """Counts keys and values, but not the looks that find nothing new: how many those are depends on the time."""

    def __init__(self, store):
        self.store, self.sizes = store, []

    def __getattr__(self, name):
        def call(*arguments):
            reply = getattr(self.store, name)(*arguments)
            if reply != b"?" and arguments[1:] != (0,) and not arguments[0].endswith("/signal"):
                self.sizes.append(sum(len(str(one)) for one in (*arguments, reply)))
            return reply

        return call


class Rank(Adapter):
    step = 1

    def __init__(self):
        self.session = Session(self, has_workers=False)

    def save(self, path, state, final):
        group = self.session.group
        group.each(lambda: os.makedirs(path, exist_ok=True))
        Path(path, f"__{group.rank}_0.distcp").write_bytes(b"weights")
        stored.add_to_folder(path, group.rank, state)

    def note(self):
        return self.session.group.on(0, os.getcwd)


def begin(connection, rank, ranks):
    session, group = (one := Rank()).session, Group(connection, rank, SIZE)
    fingerprint = Fingerprint(session.stage, session.best_effort)
    session._catalog.folder(group)
    session.begin(group, fingerprint)
    assert session.is_open
    ranks.append(one)


def stop(session):
    # The vote is over.
    group, before = session.group, session.group._rounds.total() - 1
    assert session.stop_is_due()
    saved = session.save(lambda: os.urandom(STATE_BYTES))
    session._agent.report_next_batch(group.collect(digest(group.rank), digest))
    with contextlib.suppress(Interrupted):
        session.leave(1)
    if group.rank == 0:
        rounds.value, size.value = group._rounds.total() - before, checkpoints.size(saved.path)


def started(work, *arguments):
    (thread := threading.Thread(target=work, args=arguments)).start()
    return thread


def process_of(ranks):
    # The store, rank 0 and the agent would each have a core of their own.
    os.nice(19 if ranks[0] else 0)
    sys.setswitchinterval(1)
    connection = Metered(dist.TCPStore("127.0.0.1", 29500))
    threading.excepthook = lambda hook: (sys.excepthook(*hook[:3]), os._exit(1))
    # Linux allows 32,768 threads by default. So a rank has its own only while its loop has none.
    loops = []
    for thread in [started(begin, connection, rank, loops) for rank in ranks]:
        thread.join()
    with training.get_lock():
        training.value += len(ranks)
    for thread in [one.session._agent._stops._thread.join() or started(stop, one.session) for one in loops]:
        thread.join()
    # The kernel forgets a connection's counts when it closes.
    with done.get_lock():
        done.value, said.value = done.value + 1, said.value + sum(connection.sizes)
    while not measured.value:
        time.sleep(0.1)


def traffic():
    """What the store has sent and received, and that with the headers of TCP and IP."""
    [loopback] = (line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line)
    return sum(_tcp_bytes(int(name)) for name in os.listdir("/proc/self/fd")), int(loopback.split()[1]), time.time()


def await_count(count, wanted):
    while count.value < wanted:
        assert all(process.is_alive() for process in processes)
        time.sleep(0.05)


del os.environ[environment.REPORTS]
threading.stack_size(1 << 18)
training, done, measured, rounds, size, said = (multiprocessing.Value("q") for _ in range(6))
shares = [[0], *(range(SIZE)[at : at + RANKS_IN_A_PROCESS] for at in range(1, SIZE, RANKS_IN_A_PROCESS))]
processes = [multiprocessing.get_context("fork").Process(target=process_of, args=[one], daemon=True) for one in shares]
for process in processes:
    process.start()
server = dist.TCPStore("127.0.0.1", 29500, is_master=True, wait_for_workers=False)
await_count(training, SIZE)
first = traffic()
time.sleep(STEADY_SECONDS)
second = traffic()
os.kill(int(os.environ["AGENT_PID"]), signal.SIGUSR1)
await_count(done, len(processes))
third, measured.value = traffic(), 1
stop_bytes, with_headers, seconds = (after - before for before, after in zip(second, third))
figures = {"stop_bytes": stop_bytes, "with_headers": with_headers, "seconds": seconds, "exchanges": rounds.value}
figures["said"] = said.value
print(json.dumps({**figures, "steady": (second[0] - first[0]) / (second[2] - first[2]), "checkpoint": size.value}))
