"""What it costs to check every byte of a checkpoint."""

import contextlib
import os
import statistics
import time
from unittest import mock

from benchmarks.figure import Figure
from bridge_client import Bridge
from bridge_client._protocol import checkpoints
from tests.rig.agent import Agent

PIECE, PIECES, TURNS = os.urandom(10**6), 1000, 9


def checksums(folder):
    plain = folder / "plain"
    with contextlib.closing(Agent(folder)) as agent, mock.patch.dict(os.environ, agent.environ), Bridge() as bridge:
        turns = []
        for step in range(TURNS):
            plain_save = _seconds(lambda: (_write(plain), _sync(plain)))
            read = _seconds(_read, plain)
            _delete(plain)
            save = _seconds(lambda step=step: bridge.save_checkpoint(_write, step))
            record = agent.records("checkpoint")[-1]
            saved = checkpoints.Checkpoint(record["path"], fingerprint=record["fingerprint"])
            turns.append((plain_save, save, read, _seconds(_check, saved)))
            _delete(saved.path)
    plain_save, save, read, check = map(statistics.median, zip(*turns))
    beside = f"write and fsync: {plain_save:.2f} s"
    yield Figure("A save of 1 GB, with its checksum", f"{save:.2f} s", beside, "1.2 of that", save <= 1.2 * plain_save)
    yield Figure("Checking it, from the page cache", f"{check:.2f} s", f"reading: {read:.2f} s", "0.5 s", check <= 0.5)


def _seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def _write(path):
    with open(path, "wb") as file:
        file.writelines([PIECE] * PIECES)


def _sync(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def _delete(path):
    """So that each save finds the disk and the page cache as the other did."""
    os.unlink(path)
    os.sync()


def _read(path):
    with open(path, "rb") as file:
        while file.read(1 << 18):
            pass


def _check(checkpoint):
    if problem := checkpoints.damage(checkpoint):
        raise RuntimeError(problem)
