"""What holds under every adapter."""

import random
import shutil
import signal
from pathlib import Path

import pytest
import torch

from bridge_client import BridgeError, Interrupted
from bridge_client._protocol import checkpoints
from tests.contract.acts import crash, stop, undisturbed, warn
from tests.contract.scripts import ADAPTERS, Script

pytestmark = pytest.mark.parametrize("run", ADAPTERS)


def test_a_stop_saves_once_and_the_resume_ends_as_an_undisturbed_run(agent, run):
    handlers = [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)]
    first = stop(agent, run, at=2)
    assert [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)] == handlers
    assert {record["step"] for record in agent.records("checkpoint")} == {3}
    assert (len(agent.records("request")), agent.records("end")[0]["outcome"]) == (1, "requeued")
    assert run(second := Script()) == undisturbed(run)
    assert first.trained + second.trained == list(range(8))


def test_a_crash_costs_the_steps_since_the_periodic_save_and_two_and_an_older_are_kept(
    agent, always_due, tmp_path, run
):
    crash(agent, run, at=5)
    assert sorted(path.name[-7:] for path in tmp_path.rglob("attempt-*.ckpt")) == ["01.ckpt", "04.ckpt", "05.ckpt"]
    assert run(second := Script()) == undisturbed(run)
    assert second.trained == [5, 6, 7]


def test_what_a_save_draws_does_not_count(agent, always_due, run):
    drawn = []
    assert run(Script(saving=lambda: drawn.append((torch.rand(1), random.random()))))[0] == undisturbed(run)[0]
    assert len(drawn) >= 6


def test_a_periodic_save_that_fails_is_a_warning(agent, always_due, capsys, run):
    def fail():
        if len(script.trained) < 8:
            raise OSError("planted")

    script = Script(saving=fail)
    assert run(script) == undisturbed(run)
    said = capsys.readouterr().err
    assert "a periodic save failed, and training goes on" in said and "planted" in said


def test_a_damaged_checkpoint_is_passed_over_and_with_all_gone_nothing_trains(agent, always_due, capsys, run):
    crash(agent, run, at=5)
    older, newer = (record["path"] for record in agent.records("checkpoint")[-2:])
    Path(max(checkpoints.files_of(newer), key=lambda name: Path(name).stat().st_size)).write_bytes(b"torn")
    crash(agent, run, at=4)
    assert f"cannot resume from {newer}" in capsys.readouterr().err
    shutil.rmtree(Path(older).parent)
    with pytest.raises(BridgeError, match="gone or damaged"):
        run(script := Script())
    assert script.trained == []


def test_a_requeue_that_is_refused_still_saves_and_interrupts(start_agent, capsys, run):
    agent = start_agent("--max-requeues=0").join()
    with pytest.raises(Interrupted):
        run(Script(before={2: warn}))
    assert agent.records("checkpoint")[-1]["step"] == 3 and "no requeue: " in capsys.readouterr().err
