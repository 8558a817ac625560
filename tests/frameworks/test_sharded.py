"""FSDP and DeepSpeed on CPU ranks. One set of processes plays all the stories of a strategy."""

import json
import re

import pytest

from benchmarks import scale
from tests.rig import tools
from tests.rig.agent import OFFLINE, TORCHRUN, run
from tests.rig.selection import full, full_except

EXACT = {
    "every_batch": 14,
    "accumulation": 12,
    "own_checkpoint": 2,
    "url": 2,
    "damage": 3,
    "state_of_all_attributes": 2,
}
FAULTS = ("full_disk", "hooks_that_fail", "lost_state", "exchanges")
STRATEGIES = ("fsdp1", "fsdp2", "zero2", "zero3")
# Under Hugging Face, with the attempts that each takes.
TRAINERS_EXACT = {
    "stops": 3,
    "every_step": 6,
    "lora": 3,
    **dict.fromkeys(("crash", "full_disk", "own_checkpoint", "bf16", "buffers", "unused_layer", "hook"), 2),
}
TRAINERS_STORIES = (*TRAINERS_EXACT, "lost_state", "edited_rate")
TRAINERS_IN_CI = (
    *("fsdp1:unused_layer", "fsdp1:lost_state", "fsdp1:lora", "fsdp2:lora"),
    *("fsdp2-whole:full_disk", "zero2:buffers", "zero2:edited_rate", "zero3:hook"),
)


def play_all(folder, script, names, ranks, *packages):
    """Each rank's results, by STRATEGY:STORY."""
    paths = (tools.CHECKOUT, *map(tools.installed, (*packages, tools.DEEPSPEED)))
    env = {"PYTHONPATH": ":".join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
    command = (*TORCHRUN, f"--nproc-per-node={ranks}", tools.CHECKOUT / "tests/workloads" / script, *names)
    done = run(OFFLINE[0], "--mount", *OFFLINE[1:], *command, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr[-8000:]
    return [json.loads((folder / f"results.{rank}").read_text()) for rank in range(ranks)]


def play(folder, strategy, *stories):
    """Under Lightning on two ranks. Each rank's results, by story."""
    ranks = play_all(folder, "sharded_fits.py", [f"{strategy}:{story}" for story in stories], 2)
    return [dict(zip(stories, rank.values())) for rank in ranks]


def assert_exact(ranks, story, least_attempts):
    for found in (rank[story] for rank in ranks):
        assert (found["losses"], found["end"], found["again"]) == (True, True, 0), (story, found)
        assert found.get("back", True), (story, found)
    found = ranks[0][story]
    assert found["said"].count(", exactly\n") == found["attempts"] - 1 >= least_attempts - 1, (story, found)
    # That story has code of its own around the save.
    assert ("training waits while" in found["said"]) <= story.endswith("full_disk"), (story, found)


@pytest.mark.parametrize("strategy", full_except(STRATEGIES, "fsdp2", "zero3"))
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


@pytest.mark.parametrize(
    "stories",
    [pytest.param({"crash": 2}, id="crash"), full({"every_batch": 14, "accumulation": 12}, id="every batch")],
)
def test_three_ranks(tmp_path, stories):
    """Among three, a sum depends on its order. A strategy that summed otherwise in its first step would show."""
    names = {f"{strategy}:{story}": attempts for strategy in STRATEGIES for story, attempts in stories.items()}
    ranks = play_all(tmp_path, "sharded_fits.py", names, 3)
    for name, attempts in names.items():
        assert_exact(ranks, name, attempts)


@pytest.mark.parametrize(
    ("names", "first_on_the_path"),
    [
        pytest.param(TRAINERS_IN_CI, tools.FINE_TUNING, id="one of each"),
        *(
            full([f"{strategy}:{story}" for story in TRAINERS_STORIES], tools.FINE_TUNING, id=strategy)
            for strategy in (*STRATEGIES, "fsdp1-whole", "fsdp2-whole")
        ),
        full([f"{strategy}:stops" for strategy in ("fsdp1-whole", "zero3")], tools.OLDER_TRANSFORMERS, id="version 4"),
    ],
)
def test_three_ranks_under_hugging_face(tmp_path, names, first_on_the_path):
    ranks = play_all(tmp_path, "sharded_trainers.py", names, 3, first_on_the_path, tools.EXTRAS)
    for name in names:
        story, said = name.partition(":")[2], ranks[0][name]["said"]
        if story == "lost_state":
            assert re.search("approximate: the shards differ .* in the weights and the optimizer's exp_avg\n", said)
        elif story == "edited_rate":
            assert "lr of the optimizer was 0.01 and is now 0.02" in said and "the shards differ" not in said, said
        else:
            assert_exact(ranks, name, TRAINERS_EXACT[story])
        assert said.count("a periodic save failed") == (2 if story == "full_disk" else 0), said
