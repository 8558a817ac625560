"""A real model in the set-ups that fine-tuning scripts have. Each is stopped in its second epoch."""

import shutil

import pytest

from tests.huggingface.inside.trains import finish, interrupt, undisturbed, untrained, verdicts
from tests.rig.selection import full_except
from tests.workloads.trainers import BEST, WORSENS, At, distilgpt2

SET_UPS = {
    "no saves, and accumulation": ({"gradient_accumulation_steps": 2, "max_steps": 4, "neftune_noise_alpha": 5}, 3),
    "saves by steps, with a limit": ({"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}, 5),
    "best model": ({**BEST, **WORSENS, "eval_steps": 3, "save_steps": 3}, 6),
    "stream": ({"streams": True}, 5),
    "SFTTrainer with LoRA": ({"lora": True}, 5),
}


@pytest.fixture(autouse=True)
def room(tmp_path):
    yield
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("name", full_except(SET_UPS, "stream", "SFTTrainer with LoRA"))
def test_it_ends_as_if_undisturbed(agent, capsys, name):
    options, at = SET_UPS[name]
    expected = undisturbed(distilgpt2, **options)
    interrupt(agent, distilgpt2("output", At(at), **options))
    assert finish(distilgpt2("output", counter := At(), **options)) == expected
    assert verdicts(capsys) == ["exactly"] and counter.count() <= 2
    agent.next_attempt(99)
    assert finish(distilgpt2("output", untrained(), **options)) == expected
    assert "warning" not in capsys.readouterr().err


def test_an_output_folder_with_a_timestamp_leaves_the_best_model_in_the_earlier_one(agent, capsys):
    options = SET_UPS["best model"][0]
    expected = undisturbed(distilgpt2, **options)
    interrupt(agent, distilgpt2("runs/2026-03-01_10-15-00", At(6), **options))
    trainer = distilgpt2("runs/2026-03-02_09-00-07", **options)
    assert finish(trainer) == {**expected, "files": []} and verdicts(capsys) == ["exactly"]
    assert trainer.state.best_model_checkpoint == "runs/2026-03-01_10-15-00/checkpoint-3"
