"""Periodic saves of plain loops and shell scripts, and the spellings of their options."""

import math
import sys
from pathlib import Path

import pytest

from bridge_client import Bridge, BridgeError
from host_agent.settings import parse_period
from tests.rig.agent import run
from tests.rig.night import LOOP, Night
from tests.rig.wait import until


def fail(path):
    raise OSError("No space left on device")


def test_a_loop_is_asked_once_for_each_save_and_one_that_fails_is_a_warning(start_agent, capsys):
    agent = start_agent("--save-every=2s").join()
    with Bridge() as bridge:
        until(bridge.save_requested)
        assert bridge.save_checkpoint(fail, 1) is None and not bridge.save_requested()
        assert "a periodic save failed, and training goes on" in capsys.readouterr().err
        with pytest.raises(BridgeError, match="No space"):
            bridge.save_checkpoint(fail, 2)
        until(bridge.save_requested)
        path = bridge.save_checkpoint(lambda path: Path(path).write_text("3"), 3)
    assert [one["path"] for one in agent.records("checkpoint")] == [path]


def test_with_no_agent_none_is_due():
    assert Bridge().save_requested() is False


def test_off_means_none(tmp_path):
    night = Night(tmp_path, "--save-every=off", *LOOP)
    assert night.status == 0 and night.history()[1]["checkpoint"] is None


def test_a_shell_script_is_asked_once_for_each_save(start_agent):
    agent = start_agent("--save-every=3s")
    assert agent.call("save-due").returncode == 1
    until(lambda: agent.call("save-due").returncode == 0)
    assert agent.call("save-due").returncode == 1 and agent.call("due").returncode == 1


def test_a_shell_script_goes_on_from_its_periodic_save_after_each_crash(tmp_path):
    script = f"""
        ((REQUEUE_BRIDGE_LAUNCH == 5)) && exit 0
        until bridge-requeue save-due; do :; done
        echo $REQUEUE_BRIDGE_LAUNCH > state; bridge-requeue record --checkpoint state --step $REQUEUE_BRIDGE_LAUNCH
        {sys.executable} -c 'import os; os.abort()'
    """
    night = Night(tmp_path, "--recover --save-every=1s", "bash", "-c", script)
    assert (night.status, night.launches) == (0, 5) and f"from {tmp_path}/state" in night.log


@pytest.mark.parametrize(
    ("text", "seconds"), [("auto", None), (" Auto", None), ("OFF", math.inf), ("0", math.inf), ("1h30m", 5400)]
)
def test_spellings(text, seconds):
    assert parse_period(text) == seconds


@pytest.mark.parametrize("option", ["--save-every", "--hang-timeout"])
def test_a_bad_period_is_refused_before_anything_runs(tmp_path, option):
    done = run("bridge-agent", "rehearse", option, "often", "--", "touch", "ran", cwd=tmp_path)
    assert done.returncode == 2 and "or write auto or off" in done.stderr and not (tmp_path / "ran").exists()
