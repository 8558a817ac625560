"""The files of a sharded checkpoint, and the devices in a rank's state."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

from bridge_client import Checkpoint
from bridge_client._protocol import checkpoints
from tests.lightning.fits import PLAIN, how_it_resumed, interrupt, undisturbed
from tests.workloads.models import At, Fit


def shared(path):
    return checkpoints.fingerprint(path, {name: checkpoints.part(path, name) for name in checkpoints.files_of(path)})


FINGERPRINTS = {
    "ours": shared,
    "ours, as a release stored it": lambda path: shared(path).partition(";")[0],
    "a loop's own": checkpoints.own_fingerprint,
    "a loop's own, as a release stored it": lambda path: checkpoints.own_fingerprint(path).partition(";")[0],
    "unrecorded": lambda path: "",
}


@pytest.mark.parametrize("kind", FINGERPRINTS)
def test_a_flipped_bit_in_any_tensor_of_a_shard_is_found(tmp_path, kind):
    tensors = {str(at): torch.randn(100_000) for at in range(6)}
    dcp.save({**tensors, "step": 3}, checkpoint_id=(path := tmp_path / "sharded.ckpt"))
    saved = Checkpoint(str(path), fingerprint=FINGERPRINTS[kind](str(path)))
    assert checkpoints.damage(saved) is None
    whole = (shard := path / "__0_0.distcp").read_bytes()
    for tensor in tensors.values():
        at = whole.index(tensor[:16].numpy().tobytes()) + 333_333
        shard.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert checkpoints.damage(saved)
    shard.write_bytes(whole[:-1])
    assert checkpoints.damage(saved)


def test_a_torn_later_save_in_a_loops_own_folder_is_no_damage(tmp_path):
    dcp.save({"weights": torch.ones(1000)}, checkpoint_id=tmp_path / "1")
    saved = Checkpoint(str(tmp_path), fingerprint=checkpoints.own_fingerprint(str(tmp_path)))
    (tmp_path / "2").mkdir()
    (tmp_path / "2/__0_0.distcp").write_bytes((tmp_path / "1/__0_0.distcp").read_bytes()[:3000])
    assert saved.fingerprint and checkpoints.damage(saved) is None


def test_damage_between_the_tensors_is_a_verdict_and_no_crash(tmp_path):
    dcp.save({str(at): torch.ones(4) for at in range(3)}, checkpoint_id=(path := tmp_path / "sharded.ckpt"))
    whole, draw, verdicts = (shard := path / "__0_0.distcp").read_bytes(), random.Random(0), []
    for _ in range(1500):
        at = draw.randrange(4, len(whole))
        shard.write_bytes(whole[:at] + draw.randbytes(1) + whole[at + 1 :])
        verdicts.append(checkpoints.examine(Checkpoint(str(path))))
    assert any(verdicts)


def test_state_that_was_on_another_ranks_gpu_comes_to_this_ranks_device(agent, tmp_path, capsys):
    expected, _, _ = undisturbed(PLAIN, tmp_path)
    tag = torch.serialization.location_tag

    def on_a_gpu(storage):
        # A generator's state is always on the CPU, and Lightning maps its own part of the checkpoint.
        return "cuda:3" if storage.nbytes() <= 8 else tag(storage)

    with mock.patch.object(torch.serialization, "location_tag", on_a_gpu):
        interrupt(agent, Fit(PLAIN, tmp_path / "run", 0, At(3)))
    stored = torch.load(agent.records("checkpoint")[0]["path"], map_location="cpu")["requeue_bridge"]["own"][0]
    assert b"cuda:3" in stored.numpy().tobytes()
    assert Fit(PLAIN, tmp_path / "run", 1).run().outcome() == expected
    assert how_it_resumed(capsys.readouterr().err) == "exactly"
