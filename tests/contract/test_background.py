"""A periodic save ends in the background, under every adapter."""

import errno
import os
import threading
from pathlib import Path

import pytest
import torch.distributed as dist

from bridge_client._protocol import checkpoints
from bridge_client._ranks.stop_coordinator import StopCoordinator
from bridge_client._session import background
from bridge_client._session.background import Background
from bridge_client._staging import snapshot
from tests.contract.acts import Killed, how_it_resumed, kill, on_ranks, stop, undisturbed
from tests.contract.scripts import ADAPTERS, FITS, Script, resumable
from tests.rig.wait import until

# Its weights and Adam's state take 7 MB, and all else in a checkpoint far less than 1 MB.
WIDE = {"width": 100_000}


class Disk:
    """Holds each background write until it is let go. A save is due at the steps in `due`."""

    def __init__(self, monkeypatch):
        self.due, self.go = {3}, threading.Event()
        write, self.script = Background.write, Script()

        def held(thread):
            assert self.go.wait(60)
            write(thread)

        def is_due(_):
            done = self.script.trained[-1] + 1 if self.script.trained else 0
            return done in self.due and not self.due.remove(done)

        monkeypatch.setattr(Background, "write", held)
        monkeypatch.setattr(StopCoordinator, "reached_save", is_due)

    def under(self, **options):
        self.script = Script(**options)
        return self.script

    def let_go(self, *_):
        self.go.set()


@pytest.fixture
def disk(monkeypatch):
    yield (made := Disk(monkeypatch))
    made.let_go()


def steps_saved(agent):
    return [one["step"] for one in agent.records("checkpoint")]


def on_disk(pattern):
    """Not through the link from Lightning's folder."""
    return sum(
        checkpoints.size(str(path))
        for path in Path().glob(f"**/main/{pattern}.ckpt")
        if path.resolve() == path.absolute()
    )


@pytest.mark.parametrize("run", ADAPTERS)
def test_training_goes_on_during_the_write_and_the_checkpoint_holds_its_own_step(agent, disk, capsys, run):
    def three_steps_later(*_):
        assert on_disk(".partial-*") < 10**6 and not on_disk("attempt-*") and not steps_saved(agent)
        disk.let_go()
        kill()

    with pytest.raises(Killed):
        run(disk.under(before={6: three_steps_later}, **WIDE))
    [record] = agent.records("checkpoint")
    assert record["step"] == 3 and 0 < record["stall_seconds"] < record["save_seconds"]
    assert on_disk("attempt-*") > 7 * 10**6 and not on_disk(".partial-*")
    agent.next_attempt(99)
    assert run(second := Script(**WIDE)) == undisturbed(run, **WIDE) and second.trained == [3, 4, 5, 6, 7]
    if run in FITS:
        assert "next_batch" in record or run is resumable
        assert how_it_resumed(capsys.readouterr().err) == "exactly"


@pytest.mark.parametrize("run", ADAPTERS)
def test_a_stop_in_mid_write_waits_for_it_and_then_saves(agent, disk, monkeypatch, run):
    wait = Background.wait
    monkeypatch.setattr(Background, "wait", lambda thread: (disk.let_go(), wait(thread)))
    trained = disk.script.trained
    stop(agent, run, at=5, trained=trained)
    assert [*dict.fromkeys(steps_saved(agent))] == [3, 6]
    assert run(second := Script()) == undisturbed(run) and second.trained == [6, 7]


@pytest.mark.parametrize("run", ADAPTERS)
def test_a_disk_that_fills_in_mid_write_loses_nothing_older(agent, disk, monkeypatch, capsys, run):
    write, room = snapshot._Checked.write, [10**7]

    def filling(file, content):
        room[0] -= len(content)
        if room[0] < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(file, content)

    monkeypatch.setattr(snapshot._Checked, "write", filling)
    disk.due = {2, 4}
    disk.let_go()
    with pytest.raises(Killed):
        run(disk.under(before={7: kill}, **WIDE))
    assert "a periodic save failed" in (said := capsys.readouterr().err) and "No space left on device" in said
    assert steps_saved(agent) == [2] and not on_disk(".partial-*") and agent.records("unsaved")
    agent.next_attempt(99)
    assert run(second := Script(**WIDE)) == undisturbed(run, **WIDE) and second.trained[0] == 2
    assert run not in FITS or how_it_resumed(capsys.readouterr().err) == "exactly"


@pytest.mark.parametrize("run", ADAPTERS)
def test_with_no_room_in_the_jobs_memory_it_saves_at_once_and_says_so_once(agent, always_due, capsys, run):
    os.environ.update(SLURM_MEM_PER_NODE="50", SLURM_JOB_ID="", SLURMD_NODENAME="here")

    def has_written(*_):
        assert on_disk("*attempt-*") > 7 * 10**6
        kill()

    with pytest.raises(Killed):
        run(Script(before={4: has_written}, **WIDE))
    assert capsys.readouterr().err.count("no room for a copy") == 1 and steps_saved(agent)[-1] == 4
    agent.next_attempt(99)
    assert run(Script(**WIDE)) == undisturbed(run, **WIDE)


def test_the_agent_hears_of_a_write_that_does_not_end(agent, disk, monkeypatch):
    monkeypatch.setattr(background, "_LEAST_LATE_SECONDS", 0.01)
    ADAPTERS[-1](disk.under(before={6: lambda *_: disk.let_go(until(lambda: agent.records("unsaved")))}))
    assert "is still being written" in agent.records("unsaved")[0]["why"] and steps_saved(agent)[0] == 3


@pytest.mark.parametrize("run", FITS)
def test_it_does_not_count_until_every_rank_has_written(agent, disk, tmp_path, run):
    def work(rank):
        def later(*_):
            if rank == 1:
                until(lambda: on_disk(".partial-*") > 7 * 10**6)
                assert not on_disk("attempt-*") and not steps_saved(agent)
                disk.let_go()
            until(lambda: steps_saved(agent))
            dist.barrier()
            kill()

        if rank == 0:
            disk.let_go()
        run(disk.under(before={6: later}, **WIDE))

    assert on_ranks(2, tmp_path, work) == [Killed, Killed] and steps_saved(agent) == [3]
    agent.next_attempt(99)
    resumed = on_ranks(2, tmp_path, lambda _: (run(script := Script(**WIDE)), script.trained[0]))
    assert resumed == on_ranks(2, tmp_path, lambda _: (undisturbed(run, **WIDE), 3))
