"""FSDP and DeepSpeed on two CPU ranks. One pair of processes plays all the stories of a strategy."""

import json
import re

import pytest

from benchmarks import scale
from tests.rig import tools
from tests.rig.agent import OFFLINE, TORCHRUN, run

EXACT = {
    "every_batch": 14,
    "accumulation": 12,
    "own_checkpoint": 2,
    "url": 2,
    "damage": 3,
    "state_of_all_attributes": 2,
}
FAULTS = ("full_disk", "hooks_that_fail", "lost_state", "exchanges")


def play(folder, strategy, *stories):
    """Each rank's results."""
    env = {"PYTHONPATH": f"{tools.CHECKOUT}:{tools.installed(tools.DEEPSPEED)}"}
    script = tools.CHECKOUT / "tests/workloads/sharded_fits.py"
    done = run(OFFLINE[0], "--mount", *OFFLINE[1:], *TORCHRUN, script, strategy, *stories, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr[-8000:]
    return [json.loads((folder / f"results.{rank}").read_text()) for rank in (0, 1)]


def assert_exact(ranks, story, least_attempts):
    for found in (rank[story] for rank in ranks):
        assert (found["losses"], found["end"], found["again"]) == (True, True, 0), (story, found)
    found = ranks[0][story]
    assert found["said"].count(", exactly\n") == found["attempts"] - 1 >= least_attempts - 1, (story, found)


@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp2", "zero2", "zero3"])
def test_stops_and_faults(tmp_path, strategy):
    first, second = ranks = play(tmp_path, strategy, *EXACT, *FAULTS)
    for story, least_attempts in EXACT.items():
        assert_exact(ranks, story, least_attempts)

    assert re.search("cannot resume from .*step-00000003.*it has changed", first["damage"]["said"])
    shares = first["damage"]["share"], second["damage"]["share"]
    assert sum(shares) == pytest.approx(1) and max(shares) < 0.7
    for rank in ranks:
        assert "cannot save to a URL" in rank["url"]["refusal"] and rank["url"]["steps"] == 0
    assert "so checkpoints go to the run's folder" in first["url"]["said"]
    for has_finished, said, *kept in (*first["full_disk"], *first["hooks_that_fail"]):
        assert has_finished and "training has finished, but: could not save" in said and not any(kept)
    assert all("rank 1 failed with KeyError: 'planted'" in said for _, said in first["hooks_that_fail"])
    assert "approximate: the shards differ from those that were saved, in the opt" in first["lost_state"]["said"]
    assert first["exchanges"] == scale.EXCHANGES


def test_a_stop_in_deepspeeds_accumulation_by_an_earlier_release_is_not_called_exact(tmp_path):
    found = play(tmp_path, "zero2", "stop_of_format_1")[0]["stop_of_format_1"]
    assert not found["end"] and "approximate: the checkpoint was made between optimizer steps" in found["said"]


def test_layers_and_optimizers_that_begin_late(tmp_path):
    stories = {"thawing": 4, "thawing_without_validation": 4, "late_optimizer": 2}
    ranks = play(tmp_path, "fsdp2", *stories)
    for story, attempts in stories.items():
        assert_exact(ranks, story, attempts)
    assert ranks[0]["late_optimizer"]["said"].count("periodic save at step") > 5


def test_shards_that_are_gathered_into_one_file(tmp_path):
    assert_exact(play(tmp_path, "fsdp2-whole", "every_batch"), "every_batch", 14)
