"""Damage far from the ends of a file, in any format, and whoever has saved or recorded it."""

import json
import os
import random
import zipfile
from pathlib import Path

import fsspec
import pytest

from bridge_client import Bridge, Checkpoint
from bridge_client._protocol import checkpoints, checksums, inventory
from bridge_client._storage import shares

LARGE = 1 << 20


def write(path, size=LARGE):
    with fsspec.open(str(path), "wb", auto_mkdir=True) as file:
        file.write(random.Random(str(path)).randbytes(size))


def write_archive(path):
    with fsspec.open(str(path), "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("data", random.Random(0).randbytes(LARGE))


def write_folder(path):
    for name in ("optimizer.pt", "model.safetensors"):
        write(f"{path}/{name}")


def flip(path, at=None):
    """In the last file of a folder."""
    with fsspec.open(name := checkpoints.files_of(str(path))[-1], "rb") as file:
        content = bytearray(file.read())
    content[len(content) // 2 if at is None else at] ^= 1
    with fsspec.open(name, "wb") as file:
        file.write(content)


def resumed(**options):
    with Bridge(**options) as bridge:
        return bridge.resume_checkpoint().step


def own(path):
    return Checkpoint(str(path), fingerprint=checkpoints.own_fingerprint(str(path)))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_it_is_found_in_what_we_save_and_in_what_a_loop_records(agent, tmp_path):
    ways = [
        (f"{saver}-{writer.__name__}-{at}", saver, writer, place)
        for saver in ("ours", "own")
        for writer in (write, write_archive, write_folder)
        for at, place in enumerate((tmp_path, f"memory://{tmp_path.name}"))
    ]
    for stage, saver, writer, place in ways:
        with Bridge(stage, dirpath=place) as bridge:
            for step in (1, 2):
                if saver == "ours":
                    path = bridge.save_checkpoint(writer, step)
                else:
                    writer(path := f"{place}/{stage}-{step}")
                    bridge.record_checkpoint(path, step)
        flip(path)
    agent.next_attempt(99)
    assert [stage for stage, _, _, place in ways if resumed(stage=stage, dirpath=place) != 1] == []


def test_and_in_one_that_the_ledger_has_missed(agent, tmp_path):
    with Bridge(keep=3) as bridge:
        paths = [bridge.save_checkpoint(write, step) for step in (1, 2, 3)]
    agent.next_attempt(99)
    ledger = next(tmp_path.glob(".requeue-bridge/runs/*/attempt-0001.jsonl"))
    ledger.write_text("".join(line for line in ledger.read_text().splitlines(True) if '"path"' not in line))
    agent.next_attempt(99)
    flip(paths[-1])
    assert resumed() == 2


def test_a_shell_script_is_not_offered_it(agent, tmp_path):
    for step in (1, 2):
        write(tmp_path / str(step))
        assert agent.call("record", "--checkpoint", step, "--step", step).returncode == 0
    flip(tmp_path / "2")
    assert json.loads(agent.call("status", "--json").stdout)["step"] == 1


@pytest.mark.parametrize("cores", [1, 3])
def test_each_byte_counts_however_many_threads_read_it(tmp_path, monkeypatch, cores):
    monkeypatch.setattr(checksums, "_PIECE_BYTES", 8)
    monkeypatch.setattr(checksums, "_READ_BYTES", 4)
    write(path := tmp_path / "file", size := 61)

    def checksum():
        return checksums.of(lambda: open(path, "rb"), size, in_threads=True)

    found = {checksum()}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert checksum() in found
    for at in range(size):
        flip(path, at)
        found.add(checksum())
    assert len(found) == size + 1


def test_a_stored_fingerprint_keeps_its_meaning(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(range(251)) * 70_000)
    assert checkpoints.fingerprint(str(path)) == "parts:79f7369fabfcb91a573f00b4287396ab;58a69e430b3b4a64"


def test_a_resume_reads_a_file_once(agent):
    with Bridge() as bridge:
        bridge.save_checkpoint(lambda path: zipfile.ZipFile(path, "w").writestr("data", bytes(20 * LARGE)), 1)
    agent.next_attempt(99)
    before = bytes_read()
    assert resumed() == 1
    assert 20 < (bytes_read() - before) / LARGE < 25


def test_each_file_of_a_loops_own_folder_is_checked(agent, tmp_path):
    sizes = {**{f"shard-{rank}": 6 * LARGE for rank in range(13)}, "adapter.safetensors": LARGE * 11 // 20}
    (folder := tmp_path / "save").mkdir()
    for name, size in sizes.items():
        (folder / name).write_bytes(bytes(size))
    saved = own(folder)
    # The agent's limit.
    assert len(saved.fingerprint) <= 128
    for name in ("shard-9", "adapter.safetensors"):
        flip(folder / name)
        assert name in checkpoints.damage(saved)
        flip(folder / name)
    write(folder / "adapter.safetensors", 100)
    assert checkpoints.damage(saved) is None
    (folder / "shard-9").unlink()
    assert checkpoints.damage(saved)


def test_earlier_saves_in_that_folder_are_not_read_again_at_a_stop(agent, tmp_path):
    for step in (1, 2):
        write(path := tmp_path / f"saves/{step}")
        os.utime(path, (step, step))
        assert checkpoints.files_to_record(str(path.parent)) == [str(path)]
        assert checkpoints.damage(own(path.parent)) is None
    # As a file system does that counts in seconds: written again, with the time that it had.
    os.utime(path, ns=(now := inventory.read(str(path.parent)).taken, now))
    own(path.parent)
    flip(path)
    os.utime(path, ns=(now, now))
    assert checkpoints.damage(own(path.parent)) is None


def test_a_rank_reads_the_files_that_it_has_written():
    names = [".metadata", *(f"__{rank}_{n}.distcp" for rank in range(12) for n in (0, 1))]
    dealt = shares.in_turns(sorted([*names, *(f"ours/rank-{rank}.zip" for rank in range(12))]), 12)
    for rank in range(1, 12):
        assert {*dealt[rank::12]} == {f"__{rank}_0.distcp", f"__{rank}_1.distcp", f"ours/rank-{rank}.zip"}


def test_damage_to_the_random_state_of_a_loop_is_a_warning(agent, tmp_path, capsys):
    with Bridge() as bridge:
        bridge.resume_checkpoint()
        bridge.keep_random_state()
        bridge.save_checkpoint(write, 1)
    [state] = tmp_path.glob(".requeue-bridge/checkpoints/*/random/main/*.zip")
    # The flag that says "encrypted".
    flip(state, state.read_bytes().rindex(b"PK\x01\x02") + 8)
    agent.next_attempt(99)
    with Bridge() as bridge:
        bridge.resume_checkpoint()
        bridge.keep_random_state()
    assert "has a random state that cannot be read" in capsys.readouterr().err
