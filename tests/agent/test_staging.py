"""The copy for a background save: what it writes, what a script may do meanwhile, and the memory that it takes."""

import gc
import json
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist

from bridge_client import Bridge, BridgeError
from bridge_client._ranks.stop_coordinator import StopCoordinator
from bridge_client._session import background
from bridge_client._session.background import Background
from bridge_client._staging import memory
from bridge_client._staging.buffers import Buffers
from bridge_client._staging.snapshot import Snapshot
from bridge_client.distributed import DistributedBridge
from tests.contract.acts import on_ranks
from tests.rig import tools
from tests.rig.agent import run
from tests.rig.wait import until


def messy_state():
    shared = torch.arange(24.0)
    return {
        "views": [shared[2:8], shared.view(4, 6).T, shared],
        "kinds": [torch.ones(3, dtype=one) for one in (torch.bfloat16, torch.bool, torch.complex64, torch.uint16)],
        "others": [torch.eye(3).to_sparse(), torch.empty(0), torch.empty(2, device="meta"), torch.tensor(1)],
        "model": torch.nn.Linear(2, 3),
        "large": torch.arange(20 << 20, dtype=torch.int32),
        "plain": [numpy.arange(3), [1, 2]],
    }


def train(state):
    with torch.no_grad():
        for one in (state["views"][2], state["large"], state["model"].weight, state["plain"][0]):
            one += 1
    state["plain"][1].append(3)


def by_name(state, path):
    torch.save(state, path)


def among_other_bytes(state, path):
    with open(path, "wb") as file:
        file.write(b"before")
        torch.save(state, file)
        torch.save(state["views"], file)
        file.write(b"after")


def in_one_file(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)


@pytest.mark.parametrize(
    ("save", "reference"), [(by_name, in_one_file), (among_other_bytes, among_other_bytes)], ids=["name", "file"]
)
def test_it_writes_the_bytes_that_torch_save_would_have_and_uses_its_buffers_again(tmp_path, save, reference):
    state, buffers, path, chunks = messy_state(), Buffers(), tmp_path / "checkpoint", []
    for _ in range(2):
        reference(state, tmp_path / "expected")
        snapshot = Snapshot(buffers, str(path))
        assert snapshot.take(lambda: save(state, path)) == "" and b"data.pkl" not in path.read_bytes()
        train(state)
        snapshot.write(lambda: False)
        assert path.read_bytes() == (tmp_path / "expected").read_bytes()
        chunks.append(list(buffers._chunks))
    assert chunks[0] == chunks[1] and torch.save is torch.serialization.save and sys.getprofile() is None


def test_a_distributed_checkpoint_is_deferred_too(tmp_path):
    import torch.distributed.checkpoint as dcp

    state, snapshot = {"a": torch.ones(1000), "b": torch.arange(5), "c": "text"}, Snapshot(Buffers(), str(tmp_path))
    assert snapshot.take(lambda: dcp.save(state, checkpoint_id=tmp_path)) == ""
    assert state["a"].numpy().tobytes() not in (tmp_path / "__0_0.distcp").read_bytes()
    state["a"] += 1
    snapshot.write(lambda: False)
    dcp.load(loaded := {"a": torch.zeros(1000), "b": torch.zeros(5).long(), "c": ""}, checkpoint_id=tmp_path)
    assert (loaded["a"].sum(), loaded["b"].tolist(), loaded["c"]) == (1000, [0, 1, 2, 3, 4], "text")


