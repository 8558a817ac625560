"""What a periodic save costs the training, and what it costs to check every byte of a checkpoint.

A virtual machine is slow at the first touch of a page, which lengthens every first save and every write.
"""

import contextlib
import os
import shutil
import statistics
import time
from typing import NamedTuple
from unittest import mock

from benchmarks import costs
from benchmarks.figure import Figure
from benchmarks.training import result
from bridge_client import Bridge
from bridge_client._protocol import checkpoints
from host_agent import ledger
from tests.rig.agent import Agent, records

PIECE, PIECES, TURNS = os.urandom(10**6), 1000, 9
PERIOD_SECONDS, SAVES = 6, 5


class Costs(NamedTuple):
    """In seconds. But for the first, each is the median of the saves after it."""

    first_stall: float
    stall: float
    write: float
    # What the steps during a write have lost together, and a step at other times.
    meanwhile: float
    step: float


def stalls(folder):
    plain, default, reused = (save_costs(folder, way) for way in ("plain", "default", "stager"))
    target = min(plain.stall / 10, default.stall, reused.stall)
    for way, name in (("resumable", "`Resumable`"), ("lightning", "Lightning")):
        ours = save_costs(folder, way)
        if way == "lightning":
            costs.write("saves of 1 GB", {**ours._asdict(), "plain": plain.stall})
        yield Figure(
            f"Stall of a periodic save of 1 GB, {name}",
            _stall(ours),
            f"`torch.save` and fsync: {plain.stall:.2f} s; `async_save`: {_stall(default)}; "
            f"with a reused stager: {_stall(reused)}",
            "0.1 of `torch.save`, and at most `async_save`",
            ours.stall <= target,
        )
        beside = f"`async_save`: {_meanwhile(default)}; with a reused stager: {_meanwhile(reused)}"
        yield Figure(f"What steps lose while it is written, {name}", _meanwhile(ours), beside, "none", True)


def save_costs(folder, way):
    """From the gaps between steps, so that nothing is hidden by where a save starts or stops its own clock."""
    (place := folder / way).mkdir()
    env = {"REQUEUE_BRIDGE_SAVE_EVERY": f"{PERIOD_SECONDS}s"}
    times, saves = result(place, "stalls.py", way, PERIOD_SECONDS, SAVES, env=env)
    saves += [(one["step"], ledger.seconds(one)) for one in records(place, "checkpoint") if not one.get("final")]
    shutil.rmtree(place)
    os.sync()
    # By the step that ends it.
    gaps = {step: times[step] - times[step - 1] for step in range(2, len(times))}
    found = []
    for step, whole_at in (save for save in saves if save[1] < times[-1]):
        at = max(gaps.keys() & {step - 1, step, step + 1}, key=gaps.get)
        during = [gaps.pop(later) for later in range(at + 1, len(times)) if times[later - 1] < whole_at]
        found.append((gaps.pop(at), whole_at - times[at - 1], during))
    if len(found) < 2:
        raise RuntimeError(f"{way} made only {len(found)} saves; run this on an idle machine")
    step = statistics.mean(gaps.values())
    first, *later = ((gap - step, write, sum(during) - step * len(during)) for gap, write, during in found)
    return Costs(first[0], *map(statistics.median, zip(*later)), step)


def _stall(save):
    return f"{save.stall:.3f} s (first: {save.first_stall:.2f} s)"


def _meanwhile(save):
    return f"{save.meanwhile:.2f} s in a write of {save.write:.2f} s"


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
