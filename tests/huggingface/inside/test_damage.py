"""A safetensors file has no checksum of its own."""

import os
from pathlib import Path

import pytest

from bridge_client._protocol import checkpoints
from tests.huggingface.inside.trains import crash, finish, interrupt, kill, undisturbed
from tests.workloads.trainers import At, tiny


@pytest.mark.parametrize("is_ours", [True, False])
def test_zeros_among_the_weights_are_found(agent, capsys, monkeypatch, is_ours):
    # The model is tiny.
    monkeypatch.setattr(checkpoints, "_END_BYTES", 4)
    options = {"save_strategy": "steps", "save_steps": 2}
    if is_ours:
        interrupt(agent, tiny("output", At(5), **options))
    else:
        crash(agent, tiny("output", At(5, kill), **options))
    newest = agent.records("checkpoint")[-1]["path"]
    assert newest.endswith(".ckpt") == is_ours
    with open(weights := next(Path(newest).rglob("model.safetensors")), "r+b") as file:
        file.seek(os.path.getsize(weights) - 20)
        file.write(bytes(8))
    assert finish(tiny("output", **options)) == undisturbed(tiny, **options)
    assert f"cannot resume from {newest}: it has changed" in capsys.readouterr().err