def test_safetensors_reads_what_is_written_for_it(tmp_path):
    code = """
        import os, torch, unittest
        from safetensors import safe_open
        from safetensors.torch import load_file, save_file
        from bridge_client._staging.buffers import Buffers
        from bridge_client._staging.snapshot import Snapshot
        made = lambda: {"b": torch.ones(3).bool(), "\\u00e9": torch.eye(3).bfloat16(), "n": torch.tensor(2), "0": torch.ones(0, 2)}
        state, snapshot = made(), Snapshot(Buffers(), os.getcwd())
        assert snapshot.take(lambda: save_file(state, "f", {"format": "pt"})) == "" and not os.path.getsize("f")
        state["n"] += 1
        snapshot.write(lambda: False)
        torch.testing.assert_close(load_file("f"), made(), rtol=0, atol=0)
        assert safe_open("f", "pt").metadata() == {"format": "pt"}
        with unittest.TestCase().assertRaises(TypeError):
            snapshot.take(lambda: save_file(state, "g", {"step": 5}))
    """  # noqa: E501
    env = {"PYTHONPATH": str(tools.installed(tools.EXTRAS))}
    done = run(sys.executable, "-c", textwrap.dedent(code), cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def bridge(agent, monkeypatch):
    monkeypatch.setattr(StopCoordinator, "reached_save", lambda stops: True)
    with Bridge() as bridge:
        yield bridge


POOL = ThreadPoolExecutor(1)
USES = {
    "copies": lambda name: shutil.copy(name, "copy"),
    "reads": lambda name: torch.save(torch.load(name), "copy"),
    "links": lambda name: os.path.getsize(name) and os.link(name, "copy"),
    "runs a command": lambda name: subprocess.run(["cp", name, "copy"]),
    "has a thread copy": lambda name: POOL.submit(shutil.copy, name, "copy").result(),
    "renames": lambda name: (Path(name).rename(f"{name}.pt"), shutil.copy(f"{name}.pt", "copy")),
}


@pytest.mark.parametrize("use", USES)
def test_a_script_that_goes_on_to_use_its_file_finds_it_whole(agent, bridge, capsys, use):
    def write(path):
        os.mkdir(path)
        torch.save(torch.full((9,), step), f"{path}/state")
        USES[use](f"{path}/state")

    for step in (1, 2):
        Path("copy").unlink(missing_ok=True)
        assert bridge.save_requested()
        bridge.save_checkpoint(write, step)
        assert torch.load("copy").tolist() == [step] * 9
    bridge.close()
    assert [one["step"] for one in agent.records("checkpoint")] == [1, 2]
    assert capsys.readouterr().err.count("may use its files") == 1


def test_a_script_that_keeps_the_path_finds_the_checkpoint_there(bridge, monkeypatch):
    monkeypatch.setattr(Background, "start", None)
    assert bridge.save_requested()
    path = bridge.save_checkpoint(lambda path: torch.save(torch.ones(2), path), 1)
    assert torch.load(path).tolist() == [1, 1]


def test_another_thread_and_another_place_are_written_at_once(tmp_path):
    def save():
        torch.save(1, tmp_path / "elsewhere")
        (thread := threading.Thread(target=torch.save, args=(2, tmp_path / "checkpoint"))).start()
        thread.join()

    Snapshot(Buffers(), str(tmp_path / "checkpoint")).take(save)
    assert [torch.load(tmp_path / name) for name in ("elsewhere", "checkpoint")] == [1, 2]


def test_ranks_that_use_each_others_files_or_only_some_of_which_keep_the_path(agent, monkeypatch, tmp_path):
    monkeypatch.setattr(StopCoordinator, "reached_save", lambda stops: True)

    def work(rank):
        def write(path):
            os.makedirs(path, exist_ok=True)
            torch.save(torch.tensor(dist.get_rank()), f"{path}/{rank}")
            dist.barrier()
            seen.extend([] if rank else [torch.load(f"{path}/1").item()])

        seen = []
        with DistributedBridge() as bridge:
            bridge.save_requested()
            bridge.save_checkpoint(write, 1)
            bridge.save_requested()
            if rank:
                bridge.save_checkpoint(write, 2)
            else:
                assert os.path.isdir(bridge.save_checkpoint(write, 2))
        return seen

    assert on_ranks(2, tmp_path, work) == [[1, 1], []]
    assert [one["step"] for one in agent.records("checkpoint")] == [1, 2]


def test_a_rank_that_fails_in_a_long_write_does_not_leave_the_other_waiting(agent, monkeypatch, tmp_path):
    monkeypatch.setattr(StopCoordinator, "reached_save", lambda stops: True)
    monkeypatch.setattr(background, "_LEAST_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(background, "_CANCEL_SECONDS", 0)
    monkeypatch.setattr(Background, "write", lambda _: dist.get_rank() and threading.Event().wait())

    def work(rank):
        with DistributedBridge() as bridge:
            bridge.save_requested()
            bridge.save_checkpoint(lambda path: rank or torch.save(1, path), 1)
            return 1 / (1 - rank)

    first, second = on_ranks(2, tmp_path, work)
    assert issubclass(first, BridgeError) and second is ZeroDivisionError and not agent.records("checkpoint")


def test_a_job_that_grows_in_mid_write_gets_its_memory_back_and_that_save_does_not_count(tmp_path, monkeypatch):
    snapshot = Snapshot(buffers := Buffers(), str(tmp_path))
    snapshot.take(lambda: torch.save(torch.ones(1000), tmp_path / "state"))
    monkeypatch.setattr(memory.Memory, "leaves", lambda *_: False)
    with pytest.raises(BridgeError, match="needed its memory"):
        snapshot.write(lambda: not until(lambda: buffers.were_given_back))
    assert not buffers._chunks and not snapshot.is_in_vain


def test_a_bridge_that_is_dropped_frees_its_copy(agent, monkeypatch):
    monkeypatch.setattr(StopCoordinator, "reached_save", lambda stops: True)
    (bridge := Bridge()).save_requested()
    bridge.save_checkpoint(lambda path: torch.save(torch.ones(9), path), 1)
    connection, copy = bridge._session._agent, weakref.ref(bridge._session._background._buffers)
    del bridge
    until(lambda: (gc.collect(), copy())[1] is None)
    connection.abort()
    assert len(agent.records("checkpoint")) == 1


def kept():
    return sorted(int(path.stem.split("-")[3]) for path in Path().rglob("attempt-*.ckpt"))


def test_the_much_older_checkpoint_stays_for_a_day_and_the_run_can_go_back_to_it(agent):
    def save(*steps, **options):
        with Bridge() as bridge:
            resumed = bridge.resume_checkpoint()
            for step in steps:
                bridge.save_checkpoint(lambda path: Path(path).write_text("state"), step, **options)
        agent.next_attempt(99)
        return resumed and resumed.step

    save(*range(1, 5))
    first = next(Path().rglob("*01.ckpt"))
    os.utime(first, (time.time() - 86401,) * 2)
    # More than the agent remembers.
    save(*range(5, 75))
    assert kept() == [3, 73, 74]
    save(75)
    assert kept() == [3, 74, 75]
    for path in Path().rglob("*7[45].ckpt"):
        path.unlink()
    assert save(76, 77, 78) == 3 and kept() == [3, 77, 78]
    save(79, final=True)
    assert kept() == [78, 79]


def test_the_limits_of_a_cgroup_v2_and_of_those_above_it_are_read(tmp_path):
    """This machine has only one kind."""
    (task := tmp_path / "tree/job/task").mkdir(parents=True)
    (tmp_path / "cgroup").write_text("0::/slurm/job/task\n")
    (tmp_path / "mountinfo").write_text(f"30 20 0:26 /slurm {tmp_path}/tree rw shared:4 - cgroup2 cgroup2 rw\n")
    (task / "memory.max").write_text("max\n")
    for name, text in {"max": 1000, "current": 900, "stat": "anon 300\nfile 600\nshmem 100"}.items():
        (task.parent / f"memory.{name}").write_text(f"{text}\n")
    assert [(one.size, one.used()) for one in memory.of_cgroups(tmp_path)] == [(1000, 400)]


@pytest.fixture
def cgroup():
    """Below the test's own."""
    own = [line.split(":")[2] for line in Path("/proc/self/cgroup").read_text().split() if ":memory:" in line]
    parent = Path(f"/sys/fs/cgroup/memory{''.join(own)}")
    tools.need(own and os.access(parent, os.W_OK), "needs root and the memory controller of cgroup v1", optional=True)
    (made := parent / f"requeue-test-{os.getpid()}").mkdir()
    yield made
    made.rmdir()


@pytest.mark.parametrize(("room", "is_copied"), [(150, False), (900, True)])
def test_a_job_that_fits_its_memory_limit_alone_is_not_killed(agent, cgroup, room, is_copied):
    """The state takes 200 MB. Later the script takes all but 50 MB of its room."""
    code = f"""
        import json, os, pathlib, torch
        from bridge_client import Bridge
        from bridge_client._ranks.stop_coordinator import StopCoordinator
        StopCoordinator.reached_save = lambda _: True
        group = pathlib.Path({str(cgroup)!r})
        (group / "cgroup.procs").write_text(str(os.getpid()))
        (group / "memory.limit_in_bytes").write_text(str({200 + room} << 20))
        state = torch.ones(50 << 20)
        with Bridge() as bridge:
            for step in (1, 2):
                bridge.save_requested()
                bridge.save_checkpoint(lambda path: torch.save(state, path), step)
            bridge.resume_checkpoint()
            print(json.dumps(len(torch.ones({room - 50} << 20, dtype=torch.uint8))))
    """
    done = run(sys.executable, "-c", textwrap.dedent(code), env=agent.environ)
    assert done.returncode == 0 and json.loads(done.stdout) == room - 50 << 20, done.stderr
    assert done.stderr.count("no room for a copy") == (not is_copied)
    assert [one["step"] for one in agent.records("checkpoint")] == [1, 2]
